"""The work that must happen on time: making delayed jobs due, deadlines, schedules, and rate windows.

On duty, it asks the store once a second what comes next, and sooner after a wake-up. Off duty, it sees only to what
its own process has stored for the next moments, which the workers on duty might learn of too late.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jobkit_core.concurrency.background_loop import BackgroundLoop
from jobkit_core.limits import usage
from jobkit_core.limits.limiter import Limiter
from jobkit_core.model import transitions
from jobkit_core.model.job import SCHEDULED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.recurring import ticks
from jobkit_core.recurring.firing import Firing
from jobkit_core.recurring.schedules import Schedules
from jobkit_core.steps import messages
from jobkit_core.stores import Order, Query, Store
from jobkit_core.stores.contract import Outlook
from jobkit_core.updater import Transition, Updater
from jobkit_core.workflows.settling import Workflows

_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.002, 1.0
_BETWEEN_BATCHES = 0.02  # when jobs come due in a stream, as in a storm of retries
_SLEEP_IF_WOKEN = 0.5
_OWN_HORIZON = 1.5 * _LONGEST_SLEEP
_OFF_DUTY_SLEEP = 60.0
_NEVER = float("inf")


@dataclass(eq=False, repr=False)
class Scheduler:
    _store: Store
    _updater: Updater
    _workflows: Workflows
    _schedules: Schedules
    _firing: Firing
    _limiter: Limiter
    _poll_interval: float

    def __post_init__(self) -> None:
        self._longest_sleep = min(_LONGEST_SLEEP, self._poll_interval)
        self._running_since: int | None = None
        self._is_on_duty = False
        self._planning = threading.Lock()
        self._looked_at = self._own_until = self._rest_until = 0.0  # on the monotonic clock
        self._look_at = _NEVER
        self.on_outlook: Callable[[Outlook], None] = lambda outlook: None
        self.loop = BackgroundLoop("scheduler", self._step)

    def set_on_duty(self, is_on_duty: bool) -> None:
        self._is_on_duty = is_on_duty
        self.loop.wake()

    def wake_at(self, instant: int) -> None:
        """This process has stored something that is due then."""
        if (delay := (instant - self._store.known_now()) / SECOND) < _OWN_HORIZON:
            look_at = time.monotonic() + max(delay, 0) + _SHORTEST_SLEEP / 2
            with self._planning:
                self._own_until = max(self._own_until, look_at)
            self._plan(look_at)

    def return_permits(self) -> None:
        """Off duty too, a worker must give back the permits that an outage left with it."""
        self._limiter.recover(audit=False)

    def look_soon(self) -> None:
        """Another process may have stored something that is due before the next look."""
        if self._is_on_duty:
            self._plan(self._looked_at + _SLEEP_IF_WOKEN)

    def declare(self) -> int:
        """Stores the schedules in this kit's code, once. Returns when that was."""
        if self._running_since is None:
            self._schedules.declare()
            self._running_since = self._store.now()
        return self._running_since

    def run_once(self, *, fire_schedules: bool = True) -> int | None:
        """Returns when more is due, if that is known."""
        if fire_schedules:
            self.declare()
            self._schedules.review()
        self._limiter.recover()
        outlook = self._store.outlook((ticks.KIND, usage.KIND, messages.KIND))
        self.on_outlook(outlook)
        coming = (
            (outlook.entries.get(ticks.KIND) if fire_schedules else None, self._fire_due),
            (outlook.deadline, self._pass_deadlines),
            (outlook.run_at, self._promote_due),
            (outlook.entries.get(usage.KIND), self._limiter.sweep),
        )
        times = [work() if due_at <= self._store.now() else due_at for due_at, work in coming if due_at is not None]
        return min((instant for instant in times if instant is not None), default=None)

    def _fire_due(self) -> int | None:
        return self._firing.fire_due(self.declare())

    def _pass_deadlines(self) -> int:
        """Expires jobs, or ends their waits."""
        now = self._store.now()
        passed = Query(deadline_by=now, order=Order.DEADLINE)
        return self._change_a_page(passed, partial(transitions.deadline_passed, now=now), now)

    def _promote_due(self) -> int:
        now = self._store.now()

        def promote(job: Job) -> Job | None:
            return transitions.promote(job, now) if job.run_at <= now else None

        return self._change_a_page(Query(states=(SCHEDULED,), due_by=now, order=Order.DUE), promote, now)

    def _change_a_page(self, query: Query, transition: Transition, now: int) -> int:
        """Returns when to look again: at once, unless the jobs are locked. Another worker may have been quicker."""
        jobs = self._store.page(query, self._store.longest_batch).jobs
        self._workflows.settle(changed := self._updater.apply(jobs, transition, wait=False))
        if len(changed) > 1:
            self._rest_until = self._looked_at + _BETWEEN_BATCHES
        is_locked = jobs and not changed and jobs[0] in self._store.get([jobs[0].id])
        return now + SECOND // 10 if is_locked else now

    def _plan(self, look_at: float) -> None:
        if look_at < self._look_at:
            with self._planning:
                self._look_at = min(self._look_at, look_at)
            self.loop.wake()

    def _step(self) -> float:
        self.declare()
        with self._planning:
            if not self._is_on_duty and self._own_until <= self._looked_at:
                self._look_at = _NEVER
                return _OFF_DUTY_SLEEP
            routine_at = self._looked_at + self._longest_sleep if self._is_on_duty else self._own_until
            if (now := time.monotonic()) < (look_at := max(min(self._look_at, routine_at), self._rest_until)):
                return look_at - now
            self._look_at, self._looked_at = _NEVER, now
        if (due := self.run_once()) is not None:
            self._plan(time.monotonic() + max(_SHORTEST_SLEEP, (due - self._store.now()) / SECOND))
        return 0
