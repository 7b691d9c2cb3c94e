"""Adjusts two settings of the interpreter while thousands of jobs are in memory, and restores them afterwards.

The collector takes a batch of jobs for a sign of garbage, and would walk the app's whole heap several times a
second. And a thread that wants the interpreter lock, the app's event loop too, waits 5 ms for each busy one.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jobkit_core.model.forks import reset_after_fork

_FEWEST_JOBS = 128
_OBJECTS_PER_JOB = 16
_SWITCH_INTERVAL = 0.0002


class Tuning:
    def __init__(self) -> None:
        self._jobs: dict[object, int] = {}
        self._usual = self._adjusted = (0, 0.0)
        self._lock = threading.Lock()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        for holder in list(self._jobs):
            self.expect(holder, 0)

    def expect(self, holder: object, jobs: int) -> None:
        """Says how many jobs `holder` has in memory from now on."""
        jobs -= jobs % _FEWEST_JOBS
        if jobs == self._jobs.get(holder, 0):
            return
        with self._lock:
            self._jobs[holder] = jobs
            if not jobs:
                del self._jobs[holder]
            # A value that differs from the one set here is the app's own choice.
            (threshold, interval), (our_threshold, our_interval) = _settings(), self._adjusted
            threshold = self._usual[0] if threshold == our_threshold else threshold
            interval = self._usual[1] if interval == our_interval else interval
            self._usual = (threshold, interval)
            if total := sum(self._jobs.values()):
                threshold = threshold and threshold + total * _OBJECTS_PER_JOB  # 0 turns the collector off
                interval = min(interval, _SWITCH_INTERVAL)
            gc.set_threshold(threshold)
            sys.setswitchinterval(interval)
            self._adjusted = _settings()

    @contextmanager
    def for_jobs(self, jobs: int) -> Iterator[None]:
        self.expect(holder := object(), jobs)
        try:
            yield
        finally:
            self.expect(holder, 0)


def _settings() -> tuple[int, float]:
    # The interval is kept in whole microseconds, and setting it rounds down.
    return gc.get_threshold()[0], round(sys.getswitchinterval(), 6) + 1e-9


tuning = Tuning()
