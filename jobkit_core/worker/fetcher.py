"""Keeps the slots supplied with jobs, and hands back those that would otherwise wait behind slow ones."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from jobkit_core.concurrency.background_loop import BackgroundLoop
from jobkit_core.execution.attempt import Attempt, PutBack
from jobkit_core.model.transitions import CRASHES_TO_RUN_ALONE
from jobkit_core.worker.claimer import Claimer
from jobkit_core.worker.followers import Followers
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.prefetch import Prefetch
from jobkit_core.worker.slots import SlotPool

_HAND_BACK_AFTER = 2.5  # windows of the prefetch
_SHORT_PAUSE, _SHORTEST_PAUSE = 0.02, 0.002
_HEAD_START, _LONGEST_HESITATION = 0.005, 0.25
_NEVER = float("inf")

# One crash suspect runs at a time in a process, or one worker's crash would be blamed on another's job.
_alone_in_process = threading.Lock()


@dataclass(eq=False, repr=False)
class Fetcher:
    _claimer: Claimer
    _slots: SlotPool
    _followers: Followers
    _lease: Lease
    _room_downstream: Callable[[], int]
    _longest_batch: int
    poll_interval: float

    def __post_init__(self) -> None:
        self._prefetch = Prefetch(self._slots.size, self._longest_batch)
        self._offered = 0
        self._offers: deque[tuple[float, int]] = deque()  # when, and how many had been offered by then
        self._look_at = 0.0  # because something says that there are jobs
        self._looked_at = self._poll_put_off_until = self._hesitation = 0.0
        self._suspect: Attempt | None = None
        self._suspect_started = False
        self.claims = 0
        self.found_nothing_at = 0.0  # when a look that found nothing began
        self.on_prefetch: Callable[[int], None] = lambda jobs: None
        self.on_filled: Callable[[], None] = lambda: None  # it has no room for jobs that may be waiting
        self.loop = BackgroundLoop("fetcher", self._step)
        self._slots.on_room = self.loop.wake
        self._offering = threading.Lock()
        self._followers.start, self._followers.hand_back = self._offer, partial(self.hand_back, gives_up_turn=True)

    @property
    def is_full(self) -> bool:
        return self._slots.busy + len(self._slots.ready) >= self._slots.size

    def look_now(self) -> None:
        self._look_at = 0.0
        self.loop.wake()

    def look_unless_beaten(self) -> None:
        """For a wake-up that another worker should answer first. The more often it did, the less this one looks."""
        if (look_at := max(time.monotonic() + _HEAD_START, self._looked_at + self._hesitation)) < self._look_at:
            self._look_at = look_at
            self.loop.wake()

    def saw_jobs(self, has_any: bool) -> None:
        """Another thread has asked the store. If it keeps doing so and finds no job, that stands in for the polls."""
        self._poll_put_off_until = 0.0 if has_any else time.monotonic() + 1.5 * self.poll_interval
        if has_any:
            self.loop.wake()

    def hand_back(self, attempts: Iterable[Attempt], *, gives_up_turn: bool = False) -> None:
        for attempt in attempts:
            self._slots.end(attempt, PutBack(attempt.job.run_at, gives_up_turn=gives_up_turn))

    def hand_back_prefetched(self) -> None:
        self._followers.hand_back_stalled(since=_NEVER)
        self.hand_back(self._slots.take_back())

    def hand_back_all(self) -> None:
        """For after `loop` has stopped."""
        self.hand_back_prefetched()
        suspect, self._suspect = self._suspect, None
        if suspect and self._suspect_started:
            _alone_in_process.release()
        elif suspect:
            self.hand_back([suspect])

    def _step(self) -> float:
        slots, now = self._slots, time.monotonic()
        self._hand_back_if_stale(now)
        slots.backlog.keep_only(self._lease.held)
        if slots.backlog.has_too_many_outcomes:
            return _SHORTEST_PAUSE
        if slots.ready:  # slots close while too many outcomes wait
            slots.open()
        if self._suspect:
            self._run_alone(self._suspect)
            return _SHORT_PAUSE
        in_slots, followers = len(slots.ready) + slots.busy, self._followers.count
        size = self._prefetch.size(now, self._offered - in_slots)
        self.on_prefetch(size - slots.size + followers)
        room, worth_a_claim = size - in_slots, min(self._longest_batch, size // 3)
        slots.low_water = max(0, size - slots.size - worth_a_claim)
        pause = _SHORT_PAUSE if slots.ready or followers else self.poll_interval
        if now < (look_at := min(self._look_at, max(self._looked_at + self.poll_interval, self._poll_put_off_until))):
            return min(look_at - now, pause)
        if now > self._lease.valid_until:
            return _SHORT_PAUSE
        if len(self._lease.held) - in_slots - followers > self._prefetch.most_unstored:
            return _SHORTEST_PAUSE
        if room <= 0 or (slots.ready and room < worth_a_claim):
            return pause
        if (room := min(room, self._room_downstream() - len(slots.ready))) <= 0 or slots.backlog.has_too_many_jobs:
            return _SHORTEST_PAUSE
        self._claim(min(room, self._longest_batch), self._prefetch.room_for_followers(followers), now)
        return 0

    def _claim(self, wanted: int, followers: int, now: float) -> None:
        self._look_at, self._looked_at = _NEVER, now
        try:
            attempts = self._claimer.claim(wanted, followers, self._followers.quick_names)
        except BaseException:
            self._lease.doubt()
            raise
        if attempts is None:
            self.found_nothing_at = now
            self._hesitation = min(max(2 * self._hesitation, _SHORTEST_PAUSE), _LONGEST_HESITATION)
            return
        self._hesitation /= 2  # it settles where half of the looks find jobs
        self._prefetch.claim_took(time.monotonic() - now)
        self.claims += 1
        self._followers.add(attempts)
        if not self._claimer.picker.took_the_last:
            self._look_at = 0.0
        if self.loop.stopping.is_set():
            self.hand_back(attempts)
        elif suspects := [attempt for attempt in attempts if attempt.job.notes and _must_run_alone(attempt)]:
            self._suspect, self._suspect_started = suspects[0], False
            self.hand_back(attempt for attempt in attempts if attempt is not suspects[0])
        elif attempts:
            self._offer(attempts)
            if not self._look_at and self.is_full:
                self.on_filled()

    def _offer(self, attempts: list[Attempt]) -> None:
        """The completer calls it too, for followers."""
        with self._offering:
            self._offered += len(attempts)
            self._offers.append((time.monotonic(), self._offered))
        self._slots.offer(attempts)

    def _hand_back_if_stale(self, now: float) -> None:
        long_ago = now - _HAND_BACK_AFTER * self._prefetch.window
        self._followers.hand_back_stalled(long_ago)
        with self._offering:
            started = self._offered - len(self._slots.ready)
            while self._offers and self._offers[0][1] <= started:
                self._offers.popleft()
            if self._offers and self._offers[0][0] < long_ago:
                stale = self._slots.take_back()
                self._offered -= len(stale)
                self._offers.clear()
                self.hand_back(stale)

    def _run_alone(self, suspect: Attempt) -> None:
        if self._suspect_started:
            if suspect not in self._lease.held:
                self._suspect = None
                _alone_in_process.release()
                self.loop.wake()
        elif self._lease.held == {suspect} and _alone_in_process.acquire(blocking=False):
            self._suspect_started = True
            suspect.start_by = self._lease.valid_until  # its start is a fenced write, so the wait is no risk
            self._offer([suspect])


def _must_run_alone(attempt: Attempt) -> bool:
    """A process of its own is not enough for a job that was there when the whole machine or container went down."""
    notes = attempt.job.read_notes()
    is_contained = attempt.plan.isolated and notes.get("crashed_in_isolation")
    return notes.get("crashes", 0) >= CRASHES_TO_RUN_ALONE and not is_contained
