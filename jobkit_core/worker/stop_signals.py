"""The signals that ask a process to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from jobkit_core.api.handler import running_job

_PLAIN_HANDLERS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_forking = threading.local()


@dataclass(frozen=True)
class _StopHandler:
    stop: Callable[[], None]

    def __call__(self, *_: object) -> None:
        self.stop()


@contextmanager
def on_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Only the main thread can catch signals. On any other, this does nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _PLAIN_HANDLERS:
                stack.callback(signal.signal, number, signal.signal(number, _StopHandler(stop)))
        yield


def _before_fork() -> None:
    """A handler's child must not inherit the worker's or the server's way to stop, or `terminate` would not end it.

    The signals wait until the child has its own handlers, as Python drops those that arrive during the fork.
    """
    handlers = {number: signal.getsignal(number) for number in _PLAIN_HANDLERS}
    inherited = {
        number
        for number, handler in handlers.items()
        if isinstance(handler, _StopHandler) or (running_job.get() and handler is not signal.SIG_IGN)
    }
    _forking.signals = inherited and inherited - signal.pthread_sigmask(signal.SIG_BLOCK, inherited)


def _after_fork() -> None:
    if numbers := vars(_forking).pop("signals", None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _in_child() -> None:
    for number in getattr(_forking, "signals", ()):
        signal.signal(number, _PLAIN_HANDLERS[number])
        signal.set_wakeup_fd(-1)  # the parent's event loop would take the child's signals for its own
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
