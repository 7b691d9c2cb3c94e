"""The kit: what an app registers, and where it gets its managers and workers."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from jobkit_core.api.filters import FilterSpec
from jobkit_core.api.managers import AsyncJobManager, JobManager
from jobkit_core.api.options import DeclaredOptions, job
from jobkit_core.api.recurring import Recurring
from jobkit_core.api.task import Task
from jobkit_core.functions import JobFunction
from jobkit_core.hooks.filters import classes_among
from jobkit_core.hooks.injection import Activator, Host, WithoutArguments
from jobkit_core.logs import log
from jobkit_core.model.errors import ConfigurationError, InvalidSchedule
from jobkit_core.model.times import Duration, positive_seconds
from jobkit_core.registry import HandlerClass, HandlerSource, JobType, Registry, handlers_in
from jobkit_core.serialization.codec import Serializer
from jobkit_core.settings import load_settings

if TYPE_CHECKING:
    from jobkit_core.runtime import Queues, Runtime
    from jobkit_core.worker.health import Health
    from jobkit_core.worker.worker import Worker

HandlerT = TypeVar("HandlerT", bound=HandlerClass)
T = TypeVar("T")
P = ParamSpec("P")


class JobKit:
    """Background jobs without a framework. Building a kit opens no connection and starts no worker.

    `handlers` are classes, or modules to scan. `records` are types that another service runs. `defaults`
    are `@job` options for every record. `activator(cls)` is a context manager, sync or async, that yields
    an instance. Other keywords are settings. Raises `ConfigurationError`, or `InvalidJob` for a record
    that cannot be stored.
    """

    _is_hosted = False  # by a framework, whose `init_app` attaches it

    def __init__(
        self,
        *,
        handlers: Iterable[HandlerSource] = (),
        records: Iterable[type | Task[..., Any]] = (),
        filters: Iterable[FilterSpec] = (),
        recurring: Iterable[Recurring] = (),
        defaults: Mapping[str, Any] | None = None,
        activator: Activator | None = None,
        serializer: Serializer | None = None,
        **settings: Any,
    ) -> None:
        self._registry = Registry(_listed(filters, "filters"), defaults or {}, serializer)
        self._recurring = _distinct(_listed(recurring, "recurring"))
        self._activator = activator
        self._keywords = settings
        self.sender: object = self  # of its signals; a view from `for_app` keeps the original
        self._runtimes: list[Runtime] = []
        load_settings(settings, {})  # a kit that waits for its app reports a bad keyword now
        for record in _listed(records, "records"):
            self._registry.add_record(record.record_type if isinstance(record, Task) else record)
        for source in _listed(handlers, "handlers"):
            for handler in handlers_in(source):
                self._registry.add_handler(handler)
        for job_type in self._registry.job_types:
            self._check_constructors(job_type)
        if not self._is_hosted:
            self._attach(Host(activator), {}, Path.cwd())

    def handler(self, cls: HandlerT) -> HandlerT:
        """A class decorator that registers one more handler. Raises `ConfigurationError` for one that cannot run."""
        self._check_constructors(self._registry.add_handler(cls))
        return cls

    @overload
    def task(self, function: Callable[P, T], /, **options: Unpack[DeclaredOptions]) -> Task[P, T]: ...
    @overload
    def task(self, /, **options: Unpack[DeclaredOptions]) -> Callable[[Callable[P, T]], Task[P, T]]: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """A decorator that makes a function a job, stored under the function's name. It takes the options of `@job`.

        The parameters are the job's arguments, except those that are injected: one that has `Depends`, has the
        type `JobContext`, or has the default `injected`. Raises `InvalidJob` for a signature that cannot be stored,
        and `ConfigurationError` for a bad option.
        """
        set_options = job(**options)

        def declare(function: Callable[P, T]) -> Task[P, T]:
            declared = JobFunction(function)
            if not self._registry.serializer:
                declared.check_arguments()
            set_options(declared.record_type)
            job_type = self._registry.add_handler(handler := declared.handler())
            self._check_constructors(job_type)
            return Task(function, job_type.record_type, handler, declared.injected, job_type.codec, lambda: self.jobs)

        return declare if function is None else declare(function)

    def schedule(self, *recurring: Recurring) -> None:
        """Declares schedules as `recurring=` does, for tasks and handlers that were added after the kit was built.

        Call it at import. Raises `InvalidSchedule` for an id that is taken, and once a worker has started.
        """
        if any(runtime.wakeups.listeners for runtime in self._runtimes):
            raise InvalidSchedule("A worker has started already. Call kit.schedule at import, or use add_recurring.")
        # An app factory may make the same call for each app.
        recurring = tuple(each for each in recurring if each not in self._recurring)
        declared = [_distinct([*runtime.schedules.in_code, *recurring]) for runtime in self._runtimes]
        self._recurring[:] = _distinct([*self._recurring, *recurring])
        for runtime, schedules in zip(self._runtimes, declared, strict=True):
            runtime.schedules.set_in_code(schedules)

    @property
    def jobs(self) -> JobManager:
        """The sync manager. Raises `ConfigurationError` if the kit has no app, or cannot tell which is meant."""
        return self.runtime.jobs

    @property
    def async_jobs(self) -> AsyncJobManager:
        """The async manager. Raises as `jobs` does."""
        return self.runtime.async_jobs

    def worker(self, name: str | None = None, queues: "Queues" = None, concurrency: int | None = None) -> "Worker":
        """A worker to use as a context manager, or to `run()`.

        What is left out comes from the settings. Raises `ConfigurationError` for a bad value.
        """
        return self.runtime.worker(name, queues, concurrency)

    def drain(self, scheduled: bool = False, raise_errors: bool = True) -> int:
        """For tests: runs jobs until none is due, and returns the number of attempts.

        `scheduled` skips delays, retry delays and rate limits, but fires no schedule. With `raise_errors`,
        the first failed attempt's exception is raised once it is stored.
        """
        return self.runtime.drain(scheduled, raise_errors)

    async def async_drain(self, scheduled: bool = False, raise_errors: bool = True) -> int:
        """As `drain`, with async handlers on the caller's event loop."""
        return await self.runtime.async_drain(scheduled, raise_errors)

    def health(self, timeout: Duration = 2) -> "Health":
        """For liveness and readiness probes. It waits at most `timeout` seconds for the store, and reports errors."""
        return self.runtime.probe.check(positive_seconds(timeout, "timeout", ConfigurationError))

    async def async_health(self, timeout: Duration = 2) -> "Health":
        """As `health`, without blocking the event loop. `timeout` is in seconds."""
        return await asyncio.to_thread(self.health, timeout)

    def close(self) -> None:
        """Stops the embedded workers and closes the connections. A later call opens new ones."""
        for runtime in self._runtimes:
            runtime.close()
            runtime.host.has_ended = True

    @property
    def waits_for_app(self) -> bool:
        """Not public: whether `init_app` is still to be called."""
        return not self._runtimes

    @property
    def runtime(self) -> "Runtime":
        """Not public: the wiring for the current app, which the command line and the dashboard use."""
        return self._runtimes[0]

    def _attach(
        self, host: Host, config: Mapping[str, Any], folder: Path, recurring: Iterable[Recurring] = (), **settings: Any
    ) -> "Runtime":
        """`recurring` and `settings` are this app's own."""
        from jobkit_core.runtime import Runtime  # it imports most of JobKit, which a kit with no app does not need

        declared = _distinct([*self._recurring, *_listed(recurring, "recurring")])
        # None means "not given", except for a retention setting, where it means "keep for ever".
        own = {name: value for name, value in settings.items() if value is not None or name.startswith("keep_")}
        runtime = Runtime(self, load_settings(self._keywords | own, config), folder, self._registry, host, declared)
        self._runtimes.append(runtime)
        log.info("JobKit stores its jobs in %s, namespace %s", runtime.store.description, runtime.settings.namespace)
        return runtime

    def _check_constructors(self, job_type: JobType) -> None:
        """An app may register its services after the kit is built, so there the check waits for the first worker."""
        if not (self._is_hosted or self._activator):
            WithoutArguments([cls for cls in (*classes_among(job_type.filters), job_type.handler) if cls])


def _listed(values: Iterable[T], what: str) -> list[T]:
    if isinstance(values, type | str) or not isinstance(values, Iterable):
        raise ConfigurationError(f"{what} must be a list, as in {what}=[...], not {values!r}.")
    return list(values)


def _distinct(recurring: list[Recurring]) -> list[Recurring]:
    for each in recurring:
        if not isinstance(each, Recurring):
            raise InvalidSchedule(f"recurring takes Recurring(id, record, cron=...), not {each!r}.")
    if repeated := [name for name, times in Counter(each.id for each in recurring).items() if times > 1]:
        raise InvalidSchedule(f"Two schedules have the id {repeated[0]!r}. Give each its own, and declare it once.")
    return recurring
