"""Runs filter hooks outside an attempt, with class filters built in a scope of their own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jobkit_core.api.filters import Filter, FilterSpec, overrides
from jobkit_core.concurrency.threads import Loops
from jobkit_core.hooks.injection import Activation, Host
from jobkit_core.registry import JobType, Registry

_AT_ENQUEUE = ("on_creating", "on_created")
_ELSEWHERE = ("on_state_changing", "on_state_changed")


def classes_among(specs: Iterable[FilterSpec]) -> tuple[type, ...]:
    return tuple(spec for spec in specs if isinstance(spec, type))


def with_instances(specs: Iterable[FilterSpec], built: Iterable[Any]) -> list[Filter]:
    instances = iter(built)
    return [next(instances) if isinstance(spec, type) else spec for spec in specs]


class FilterRunner:
    def __init__(self, registry: Registry, host: Host, loops: Loops) -> None:
        self._registry = registry
        self._host = host
        self._loops = loops
        self._specs: dict[tuple[JobType | None, str], Sequence[FilterSpec]] = {}
        self._activations: dict[tuple[tuple[type, ...], bool], Activation] = {}

    def prepare(self) -> None:
        """Checks every filter's constructor now, not at its first use."""
        for job_type in self._registry.job_types:
            for hook in (*_AT_ENQUEUE, *_ELSEWHERE):
                self._activation(self.having(job_type, hook), hook)

    def having(self, job_type: JobType | None, hook: str) -> Sequence[FilterSpec]:
        """A job type's filters that override `hook`. A type that is unknown here has the global ones."""
        specs = self._specs.get((job_type, hook))
        if specs is None:
            filters = job_type.filters if job_type else self._registry.filters
            specs = self._specs[job_type, hook] = [spec for spec in filters if overrides(spec, hook)]
        return specs

    async def call(
        self, job_type: JobType | None, hook: str, use: Callable[[list[Filter]], None], on_loop: bool
    ) -> None:
        """Hands `use` the filters that have `hook`, in ascending order."""
        specs = self.having(job_type, hook)
        errors: list[Exception] = []

        async def body(built: list[Any]) -> None:
            try:
                use(with_instances(specs, built))
            except Exception as error:
                errors.append(error)
                raise

        try:
            if activation := self._activation(specs, hook):
                await activation.run_anywhere(body, on_loop, self._loops)
            elif specs:
                await body([])
        finally:
            if errors:  # a dependency's teardown may have swallowed or replaced it
                raise errors[0]

    def _activation(self, specs: Sequence[FilterSpec], hook: str) -> Activation | None:
        if not (classes := classes_among(specs)):
            return None
        key = (classes, hook in _ELSEWHERE)
        if key not in self._activations:
            self._activations[key] = self._host.activation(classes, in_job=key[1])
        return self._activations[key]
