"""Keeps claims quick while a long transaction stops vacuum.

Every job then leaves a dead entry at the front of its queue's index, and each claim would fetch every such row. The
floor is a lower bound on `run_at`, which is tested in the index itself. It is used only while reading the heads
without it is slow. An older job that another process puts back, or commits late, is found at the next probe.
"""

import time
from collections.abc import Callable, Iterable

from jobkit_core.model.job import ENQUEUED, Job
from jobkit_core.model.times import SECOND

NO_FLOOR = -(2**62)
ALWAYS_SEEN = 15 * SECOND  # the floor stays this far in the past, at least

_SLOW_PROBE = 0.05
_PAUSE_WHEN_FAST, _PAUSE_WHEN_SLOW = 5.0, 1.0  # seconds between probes, at least
_MOST_TIME_PROBING = 0.1  # as a share


class Floor:
    _value = NO_FLOOR
    _probe_at = 0.0

    def value(self, probe: Callable[[], object], highest: Callable[[], int]) -> int:
        """`probe` reads the heads with no floor. `highest` gives a floor that hides no job that can be claimed."""
        if (began := time.monotonic()) >= self._probe_at:
            probe()
            is_slow = time.monotonic() - began >= _SLOW_PROBE
            self._value, pause = (highest(), _PAUSE_WHEN_SLOW) if is_slow else (NO_FLOOR, _PAUSE_WHEN_FAST)
            self._probe_at = began + max(pause, (time.monotonic() - began) / _MOST_TIME_PROBING)
        return self._value

    def lower_for(self, written: Iterable[Job]) -> None:
        if self._value != NO_FLOOR:
            self._value = min([self._value, *(job.run_at for job in written if job.state == ENQUEUED)])
