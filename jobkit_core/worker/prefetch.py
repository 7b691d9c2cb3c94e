"""How many jobs, and how many bytes, may wait in a worker."""

import threading
from collections import deque
from collections.abc import Container, Iterable

from jobkit_core.execution.attempt import Attempt
from jobkit_core.model.job import SMALL_JOB
from jobkit_core.model.transitions import Outcome
from jobkit_core.stores import PAGE_BYTES

_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.1, 2.0
_MOST_BATCHES = 3
_WINDOWS_OF_FOLLOWERS, _MOST_FOLLOWERS = 5, 10_000
_MOST_BYTES = 2 * PAGE_BYTES  # one page is worked on while the next is on its way


class Prefetch:
    """A worker holds as many jobs as it finished in the last tenth of a second, or in the time of two claims.

    So slow jobs are never prefetched, and for quick ones the number doubles with each round trip.
    """

    def __init__(self, concurrency: int, longest_batch: int) -> None:
        self._concurrency = concurrency
        self._finished: deque[tuple[float, int]] = deque()
        self._last_total = 0
        self._recent = 0
        self._most = _MOST_BATCHES * longest_batch
        self.most_unstored = max(concurrency, self._most * 2 // 3)  # ended jobs that may wait for the completer
        self.window = _SHORTEST_WINDOW

    def claim_took(self, seconds: float) -> None:
        """A window that is shorter than a claim is empty after each, and the number would never grow."""
        self.window = min(_LONGEST_WINDOW, max(_SHORTEST_WINDOW, 2 * seconds))

    def size(self, now: float, total_finished: int) -> int:
        if (more := total_finished - self._last_total) > 0:
            self._finished.append((now, more))
            self._recent += more
            self._last_total = total_finished
        while self._finished and self._finished[0][0] < now - self.window:
            self._recent -= self._finished.popleft()[1]
        return max(self._concurrency, min(self._recent, self._most))

    def room_for_followers(self, held: int) -> int:
        """For one claim. A line moves up by one job for each commit, so its followers wait longer than other jobs."""
        most = min(_WINDOWS_OF_FOLLOWERS * (self._recent - self._concurrency), _MOST_FOLLOWERS)
        return max(0, min(most - held, self._most))


class Backlog:
    """The bytes of large jobs that wait for their start, and of large outcomes that wait to be stored."""

    def __init__(self) -> None:
        self._jobs: dict[Attempt, int] = {}
        self._outcomes: dict[Attempt, int] = {}
        self._outcome_bytes = 0
        self._lock = threading.Lock()

    def add_jobs(self, attempts: Iterable[Attempt]) -> None:
        self._jobs.update({each: size for each in attempts if (size := each.job.characters) > SMALL_JOB})

    def add_outcome(self, attempt: Attempt, outcome: Outcome) -> bool:
        """Returns whether the attempt's slot should close, since even small jobs may end with large outcomes."""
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
        waiting = sum(size for each, size in self._jobs.items() if each.ending or not each.started_at)
        return waiting >= _MOST_BYTES


def _size(outcome: Outcome) -> int:
    size = len(outcome.result or "")
    if outcome.error:
        size += len(outcome.error.message) + len(outcome.error.traceback)
    return size + sum(map(len, outcome.logs)) if outcome.logs else size
