"""One store and the rules that stand on it, wired together."""

from collections.abc import Iterable
from pathlib import Path

from jobkit_core.admin.actions import Actions
from jobkit_core.api.recurring import Recurring
from jobkit_core.concurrency.threads import Loops, Threads
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.enqueue.creator import Creator
from jobkit_core.enqueue.outbox import Outbox, outbox_store
from jobkit_core.hooks.filters import FilterRunner
from jobkit_core.hooks.injection import Host
from jobkit_core.hooks.observers import Observers
from jobkit_core.limits.limiter import Limiter
from jobkit_core.model.job import Job
from jobkit_core.recurring.firing import Firing
from jobkit_core.recurring.schedules import Schedules
from jobkit_core.registry import Registry
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import Store
from jobkit_core.updater import Updater
from jobkit_core.worker_registry import WorkerRegistry
from jobkit_core.workflows.settling import Workflows


class Backend:
    def __init__(
        self,
        kit: object,
        settings: Settings,
        store: Store,
        registry: Registry,
        host: Host,
        declared: Iterable[Recurring],
        folder: Path,
    ) -> None:
        self.settings = settings
        self.store = store
        self.registry = registry
        self.host = host
        self.threads = Threads()
        self.loops = Loops()
        self.wakeups = Wakeups()
        self.filters = FilterRunner(registry, host, self.loops)
        self.observers = Observers(kit, store, registry, self.filters)
        self.creator = Creator(store, self.filters, self.observers, self.wakeups)
        self.updater = Updater(store, self.observers, self.wakeups, settings.store_timeout)
        self.workflows = Workflows(store, self.updater)
        self.limiter = Limiter(store, self.updater, self.wakeups)
        self.workers = WorkerRegistry(store)
        self.schedules = Schedules(store, registry, self.workers, self.wakeups, declared)
        self.firing = Firing(store, registry, self.schedules, self.creator, self.updater, self.workflows)
        in_app = outbox_store(settings, folder) if settings.outbox_url else None
        # Memory follows any session by itself, and must not take real jobs out of an outbox.
        self.outbox = Outbox(in_app, store, self.threads, self._relayed) if in_app and store.durable else None
        self.actions = Actions(store, self.updater, self.workflows, self.outbox)

    def _relayed(self, jobs: list[Job]) -> None:
        self.wakeups.stored(jobs)
        self.workflows.settle(jobs)
