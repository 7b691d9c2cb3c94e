"""How many jobs to hold: as many as were finished in the last tenth of a second, or in the time of two claims.

Slow jobs are therefore never prefetched, and for quick ones the number doubles with each round trip.
"""

from collections import deque

_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.1, 2.0
_MOST_BATCHES = 3


class Prefetch:
    def __init__(self, concurrency: int, longest_batch: int) -> None:
        self._concurrency = concurrency
        self._finished: deque[tuple[float, int]] = deque()
        self._last_total = 0
        self._recent = 0
        self._most = _MOST_BATCHES * longest_batch
        self.window = _SHORTEST_WINDOW

    @property
    def most_unstored(self) -> int:
        """How many ended jobs may wait for the completer."""
        return max(self._concurrency, self._most * 2 // 3)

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
