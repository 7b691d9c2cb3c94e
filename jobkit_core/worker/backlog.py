"""Bounds the bytes that wait in a worker: jobs before their start, and outcomes before they are stored.

Only large ones are counted. `Prefetch` bounds the number of the others.
"""

import threading
from collections.abc import Container, Iterable

from jobkit_core.model.transitions import Outcome
from jobkit_core.stores.contract import PAGE_BYTES, SMALL_JOB
from jobkit_core.worker.attempt import Attempt

_MOST_BYTES = 2 * PAGE_BYTES  # one page is worked on while the next is on its way


class Backlog:
    def __init__(self) -> None:
        self._jobs: dict[Attempt, int] = {}
        self._outcomes: dict[Attempt, int] = {}
        self._outcome_bytes = 0
        self._lock = threading.Lock()

    def add_jobs(self, attempts: Iterable[Attempt]) -> None:
        self._jobs.update({each: size for each in attempts if (size := each.job.characters) > SMALL_JOB})

    def add_outcome(self, attempt: Attempt, outcome: Outcome) -> bool:
        """Returns whether the attempt's lane should close, since even small jobs may end with large outcomes."""
        # The notes hold the checkpoint that the attempt saved.
        if (size := _size(outcome) + len(attempt.job.notes or "")) <= SMALL_JOB:
            return False
        with self._lock:
            self._outcomes[attempt] = size
            self._outcome_bytes += size
        return self.has_too_many_outcomes

    def keep_only(self, held: Container[Attempt]) -> None:
        """Forgets the attempts whose ends are stored."""
        self._jobs = {each: size for each, size in self._jobs.items() if each in held}
        with self._lock:
            self._outcomes = {each: size for each, size in self._outcomes.items() if each in held}
            self._outcome_bytes = sum(self._outcomes.values())

    @property
    def has_too_many_outcomes(self) -> bool:
        return self._outcome_bytes >= _MOST_BYTES

    @property
    def has_too_many_jobs(self) -> bool:
        """Running jobs do not count, or large ones would leave slots idle."""
        waiting = sum(size for each, size in self._jobs.items() if each.outcome or not each.started_at)
        return waiting >= _MOST_BYTES


def _size(outcome: Outcome) -> int:
    size = len(outcome.result or "")
    if outcome.error:
        size += len(outcome.error.message) + len(outcome.error.traceback)
    return size + sum(map(len, outcome.logs)) if outcome.logs else size
