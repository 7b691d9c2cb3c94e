"""Where a worker process begins, and its line to the supervisor. The app is not loaded yet."""

import faulthandler
import io
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Queue
from typing import TYPE_CHECKING

import click

from jobkit_core.cli.supervisor.messages import Failed, Options, Rescue, Stop
from jobkit_core.cli.supervisor.vitals import PULSE_INTERVAL, Vitals
from jobkit_core.cli.terminal import printable, start_logging
from jobkit_core.model.errors import JobKitError
from jobkit_core.worker.stop_signals import on_stop_signals

if TYPE_CHECKING:
    from jobkit_core.runtime import Runtime

_STANDARD_ERROR = 2  # the descriptor, since an app may replace `sys.stderr` with what has none


class Link:
    """Its thread also beats the pulse, which stops while native code holds the interpreter lock."""

    def __init__(self, pipe: Connection, vitals: Vitals, rescues: list[Rescue]) -> None:
        self._pipe = pipe
        self.vitals = vitals
        # Not a SimpleQueue: on Python 3.11, a signal near the end of its timeout can make `get` wait for ever.
        self.rescues: Queue[Rescue] = Queue()
        for rescue in rescues:
            self.rescues.put(rescue)
        self.stopping = self.hurry = False
        threading.Thread(target=self._listen, name="jobkit-supervisor", daemon=True).start()

    def tell(self, report: object) -> None:
        with suppress(OSError):  # the supervisor is gone, which `_listen` deals with
            self._pipe.send(report)

    def stop(self) -> None:
        """A signal never hurries: one that is sent to every process arrives here and as an order too."""
        self.stopping = True

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.vitals.beat()
                match self._pipe.recv() if self._pipe.poll(PULSE_INTERVAL) else None:
                    case Stop(hurry):
                        self.stopping, self.hurry = True, self.hurry or hurry
                    case Rescue() as rescue:
                        self.rescues.put(rescue)
        self.stopping = self.hurry = True


def run_child(
    pipe: Connection, options: Options, vitals: Vitals, rescues: list[Rescue], pause: float, banner: bool
) -> None:
    if sys.platform != "win32":
        # For the supervisor to ask where a stall is. This process has no terminal that would send it.
        faulthandler.register(signal.SIGWINCH, _STANDARD_ERROR)
    link = Link(pipe, vitals, rescues)
    with on_stop_signals(link.stop):
        try:
            runtime = load_app(options)
            from jobkit_core.cli.supervisor.shift import Shift  # not for the supervisor, which imports this module

            Shift(runtime, options, link).work(pause, banner)
        except BaseException as error:
            link.tell(failure_of(error))


def load_app(options: Options) -> "Runtime":
    # Cached bytecode is matched by the second, which would hide the later of two quick edits.
    sys.dont_write_bytecode |= options.reload
    faulthandler.enable(_STANDARD_ERROR)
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
