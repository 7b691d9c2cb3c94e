"""The threads of one running worker, and the order in which they start and stop."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable

from jobkit_core import signals
from jobkit_core.client.backend import Backend
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.job import PROCESSING
from jobkit_core.pipeline.threads import start_thread
from jobkit_core.scheduling.roster import HEARTBEAT
from jobkit_core.settings import WorkerSettings
from jobkit_core.stores.query import Query
from jobkit_core.worker.attempt import Attempt, Stop
from jobkit_core.worker.claimer import Isolation
from jobkit_core.worker.completer import Completer
from jobkit_core.worker.fetcher import Fetcher
from jobkit_core.worker.lanes import Lanes
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.notifier import Notifier
from jobkit_core.worker.performer import Performer
from jobkit_core.worker.plans import Plans
from jobkit_core.worker.ration import RationedClaimer
from jobkit_core.worker.routines import Routine
from jobkit_core.worker.supervision import Supervision
from jobkit_core.worker.upkeep import Chores, Timers

log = logging.getLogger("jobkit")

_TIME_TO_NOTICE = 1.0  # for attempts to return once the grace is over
_TIME_TO_WIND_DOWN = 1.0
_TIME_FOR_OBSERVERS = 5.0  # at the least. They may also use what is left of the grace
_GLANCE = 0.002
_EMBEDDED_BATCH = 500  # requests wait while a batch is packed or unpacked


class Crew:
    def __init__(
        self,
        backend: Backend,
        plans: Plans,
        settings: WorkerSettings,
        most_jobs: int | None = None,
        *,
        embedded: bool = False,
        stop_requested: Callable[[], bool] = bool,
        supervision: Supervision | None = None,
    ) -> None:
        """`stop_requested` is true from the moment of a signal, which is before `begin_stop` can be called."""
        batch = _EMBEDDED_BATCH if embedded else backend.store.longest_batch
        queues, size = settings.queues, settings.concurrency or 1
        self._backend = backend
        self._pid = os.getpid()
        isolation = Isolation.OWN_PROCESS if supervision else Isolation.REFUSED
        refused = () if supervision else plans.isolated_names
        schedules = backend.schedules.declarations
        lease = Lease(backend, settings.name, list(queues) if queues else None, size, schedules, refused)
        claimer = self._claimer = RationedClaimer(backend, plans, lease, queues, isolation, most_jobs)
        self._lease = lease
        lease.on_joining = self._announce
        self._completer = Completer(backend, lease, batch)
        self._notifier = Notifier()
        performer = Performer(
            backend,
            lease.check_soon,
            is_stopping=lambda: bool(self._stop_by) or stop_requested(),
            supervision=supervision,
        )
        self._lanes = Lanes(backend, performer, size, self._completer.add, lambda: self._fetcher.routine.wake())
        self._fetcher: Fetcher = Fetcher(backend, claimer, self._lanes, lease, self._completer.add, batch, self._room)
        self._timers = Timers(backend)
        self._routines = [self._timers.routine, Chores(backend, lease, claimer).routine, self._fetcher.routine]
        self._listener = Routine("listener", self._listen)
        self._announced = False
        self._first_beats: dict[str, int] = {}
        self._stop_by = 0.0
        self._left = threading.Lock()

    @property
    def id(self) -> str:
        return self._lease.owner

    @property
    def stuck(self) -> list[Attempt]:
        return self._lease.stuck

    @property
    def held(self) -> set[Attempt]:
        return self._lease.held.copy()

    @property
    def is_jammed(self) -> bool:
        """Whether stuck attempts hold every slot."""
        return len(self.stuck) >= self._lanes.size

    @property
    def has_worked(self) -> bool:
        return self._claimer.claimed > 0

    @property
    def is_spent(self) -> bool:
        """Whether it has claimed `most_jobs`, and none of them waits for its start."""
        return self._claimer.is_spent and len(self._lease.held) <= self._lanes.busy

    @property
    def running(self) -> int:
        return self._lanes.busy

    def wake_for_jobs(self) -> None:
        self._fetcher.look_now()

    def wake_at(self, instant: int) -> None:
        self._timers.wake_at(instant)

    def sign_on(self) -> None:
        """Raises if the store cannot be written. An embedded worker skips this, so that its app starts anyway."""
        self._lease.beat()
        self._timers.declare()

    def start(self) -> None:
        self._backend.wakeups.sleepers.append(self)
        try:
            self._notifier.routine.start()
            self._completer.start(self._notifier.serve_this_thread)
            if self._backend.catalog.handled_names and self._backend.settings.notify:
                self._listener.start()
            for routine in (self._lease.routine, *self._routines):  # the fetcher last, so a failure holds no job
                routine.start(self._notifier.serve_this_thread)
        except RuntimeError:  # the process can have no more threads
            self.stop_claiming()
            self._leave()
            self._notifier.close()
            raise

    def has_run_out(self) -> bool:
        """Whether no job is running or due, and none is held by a worker that may have died."""
        backend, fetcher = self._backend, self._fetcher
        claims = fetcher.claims
        if self._lease.held or self._completer.is_following_up or self._notifier.backlog:
            return False
        if backend.outbox and backend.outbox.relay():
            return False
        due = self._timers.run_once()
        if (due is not None and due <= backend.store.now()) or backend.workflows.settle_leftovers():
            return False
        if self._awaits_a_silent_owner():
            return False
        asked_at = time.monotonic()
        fetcher.look_now()
        self._wait(lambda: fetcher.claims != claims or fetcher.found_nothing_at > asked_at, 1)
        return fetcher.claims == claims and fetcher.found_nothing_at > asked_at

    def begin_stop(self) -> None:
        """Starts no more jobs. Calling it again starts the grace afresh."""
        self._stop_by = time.monotonic() + self._backend.settings.shutdown_timeout
        self._lease.announce_stop()
        self.stop_claiming()

    def stop_claiming(self) -> None:
        """Lets the running jobs end as usual: a failure or a crash is still their own."""
        if self._listener.stopping.is_set():
            return
        if self in self._backend.wakeups.sleepers:
            self._backend.wakeups.sleepers.remove(self)
        for routine in (self._listener, *self._routines):
            routine.stop()
        self._fetcher.hand_back(self._lanes.take_back())
        log.info("Worker %s is stopping, with %d jobs running", self._lease.owner, self._lanes.busy)

    def finish_stop(self, hurry: Callable[[], bool] = bool) -> None:
        lanes, lease = self._lanes, self._lease
        self._fetcher.routine.join(time.monotonic() + _TIME_TO_WIND_DOWN)
        self._fetcher.hand_back_all()
        self._wait(lambda: not lanes.busy or hurry(), self._stop_by - time.monotonic())
        for attempt in lease.held.copy():
            attempt.stop(Stop.SHUTDOWN)
        self._wait(lambda: not lanes.busy, _TIME_TO_NOTICE)
        self._wait(lambda: len(lease.held) <= lanes.busy, self._backend.settings.store_timeout)
        if lease.held:
            self._linger()
        else:
            self._wait(lambda: not self._completer.is_following_up, self._backend.settings.store_timeout)
            self._leave()
            grace = max(self._stop_by - time.monotonic(), _TIME_FOR_OBSERVERS)
            self._wait(lambda: not self._notifier.backlog, _TIME_TO_WIND_DOWN)
            self._wait(lambda: not self._notifier.backlog or hurry(), grace - _TIME_TO_WIND_DOWN)
            self._notifier.close()
        if self._announced and lease.member:
            self._backend.observers.send_worker(
                signals.worker_stopped, lease.member.info(lease.member.heartbeat.seen_at)
            )

    def keep_jobs_at_exit(self) -> None:
        """For when another process takes them back after this one has ended, so that none can run twice at once."""
        atexit.unregister(self._leave)

    def _linger(self) -> None:
        """A thread cannot be killed, so its job stays ours until it returns or the process ends."""
        log.warning("Worker %s stops with %d jobs that have not ended", self._lease.owner, len(self._lease.held))
        self._lease.shorten()
        atexit.register(self._leave)

        def leave_when_done() -> None:
            while self._lease.held:
                time.sleep(0.05)
            atexit.unregister(self._leave)
            self._wait(lambda: not self._completer.is_following_up, self._backend.settings.store_timeout)
            self._leave()
            self._wait(lambda: not self._notifier.backlog, _TIME_FOR_OBSERVERS)
            self._notifier.close()

        start_thread("parting", leave_when_done)

    def _leave(self) -> None:
        if os.getpid() != self._pid or not self._left.acquire(blocking=False):
            return
        self._completer.close()
        self._lease.routine.stop()
        deadline = time.monotonic() + _TIME_TO_WIND_DOWN
        for routine in (self._lease.routine, *self._routines):
            routine.join(deadline)
        try:
            self._lease.end()
        except JobKitError as error:
            log.warning("Worker %s could not sign off, and will be seen as silent: %s", self._lease.owner, error)

    def _room(self) -> int:
        return 0 if self._completer.is_behind else self._notifier.room

    def _announce(self) -> None:
        if member := self._lease.member:
            queues = ", ".join(member.profile.queues or ["all queues"])
            log.info("Worker %s serves %s, %d at a time", member.id, queues, member.profile.concurrency)
            self._announced = True
            self._backend.observers.send_worker(signals.worker_started, member.info(member.heartbeat.seen_at))

    def _listen(self) -> float:
        self._backend.store.listen(self._fetcher.look_now, self._listener.stopping)
        return 0.1

    def _awaits_a_silent_owner(self) -> bool:
        """A worker is known to be alive once its heartbeat has changed."""
        store = self._backend.store
        beats = store.read(HEARTBEAT)
        alive = [each.key for each in beats if self._first_beats.setdefault(each.key, each.version) != each.version]
        return bool(store.count(Query(states=(PROCESSING,), not_owners=(self.id, *alive)), cap=1))

    @staticmethod
    def _wait(done: Callable[[], object], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not done() and time.monotonic() < deadline:
            time.sleep(_GLANCE)
