"""Keeps the lanes fed, and hands back what would otherwise wait behind slow jobs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from jobkit_core.client.backend import Backend
from jobkit_core.model.transitions import CRASHES_TO_RUN_ALONE
from jobkit_core.pipeline.interpreter import tuning
from jobkit_core.worker.attempt import Attempt
from jobkit_core.worker.claimer import Claimer
from jobkit_core.worker.lanes import Lanes
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.prefetch import Prefetch
from jobkit_core.worker.routines import Routine

_HAND_BACK_AFTER = 2.5  # windows of the prefetch
_GLANCE = 0.02

# One suspect runs at a time in a process, or one worker's crash would be blamed on another's job.
_alone_in_process = threading.Lock()


class Fetcher:
    def __init__(
        self,
        backend: Backend,
        claimer: Claimer,
        lanes: Lanes,
        lease: Lease,
        on_ended: Callable[[Attempt], None],
        longest_batch: int,
        room_downstream: Callable[[], int],
    ) -> None:
        self._poll_interval = backend.settings.poll_interval
        self._claimer = claimer
        self._lanes = lanes
        self._lease = lease
        self._on_ended = on_ended
        self._longest_batch = longest_batch
        self._room_downstream = room_downstream
        self._prefetch = Prefetch(lanes.size, longest_batch)
        self._offered = 0
        self._offers: deque[tuple[float, int]] = deque()  # when, and how many had been offered by then
        self._look_at = 0.0
        self._suspect: Attempt | None = None
        self._suspect_started = False
        self.routine = Routine("fetcher", self._step)
        self.claims = 0
        self.found_nothing_at = 0.0  # when a look that found nothing began

    def look_now(self) -> None:
        self._look_at = 0.0
        self.routine.wake()

    def hand_back(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            attempt.hand_back()
            self._on_ended(attempt)

    def hand_back_all(self) -> None:
        """For after `routine` has stopped."""
        tuning.expect(self, 0)
        self.hand_back(self._lanes.take_back())
        suspect, self._suspect = self._suspect, None
        if suspect and self._suspect_started:
            _alone_in_process.release()
        elif suspect:
            self.hand_back([suspect])

    def _step(self) -> float:
        lanes, now = self._lanes, time.monotonic()
        self._hand_back_if_stale(now)
        lanes.backlog.keep_only(self._lease.held)
        if lanes.backlog.has_too_many_outcomes:
            return _GLANCE / 10
        lanes.reopen()
        if self._suspect:
            self._run_alone(self._suspect)
            return _GLANCE
        in_lanes = len(lanes.ready) + lanes.busy
        size = self._prefetch.size(now, self._offered - in_lanes)
        tuning.expect(self, 0 if self.routine.stopping.is_set() else size - lanes.size)
        room = size - in_lanes
        enough = min(self._longest_batch, size // 3)
        lanes.low_water = max(0, size - lanes.size - enough)
        if now < self._look_at:
            return min(self._look_at - now, _GLANCE if lanes.ready else self._poll_interval)
        if now > self._lease.valid_until:
            return _GLANCE
        if len(self._lease.held) - in_lanes > self._prefetch.most_unstored:
            return _GLANCE / 10
        if room <= 0 or (lanes.ready and room < enough):
            return _GLANCE if lanes.ready else self._poll_interval
        if (room := min(room, self._room_downstream() - len(lanes.ready))) <= 0 or lanes.backlog.has_too_many_jobs:
            return _GLANCE / 10
        self._look_at = now + self._poll_interval
        attempts = self._claimer.claim(min(room, self._longest_batch))
        if attempts is None:
            self.found_nothing_at = now
        else:
            self._prefetch.claim_took(time.monotonic() - now)
            self.claims += 1
            if not self._claimer.picker.took_the_last:
                self._look_at = 0.0
            self._offer(attempts)
        return 0

    def _offer(self, attempts: list[Attempt]) -> None:
        if self.routine.stopping.is_set():
            return self.hand_back(attempts)
        if suspects := [attempt for attempt in attempts if attempt.job.notes and _must_run_alone(attempt)]:
            self._suspect, self._suspect_started = suspects[0], False
            return self.hand_back(attempt for attempt in attempts if attempt is not suspects[0])
        if attempts:
            self._offered += len(attempts)
            self._offers.append((time.monotonic(), self._offered))
            self._lanes.offer(attempts)
        return None

    def _hand_back_if_stale(self, now: float) -> None:
        started = self._offered - len(self._lanes.ready)
        while self._offers and self._offers[0][1] <= started:
            self._offers.popleft()
        if self._offers and now - self._offers[0][0] > _HAND_BACK_AFTER * self._prefetch.window:
            stale = self._lanes.take_back()
            self._offered -= len(stale)
            self._offers.clear()
            self.hand_back(stale)

    def _run_alone(self, suspect: Attempt) -> None:
        if self._suspect_started:
            if suspect not in self._lease.held:
                self._suspect = None
                _alone_in_process.release()
                self.routine.wake()
        elif self._lease.held == {suspect} and _alone_in_process.acquire(blocking=False):
            self._suspect_started = True
            suspect.start_by = self._lease.valid_until  # its start is a fenced write, so the wait is no risk
            self._offered += 1
            self._lanes.offer([suspect])


def _must_run_alone(attempt: Attempt) -> bool:
    """A process of its own is not enough for a job that was there when the whole machine or container went down."""
    notes = attempt.job.read_notes()
    is_contained = attempt.plan.isolated and notes.get("crashed_alone")
    return notes.get("crashes", 0) >= CRASHES_TO_RUN_ALONE and not is_contained
