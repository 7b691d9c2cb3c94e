"""Runs filter hooks outside an attempt, with class filters built in a scope of their own."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from jobkit_core.api.filters import Filter, FilterSpec, overrides
from jobkit_core.concurrency.threads import Loops
from jobkit_core.hooks.injection import Activation, Host
from jobkit_core.registry import JobType, Registry

_ENQUEUE_HOOKS = ("on_creating", "on_created")
_STATE_HOOKS = ("on_state_changing", "on_state_changed")


def classes_among(specs: Iterable[FilterSpec]) -> tuple[type, ...]:
    return tuple(spec for spec in specs if isinstance(spec, type))


def with_instances(specs: Iterable[FilterSpec], built: Iterable[Any]) -> list[Filter]:
    instances = iter(built)
    return [next(instances) if isinstance(spec, type) else spec for spec in specs]


class FilterRunner:
    def __init__(self, registry: Registry, host: Host, loops: Loops) -> None:
        self._registry = registry
        self._loops = loops
        self.having = cache(self._having)
        self._activation_of = cache(host.activation)

    def prepare(self) -> None:
        """Checks every filter's constructor now, not at its first use."""
        for job_type in self._registry.job_types:
            for hook in (*_ENQUEUE_HOOKS, *_STATE_HOOKS):
                self._activation(self.having(job_type, hook), hook)

    def _having(self, job_type: JobType | None, hook: str) -> Sequence[FilterSpec]:
        """A job type's filters that override `hook`. A type that is unknown here has the global ones."""
        return [spec for spec in (job_type.filters if job_type else self._registry.filters) if overrides(spec, hook)]

    async def call(
        self, job_type: JobType | None, hook: str, use: Callable[[list[Filter]], None], on_loop: bool
    ) -> None:
        """Builds the filters that override `hook`, and calls `use` with them in ascending order."""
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
        classes = classes_among(specs)
        return self._activation_of(classes, in_job=hook in _STATE_HOOKS) if classes else None
