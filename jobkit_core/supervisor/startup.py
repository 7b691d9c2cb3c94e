"""Where a worker process or an isolated process begins. It catches stop signals before it imports anything slow."""

import faulthandler
import io
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import click

from jobkit_core.logs import printable, start_logging
from jobkit_core.model.errors import JobKitError
from jobkit_core.supervisor.messages import Failed, Options
from jobkit_core.worker.stop_signals import on_stop_signals

_STANDARD_ERROR = 2  # the descriptor, since an app may replace `sys.stderr` with what has none


def run_with_app(pipe: Connection, options: Options, main: str, *arguments: object) -> None:
    """`main` is a `module:Class`, whose `run` gets the arguments. It is made with what this function loads."""
    # Cached bytecode is matched by the second, which would hide the later of two quick edits.
    sys.dont_write_bytecode |= options.reload
    faulthandler.enable(_STANDARD_ERROR)
    if sys.platform != "win32":
        # For the supervisor to ask where a stall is. This process has no terminal that would send it.
        faulthandler.register(signal.SIGWINCH, _STANDARD_ERROR)
    stop_signals: list[None] = []
    with on_stop_signals(lambda: stop_signals.append(None)):
        try:
            runtime = options.load_kit().runtime
            start_logging(options.log_level)  # after the import, so that an app's own set-up wins
            runtime.check_handlers()
            resolve_name(main)(pipe, options, runtime, lambda: bool(stop_signals)).run(*arguments)
        except BaseException as error:
            with suppress(OSError):  # the parent is gone
                pipe.send(_failure(error))


def _failure(error: BaseException) -> Failed:
    if isinstance(error, JobKitError):
        error = click.ClickException(str(error))
    if not isinstance(error, click.ClickException):
        return Failed(printable("".join(traceback.format_exception(error)).rstrip(), lines=True), 1)
    error.show(text := io.StringIO())
    return Failed(printable(text.getvalue().rstrip(), lines=True), error.exit_code)
