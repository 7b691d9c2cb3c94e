"""How each job type is run under this host, worked out once."""

import inspect
from dataclasses import dataclass

from jobkit_core.client.backend import Backend
from jobkit_core.model.filters import PERFORM_HOOKS, FilterSpec, overrides
from jobkit_core.pipeline.activation import Activation
from jobkit_core.pipeline.catalog import Definition
from jobkit_core.pipeline.hooks import classes_among


@dataclass(frozen=True, slots=True)
class Plan:
    definition: Definition
    activation: Activation  # builds the class filters in order, then the handler
    filters: tuple[FilterSpec, ...]
    handler_is_async: bool
    has_async_code: bool
    decides_state: bool
    isolated: bool = False  # a thread waits here, and another process runs the attempt

    @property
    def needs_loop(self) -> bool:
        return (self.has_async_code or self.activation.needs_loop) and not self.isolated


class Plans:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._by_name: dict[str, Plan] = {}

    def prepare(self) -> None:
        """Raises `ConfigurationError` now for whatever could not be built later."""
        for name in self._backend.catalog.handled_names:
            self.get(name)
        self._backend.hooks.prepare()
        _ = self._backend.schedules.declared

    @property
    def isolated_names(self) -> set[str]:
        catalog = self._backend.catalog
        return {name for name in catalog.handled_names if catalog.by_name[name].options.isolate}

    def get(self, name: str) -> Plan | None:
        if plan := self._by_name.get(name):
            return plan
        definition = self._backend.catalog.by_name.get(name)
        if definition is None or definition.handler is None:
            return None
        filters = tuple(spec for spec in definition.filters if overrides(spec, *PERFORM_HOOKS, "on_state_changing"))
        hooks = [getattr(spec, hook) for spec in filters for hook in PERFORM_HOOKS]
        handler_is_async = _is_async(definition.handler.handle)
        plan = self._by_name[name] = Plan(
            definition,
            self._backend.host.activation((*classes_among(filters), definition.handler), in_job=True),
            filters,
            handler_is_async,
            has_async_code=handler_is_async or any(map(_is_async, hooks)),
            decides_state=any(overrides(spec, "on_state_changing") for spec in filters),
        )
        return plan


def _is_async(function: object) -> bool:
    """Also behind a decorator whose wrapper is a plain `def`."""
    return callable(function) and any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
