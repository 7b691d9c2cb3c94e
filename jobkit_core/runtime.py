"""A kit at work for one app: its settings, store, managers and workers."""

import asyncio
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path

from jobkit_core.client.async_manager import AsyncStoreManager
from jobkit_core.client.backend import Backend
from jobkit_core.client.enqueuer import Enqueuer
from jobkit_core.client.manager import StoreManager
from jobkit_core.model.forks import notice_fork, reset_after_fork
from jobkit_core.model.recurring import Recurring
from jobkit_core.pipeline.activation import Host
from jobkit_core.pipeline.catalog import Catalog
from jobkit_core.recycling import recycling
from jobkit_core.settings import Settings, WorkerSettings
from jobkit_core.stores.contract import Store
from jobkit_core.stores.urls import store_for
from jobkit_core.worker.crew import Crew
from jobkit_core.worker.drain import Drain
from jobkit_core.worker.health import Probe
from jobkit_core.worker.plans import Plans
from jobkit_core.worker.worker import Worker

log = logging.getLogger("jobkit")

EMBEDDED_CONCURRENCY = 5
STANDALONE_CONCURRENCY = 10


class Runtime:
    def __init__(
        self,
        kit: object,
        settings: Settings,
        folder: Path,
        catalog: Catalog,
        host: Host,
        declared: Iterable[Recurring],
    ) -> None:
        self.kit = kit
        self.settings = settings
        self.folder = folder
        self._declared = declared
        self.backend = Backend(kit, settings, store_for(settings, folder), catalog, host, declared, folder)
        self.plans = Plans(self.backend)
        self.jobs = StoreManager(Enqueuer(self.backend))
        self.async_jobs = AsyncStoreManager(self.jobs)
        self.probe = Probe(self.backend)
        self.after_fork()
        reset_after_fork(self)
        log.info("JobKit stores its jobs in %s, namespace %s", self.backend.store.description, settings.namespace)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._embedded: list[Crew] = []
        self._standalone = 0
        self._stop_serving: tuple[asyncio.Event, Future[None]] | None = None

    @property
    def stores(self) -> list[Store]:
        """The store, and then the outbox's if there is one."""
        return [self.backend.store, self.backend.outbox.store] if self.backend.outbox else [self.backend.store]

    def with_settings(self, **changes: object) -> "Runtime":
        """The same app, with connections of its own."""
        settings, backend = self.settings.model_copy(update=changes), self.backend
        return Runtime(self.kit, settings, self.folder, backend.catalog, backend.host, self._declared)

    def worker(
        self,
        name: str | None,
        queues: str | Sequence[str] | Mapping[str, float] | None,
        concurrency: int | None,
    ) -> Worker:
        return Worker(self.backend, self.plans, self.worker_settings(name, queues, concurrency), self.serving)

    def worker_settings(
        self,
        name: str | None,
        queues: str | Sequence[str] | Mapping[str, float] | None,
        concurrency: int | None,
    ) -> WorkerSettings:
        """A name from the `workers` setting brings that worker's queues and concurrency."""
        named = next((each for each in self.settings.workers if each.name == name), WorkerSettings())
        given = {"name": name, "queues": queues, "concurrency": concurrency}
        values = {**self._completed(named, STANDALONE_CONCURRENCY).model_dump()}
        values.update((key, value) for key, value in given.items() if value is not None)
        return WorkerSettings.checked(values)

    def start_embedded(self, gunicorn_worker: object = None) -> bool:
        """Returns `False` if this process runs them already, or is a standalone worker."""
        notice_fork()
        if self._embedded or self._standalone:
            return False
        with self._lock:
            if self._embedded:
                return False
            self.plans.prepare()
            try:
                for each in self.settings.workers:
                    crew = Crew(self.backend, self.plans, self._completed(each, EMBEDDED_CONCURRENCY), embedded=True)
                    crew.start()
                    self._embedded.append(crew)
                recycling.add(self._embedded, gunicorn_worker)
            except RuntimeError:  # a thread could not start, and the next call tries again
                self.stop_embedded()
                raise
        return True

    def stop_embedded(self) -> None:
        notice_fork()
        with self._lock:
            for crew in self._embedded:
                crew.begin_stop()
            for crew in self._embedded:
                crew.finish_stop(hurry=recycling.holds_up_requests)
            recycling.remove(self._embedded)
            self._embedded = []

    def drain(self, scheduled: bool, raise_errors: bool) -> int:
        return Drain(self.backend, self.plans, None, scheduled).run(raise_errors)

    async def async_drain(self, scheduled: bool, raise_errors: bool) -> int:
        drain = Drain(self.backend, self.plans, asyncio.get_running_loop(), scheduled)
        try:
            return await asyncio.to_thread(drain.run, raise_errors)
        finally:
            drain.stopping = True

    def close(self) -> None:
        self.stop_embedded()
        if not self._standalone:
            self.backend.loops.close()
        self.backend.close()

    def _completed(self, worker: WorkerSettings, concurrency: int) -> WorkerSettings:
        return worker.model_copy(
            update={
                "queues": worker.queues or self.settings.queues,
                "concurrency": worker.concurrency or self.settings.concurrency or concurrency,
            }
        )

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Keeps the host's lifespan running from the first standalone worker's start to the last one's end."""
        notice_fork()
        with self._lock:
            if not self._standalone and (lifespan := self.backend.host.serving()):
                self._stop_serving = self._enter_on_loop(lifespan)
            self._standalone += 1
        try:
            yield
        finally:
            with self._lock:
                self._standalone -= 1
                if not self._standalone and self._stop_serving:
                    (stop, ended), self._stop_serving = self._stop_serving, None
                    self.backend.loops.current().call_soon_threadsafe(stop.set)
                    ended.result()

    def _enter_on_loop(self, lifespan: AbstractAsyncContextManager[object]) -> tuple[asyncio.Event, Future[None]]:
        """One task enters and leaves it, as task groups and cancel scopes inside require."""
        entered, stop = threading.Event(), asyncio.Event()

        async def serve() -> None:
            async with lifespan:
                entered.set()
                await stop.wait()

        ended = asyncio.run_coroutine_threadsafe(serve(), self.backend.loops.current())
        ended.add_done_callback(lambda _: entered.set())
        entered.wait()
        if ended.done():
            ended.result()
        return stop, ended
