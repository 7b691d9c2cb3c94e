"""A kit at work for one app. Every part is made here, and is given the other parts that it uses."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jobkit_core.admin.actions import Actions
from jobkit_core.admin.service import Admin
from jobkit_core.api.recurring import Recurring
from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.concurrency.threads import Loops, Threads, running_loop
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.enqueue.creator import Creator
from jobkit_core.enqueue.enqueuer import Enqueuer
from jobkit_core.enqueue.outbox import Outbox, outbox_store
from jobkit_core.execution.admission import Admission
from jobkit_core.execution.context import ContextServices
from jobkit_core.execution.deadlines import Deadlines, SharedDeadlines
from jobkit_core.execution.executor import Executor
from jobkit_core.execution.invocation import Invoker, RunIsolated
from jobkit_core.execution.outcomes import Decider
from jobkit_core.execution.plans import Plans
from jobkit_core.execution.steps import StepServices
from jobkit_core.hooks.filters import FilterRunner
from jobkit_core.hooks.injection import Host
from jobkit_core.hooks.observers import Observers
from jobkit_core.lifespan import Lifespan
from jobkit_core.limits.control import LimitControl
from jobkit_core.limits.limiter import Limiter
from jobkit_core.maintenance.cleaner import Cleaner
from jobkit_core.maintenance.rescuer import Rescuer
from jobkit_core.maintenance.scheduler import Scheduler
from jobkit_core.managers import AsyncStoreManager, StoreManager
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.job import Job
from jobkit_core.model.text import storable
from jobkit_core.recurring.firing import Firing
from jobkit_core.recurring.schedules import Schedules
from jobkit_core.recycling import recycling
from jobkit_core.registry import Registry
from jobkit_core.settings import Settings, WorkerSettings
from jobkit_core.steps.children import Children
from jobkit_core.steps.journal import Journal
from jobkit_core.steps.messages import Messages
from jobkit_core.steps.service import StepService
from jobkit_core.stores import Store
from jobkit_core.stores.urls import store_for
from jobkit_core.updater import Updater
from jobkit_core.worker.claimer import Claimer, Isolation
from jobkit_core.worker.completer import Completer, EndingWriter
from jobkit_core.worker.drain import DRAIN, Drain
from jobkit_core.worker.fetcher import Fetcher
from jobkit_core.worker.health import Probe
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.notifier import Notifier
from jobkit_core.worker.picker import Picker
from jobkit_core.worker.running import RunningWorker
from jobkit_core.worker.slots import SlotPool
from jobkit_core.worker.worker import Worker
from jobkit_core.worker_registry import Profile, WorkerRegistry
from jobkit_core.workflows.settling import Workflows

EMBEDDED_CONCURRENCY = 5
STANDALONE_CONCURRENCY = 10
_EMBEDDED_BATCH = 500  # requests wait while a batch is packed or unpacked

Queues = str | Sequence[str] | Mapping[str, float] | None


@dataclass(eq=False, repr=False)
class Runtime(ForkAware):
    kit: object
    settings: Settings
    folder: Path
    registry: Registry
    host: Host
    _declared: Iterable[Recurring]

    def __post_init__(self) -> None:
        self.store = store = store_for(self.settings, self.folder)
        self.threads, self.loops, self.wakeups = Threads(), Loops(), Wakeups()
        self.filters = FilterRunner(self.registry, self.host, self.loops)
        self.observers = Observers(self.kit, store, self.registry, self.filters)
        self.updater = Updater(store, self.observers, self.wakeups, self.settings.store_timeout)
        self.workflows = Workflows(store, self.updater)
        self.limiter = Limiter(store, self.updater, self.wakeups)
        self.workers = WorkerRegistry(store)
        self._build_writer = partial(EndingWriter, store, self.workflows, self.limiter, self.observers, self.wakeups)
        self.plans = Plans(self.registry, self.host)

        in_app = outbox_store(self.settings, self.folder) if self.settings.outbox_url else None
        # The memory store follows any session by itself, and must not take real jobs out of an outbox.
        self.outbox = Outbox(in_app, store, self.threads, self._relayed) if in_app and store.durable else None
        timeout = self.settings.store_timeout
        creator = Creator(store, self.outbox, self.filters, self.observers, self.wakeups, self.workflows, timeout)
        self.schedules = Schedules(store, self.registry, self.workers, self.wakeups, self._declared)
        self.firing = Firing(store, self.registry, self.schedules, creator, self.updater)

        actions = Actions(store, self.updater, self.workflows, self.outbox)
        limits = LimitControl(store, self.registry, self.limiter)
        self.admin = Admin(
            self.registry, self.workers, limits, store, self.outbox, actions, self.schedules, self.firing, self.wakeups
        )
        enqueuer, messages = Enqueuer(self.registry, creator), Messages(store, self.outbox, self.workflows)
        children = Children(store, self.updater, self.workflows, enqueuer, self.admin)
        self.steps = StepService(Journal(store), messages, children, creator, self.updater)
        self.jobs = StoreManager(enqueuer, self.admin, self.steps)
        self.async_jobs = AsyncStoreManager(self.jobs)
        self.probe = Probe(self.store, self.threads, self.wakeups)
        self.lifespan = Lifespan(self.host, self.loops)
        super().__init__()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._embedded: list[RunningWorker] = []

    @property
    def stores(self) -> list[Store]:
        """The store, and then the outbox's if there is one."""
        return [self.store, self.outbox.store] if self.outbox else [self.store]

    def with_settings(self, **changes: object) -> "Runtime":
        """The same app, with connections of its own."""
        settings = self.settings.model_copy(update=changes)
        return Runtime(self.kit, settings, self.folder, self.registry, self.host, self.schedules.in_code)

    def check_handlers(self) -> None:
        """Raises `ConfigurationError` now for whatever could not be built later."""
        for name in self.plans.names:
            self.plans.get(name)
        self.filters.prepare()
        _ = self.schedules.declared

    def close(self) -> None:
        self.stop_embedded()
        if not self.lifespan.workers:
            self.loops.close()
        for store in reversed(self.stores):
            store.close()

    def worker(self, name: str | None, queues: Queues, concurrency: int | None) -> Worker:
        build = partial(self.build_worker, self.worker_settings(name, queues, concurrency))
        return Worker(build, self.lifespan)

    def worker_settings(self, name: str | None, queues: Queues, concurrency: int | None) -> WorkerSettings:
        """A name from the `workers` setting brings that worker's queues and concurrency."""
        named = next((each for each in self.settings.workers if each.name == name), WorkerSettings())
        given = {"name": name, "queues": queues, "concurrency": concurrency}
        values = self._with_defaults(named, STANDALONE_CONCURRENCY).model_dump()
        return WorkerSettings.checked(values | {key: value for key, value in given.items() if value is not None})

    def start_embedded(self, gunicorn_worker: object = None) -> bool:
        """Returns `False` if this process runs them already, or is a standalone worker."""
        notice_fork()
        if self._embedded or self.lifespan.workers:
            return False
        with self._lock:
            if self._embedded:
                return False
            try:
                for each in self.settings.workers:
                    worker = self.build_worker(self._with_defaults(each, EMBEDDED_CONCURRENCY), batch=_EMBEDDED_BATCH)
                    worker.start()
                    self._embedded.append(worker)
                recycling.add(self._embedded, gunicorn_worker)
            except RuntimeError:  # a thread could not start, and the next call tries again
                self.stop_embedded()
                raise
        return True

    def stop_embedded(self) -> None:
        notice_fork()
        with self._lock:
            for worker in self._embedded:
                worker.begin_stop()
            for worker in self._embedded:
                worker.finish_stop(hurry=recycling.holds_up_requests)
            recycling.remove(self._embedded)
            self._embedded = []

    def drain(self, scheduled: bool, raise_errors: bool) -> int:
        if self.loops.app and self.loops.app is running_loop():
            raise JobKitError("drain() would block the app's event loop. Use await kit.async_drain().")
        return self._build_drain(self.loops).run(scheduled, raise_errors)

    async def async_drain(self, scheduled: bool, raise_errors: bool) -> int:
        callers = Loops()
        callers.app = asyncio.get_running_loop()
        drain = self._build_drain(callers)
        try:
            return await asyncio.to_thread(drain.run, scheduled, raise_errors)
        finally:
            drain.stopping = True

    def build_worker(
        self,
        own: WorkerSettings,
        stop_requested: Callable[[], bool] = bool,
        *,
        batch: int | None = None,
        shared_deadlines: SharedDeadlines | None = None,
        run_isolated: RunIsolated | None = None,
    ) -> RunningWorker:
        """`stop_requested` is true from the moment of a signal. The last two arguments are a supervisor's."""
        isolation = Isolation.OWN_PROCESS if run_isolated else Isolation.REFUSED
        lease, claimer = self._build_claimer(own, isolation)
        deadlines = Deadlines(self.threads, lease.check_soon, shared_deadlines)
        executor = self.build_executor(
            self.loops, deadlines, lambda: lease.is_stopping or stop_requested(), run_isolated
        )
        batch = batch or self.store.longest_batch
        writer = self._build_writer()
        completer, notifier = Completer(writer, lease.held, batch), Notifier()
        slots = SlotPool(own.concurrency or 1, self.threads, self.loops, executor, completer.add)
        completer.prefetched = slots.ready

        def room_downstream() -> int:
            return 0 if completer.is_behind else notifier.room

        fetcher = Fetcher(claimer, slots, writer.followers, lease, room_downstream, batch, self.settings.poll_interval)
        services = self.settings, self.store, self.observers, self.wakeups
        return RunningWorker(*services, lease, claimer, fetcher, slots, completer, notifier, *self.build_maintenance())

    def build_executor(
        self,
        loops: Loops,
        deadlines: Deadlines,
        is_stopping: Callable[[], bool] = bool,
        run_isolated: RunIsolated | None = None,
    ) -> Executor:
        now = self.store.known_now
        decider = Decider(now, self.filters, is_stopping)
        steps = StepServices(self.steps, self.store, self.registry, self.updater, self.threads, loops, is_stopping)
        return Executor(
            ContextServices(self.store, self.updater, self.jobs, steps),
            Admission(now, self.limiter, self.updater, self.observers, deadlines, is_stopping),
            Invoker(self.threads, loops, deadlines, decider, run_isolated),
            decider,
        )

    def build_maintenance(self) -> tuple[Scheduler, Rescuer, Cleaner]:
        timed = self.workflows, self.schedules, self.firing, self.limiter
        return (
            Scheduler(self.store, self.updater, *timed, self.settings.poll_interval),
            self.build_rescuer(),
            Cleaner(self.settings, self.store, self.workflows, self.outbox),
        )

    def build_rescuer(self) -> Rescuer:
        return Rescuer(self.store, self.registry, self.updater, self.workflows)

    def _build_drain(self, loops: Loops) -> Drain:
        lease, claimer = self._build_claimer(WorkerSettings(name=DRAIN, concurrency=1), Isolation.IN_PLACE)
        executor = self.build_executor(loops, Deadlines(self.threads, lease.check_soon, None))
        writer = self._build_writer()
        return Drain(
            self.store, self.updater, loops, lease, claimer, executor, writer, *self.build_maintenance(), self.limiter
        )

    def _build_claimer(self, own: WorkerSettings, isolation: Isolation) -> tuple[Lease, Claimer]:
        self.check_handlers()
        refused = self.plans.isolated_names if isolation is Isolation.REFUSED else ()
        profile = Profile(
            name=own.name,
            host=storable(socket.gethostname()),
            pid=os.getpid(),
            queues=list(own.queues) if own.queues else None,
            concurrency=own.concurrency or 1,
            job_names=[name for name in self.plans.names if name not in refused],
            declared_schedules=[] if isolation is Isolation.IN_PLACE else self.schedules.declarations,
            started_at=0,
        )
        lease, picker = Lease(self.settings, self.store, self.updater, profile), Picker(self.store, own.queues)
        return lease, Claimer(
            self.store, self.updater, self.workflows, self.workers, self.plans, lease, picker, isolation
        )

    def _relayed(self, jobs: list[Job]) -> None:
        self.wakeups.stored(jobs)
        self.workflows.settle(jobs)

    def _with_defaults(self, worker: WorkerSettings, concurrency: int) -> WorkerSettings:
        queues = worker.queues or self.settings.queues
        concurrency = worker.concurrency or self.settings.concurrency or concurrency
        return worker.model_copy(update={"queues": queues, "concurrency": concurrency})
