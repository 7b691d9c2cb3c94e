"""What a worker process and an isolated process both do first and last."""

import faulthandler
import io
import sys
import traceback
from typing import TYPE_CHECKING

import click

from jobkit_core.model.errors import JobKitError
from jobkit_core.supervisor.messages import Failed, Options
from jobkit_core.terminal import printable, start_logging

if TYPE_CHECKING:
    from jobkit_core.runtime import Runtime

STANDARD_ERROR = 2  # the descriptor, since an app may replace `sys.stderr` with what has none


def load_app(options: Options) -> "Runtime":
    # Cached bytecode is matched by the second, which would hide the later of two quick edits.
    sys.dont_write_bytecode |= options.reload
    faulthandler.enable(STANDARD_ERROR)
    kit = options.load_kit()
    start_logging(options.log_level)  # after the import, so that an app's own set-up wins
    return kit.runtime


def failure_of(error: BaseException) -> Failed:
    if isinstance(error, JobKitError):
        error = click.ClickException(str(error))
    if not isinstance(error, click.ClickException):
        return Failed(printable("".join(traceback.format_exception(error)).rstrip(), lines=True), 1)
    error.show(text := io.StringIO())
    return Failed(printable(text.getvalue().rstrip(), lines=True), error.exit_code)
