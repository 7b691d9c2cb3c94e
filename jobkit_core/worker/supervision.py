"""What a worker gains from running under `jobkit worker`."""

from collections.abc import Callable
from typing import Protocol

from jobkit_core.worker.attempt import Attempt


class ProcessDied(Exception):
    """The process of an isolated attempt ended before the attempt had."""


class SharedDeadlines(Protocol):
    """Deadlines that the supervisor can read while native code holds this process's interpreter lock."""

    def post(self, holder: object, job_id: str, deadline: float) -> None: ...

    def withdraw(self, holder: object) -> None: ...


class Supervision(Protocol):
    @property
    def deadlines(self) -> SharedDeadlines: ...

    def run_isolated(self, attempt: Attempt, on_start: Callable[[], None]) -> None:
        """Blocks until another process has left an outcome on the attempt. Raises `ProcessDied`."""
