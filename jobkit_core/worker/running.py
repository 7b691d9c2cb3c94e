"""One running worker: the order in which its threads start and stop."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jobkit_core import signals
from jobkit_core.concurrency.background_loop import BackgroundLoop
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.execution.attempt import Attempt, Stop
from jobkit_core.hooks.observers import Observers
from jobkit_core.logs import log
from jobkit_core.maintenance.cleaner import Cleaner
from jobkit_core.maintenance.duties import Duty
from jobkit_core.maintenance.rescuer import Rescuer
from jobkit_core.maintenance.scheduler import Scheduler
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.ids import digest
from jobkit_core.model.job import PROCESSING
from jobkit_core.settings import Settings
from jobkit_core.stores import Query, Store
from jobkit_core.stores.contract import Outlook
from jobkit_core.stores.pool import mark_routine_thread, share_connections
from jobkit_core.worker.claimer import Claimer
from jobkit_core.worker.completer import Completer
from jobkit_core.worker.fetcher import Fetcher
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.listener import Listener
from jobkit_core.worker.notifier import Notifier
from jobkit_core.worker.slots import SlotPool
from jobkit_core.worker_registry import HEARTBEAT, heartbeat_interval

_TIME_TO_NOTICE = 1.0  # for attempts to return once the grace is over
_TIME_TO_WIND_DOWN = 1.0
_TIME_FOR_OBSERVERS = 5.0  # at the least. They may also use what is left of the grace
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 1.0
_LISTENERS = 3
_MAINTAINERS = 2  # so that the death of one delays nothing


@dataclass(eq=False, repr=False)
class RunningWorker:
    settings: Settings
    store: Store
    observers: Observers
    wakeups: Wakeups
    lease: Lease
    claimer: Claimer
    fetcher: Fetcher
    slots: SlotPool
    completer: Completer
    notifier: Notifier
    scheduler: Scheduler
    rescuer: Rescuer
    cleaner: Cleaner

    def __post_init__(self) -> None:
        self._pid = os.getpid()
        self._listener = Listener(self.store, self._hear)
        self._maintenance = BackgroundLoop("maintenance", self._maintain)
        self._loops = [self.scheduler.loop, self._maintenance, self.fetcher.loop]
        self._first_beats: dict[str, int] = {}
        self._review_at = self._stop_by = 0.0
        self._left = threading.Lock()
        self.id = self.lease.owner
        self.lease.on_renewed = self._lease_renewed
        self.wake_for_jobs, self.wake_at = self.fetcher.look_now, self.scheduler.wake_at
        self.fetcher.on_filled = self.wakeups.jobs_are_due
        self.scheduler.on_outlook = self._pass_on

        profile = self.lease.profile
        self.serves = digest(repr(profile.queues and sorted(profile.queues)), *sorted(profile.job_names))
        # A worker fires only the schedules that its code knows.
        app = digest(self.cleaner.scope, *sorted(profile.job_names), *sorted(profile.declared_schedules))
        self._listening = Duty(f"listen:{self.serves}", _LISTENERS, lambda: self.is_full)
        self._upkeep = Duty(f"upkeep:{app}", _MAINTAINERS)
        self.lease.duties.on_change = self._follow_duties

    @property
    def is_full(self) -> bool:
        return self.fetcher.is_full

    @property
    def unstuck(self) -> set[Attempt]:
        """What it holds, less the attempts that were told to stop and may never end."""
        return self.lease.held.copy().difference(self.lease.stuck)

    def register(self) -> None:
        """Raises if the store cannot be written. An embedded worker skips this, so that its app starts anyway."""
        self.lease.beat()
        self.scheduler.declare()

    def start(self) -> None:
        self.wakeups.listeners.append(self)
        try:
            self.notifier.loop.start()
            self.completer.start(self._set_up_for_jobs, self._set_up_for_upkeep)
            self.lease.duties.offered = [self._upkeep]
            if self.settings.notify and self.claimer.has_handlers:
                self.lease.duties.offered.append(self._listening)
                self._listener.loop.start()
            self._follow_duties()
            self.lease.loop.start(self._set_up_for_upkeep)
            self._maintenance.start(self._set_up_for_upkeep)
            self.scheduler.loop.start(partial(self._set_up_for_upkeep, patience=1 / 8))
            self.fetcher.loop.start(self._set_up_fetcher)  # last, so that a failure leaves no job held
        except RuntimeError:  # the process can have no more threads
            self.stop_claiming()
            self._leave()
            self.notifier.close()
            raise

    def has_run_out(self) -> bool:
        """Whether no job is running or due, and none is held by a worker that may have died."""
        fetcher, claims = self.fetcher, self.fetcher.claims
        if self.lease.held or self.completer.is_following_up or self.notifier.backlog or self.cleaner.release_jobs():
            return False
        due = self.scheduler.run_once()
        if (due is not None and due <= self.store.now()) or self._has_jobs_of_silent_workers():
            return False
        asked_at = time.monotonic()
        fetcher.look_now()
        _wait(lambda: fetcher.claims != claims or fetcher.found_nothing_at > asked_at, 1)
        return fetcher.claims == claims and fetcher.found_nothing_at > asked_at

    def stop_claiming(self) -> None:
        """Lets the running jobs end as usual: a failure or a crash is still their own."""
        if self.lease.is_retiring:
            return
        self.lease.duties.offered = []
        self.lease.is_retiring = True
        self.lease.loop.wake()
        if self in self.wakeups.listeners:
            self.wakeups.listeners.remove(self)
        self._listener.stop()
        for loop in self._loops:
            loop.stop()
        self.fetcher.hand_back_prefetched()
        log.info("Worker %s is stopping, with %d jobs running", self.id, self.slots.busy)

    def begin_stop(self) -> None:
        """Starts the grace. Calling it again starts that afresh."""
        self._stop_by = time.monotonic() + self.settings.shutdown_timeout
        self.lease.is_stopping = True
        self.lease.loop.wake()
        self.stop_claiming()

    def finish_stop(self, hurry: Callable[[], bool] = bool) -> None:
        """`hurry` ends the grace once it is true."""
        slots, lease = self.slots, self.lease
        self.fetcher.loop.join(time.monotonic() + _TIME_TO_WIND_DOWN)
        self.fetcher.hand_back_all()
        _wait(lambda: not slots.busy or hurry(), self._stop_by - time.monotonic())
        for attempt in lease.held.copy():
            attempt.stop(Stop.SHUTDOWN)
        _wait(lambda: not slots.busy, _TIME_TO_NOTICE)
        _wait(lambda: len(lease.held) <= slots.busy, self.settings.store_timeout)
        if lease.held:  # a thread cannot be killed, so its job stays ours until it returns or the process ends
            log.warning("Worker %s stops with %d jobs that have not ended", self.id, len(lease.held))
            lease.shorten()
            atexit.register(self._leave)
            start_thread("parting", self._part)
        else:
            self._part(hurry)
        if worker := lease.registration:
            self.observers.send_worker(signals.worker_stopped, worker.info(worker.heartbeat.seen_at))

    def keep_jobs_at_exit(self) -> None:
        """For when another process takes them back after this one has ended, so that none can run twice at once."""
        atexit.unregister(self._leave)

    def _part(self, hurry: Callable[[], bool] = bool) -> None:
        while self.lease.held:
            time.sleep(0.05)
        _wait(lambda: not self.completer.is_following_up, self.settings.store_timeout)
        atexit.unregister(self._leave)
        self._leave()
        grace = max(self._stop_by - time.monotonic(), _TIME_FOR_OBSERVERS)
        _wait(lambda: not self.notifier.backlog, _TIME_TO_WIND_DOWN)
        _wait(lambda: not self.notifier.backlog or hurry(), grace - _TIME_TO_WIND_DOWN)
        self.notifier.close()

    def _leave(self) -> None:
        if os.getpid() != self._pid or not self._left.acquire(blocking=False):
            return
        self.completer.close()
        self.lease.loop.stop()
        deadline = time.monotonic() + _TIME_TO_WIND_DOWN
        for loop in (self.lease.loop, *self._loops):
            loop.join(deadline)
        try:
            self.lease.end(self.rescuer.dismiss)
        except JobKitError as error:
            log.warning("Worker %s could not unregister, and will be seen as silent: %s", self.id, error)

    def _lease_renewed(self, is_first: bool) -> None:
        if is_first and (worker := self.lease.registration):
            queues = ", ".join(worker.profile.queues or ["all queues"])
            log.info("Worker %s serves %s, %d at a time", self.id, queues, worker.profile.concurrency)
            self.observers.send_worker(signals.worker_started, worker.info(worker.heartbeat.seen_at))
        self.fetcher.look_now()

    def _set_up_for_upkeep(self, patience: float = 1 / 2) -> None:
        """`patience` is in heartbeats."""
        self.notifier.serve_this_thread()
        mark_routine_thread()
        share_connections(lambda: patience * heartbeat_interval(self.settings.lease))

    def _set_up_for_jobs(self) -> None:
        """Claims and outcomes are quickest on a connection each. But a worker off duty is one of many."""
        self.notifier.serve_this_thread()
        patience = heartbeat_interval(self.settings.lease) / 2
        share_connections(lambda: patience if self._listening.rank is self._upkeep.rank is None else 0)

    def _set_up_fetcher(self) -> None:
        self._set_up_for_jobs()
        mark_routine_thread()

    def _follow_duties(self) -> None:
        listens, maintains = self._listening.rank is not None, self._upkeep.rank is not None
        self._listener.switch(listens or maintains)
        self.scheduler.set_on_duty(maintains)
        self._maintenance.wake()
        # A worker that leaves the wake-ups to others must find the jobs that those have no room for.
        longest = _LONGEST_PAUSE if self.settings.notify and not listens else self.settings.poll_interval
        self.fetcher.poll_interval = min(self.settings.poll_interval, longest)
        self.fetcher.loop.wake()

    def _hear(self) -> None:
        if self._listening.rank == 0:
            self.fetcher.look_now()
        elif self._listening.rank:
            self.fetcher.look_unless_beaten()
        self.scheduler.look_soon()

    def _pass_on(self, outlook: Outlook) -> None:
        self.fetcher.saw_jobs(outlook.has_ready)
        if self.cleaner.notice(outlook):
            self._maintenance.wake()

    def _maintain(self) -> float:
        interval, rank = heartbeat_interval(self.settings.lease), self._upkeep.rank
        if time.monotonic() >= self._review_at:
            self._review_at = time.monotonic() + interval
            self.scheduler.return_permits()
            self.claimer.review_peers()
        if rank is None:
            return interval
        if healthy_for := self.lease.healthy_for:
            self.rescuer.step(healthy_for, self.settings.lease)
        # Retention can wait for a successor, and two workers would only read the same pages.
        has_more = self.cleaner.step(expires=rank == 0)
        return _SHORTEST_PAUSE if has_more else min(_LONGEST_PAUSE, self.settings.poll_interval, interval)

    def _has_jobs_of_silent_workers(self) -> bool:
        """A worker is known to be alive once its heartbeat has changed."""
        beats = self.store.read(HEARTBEAT)
        alive = [each.key for each in beats if self._first_beats.setdefault(each.key, each.version) != each.version]
        return bool(self.store.count(Query(states=(PROCESSING,), not_owners=(self.id, *alive)), cap=1))


def _wait(done: Callable[[], object], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        time.sleep(_SHORTEST_PAUSE)
