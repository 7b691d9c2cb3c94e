"""The processes that handlers start."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from subprocess import CalledProcessError
from typing import NoReturn

_STOPPED = {code for number in (signal.SIGTERM, signal.SIGINT) for code in (-number, 128 + number)}
_MOST_CAUSES = 10


def was_stopped_by_signal(error: BaseException | None) -> bool:
    """Whether the error, or one behind it, says that SIGTERM or SIGINT ended a subprocess."""
    for _ in range(_MOST_CAUSES):
        if isinstance(error, CalledProcessError):
            return error.returncode in _STOPPED
        if error is None:
            break
        error = error.__cause__ or error.__context__
    return False


def exit_forked_child(error: BaseException | None) -> NoReturn:
    """Ends a child of `os.fork` that has left its handler. It would otherwise go on to run its parent's next jobs."""
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))
