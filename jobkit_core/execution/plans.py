"""How each job type is run under this host, worked out once."""

import inspect
from dataclasses import dataclass

from jobkit_core.api.filters import PERFORM_HOOKS, FilterSpec, overrides
from jobkit_core.hooks.filters import classes_among
from jobkit_core.hooks.injection import Activation, Host
from jobkit_core.registry import JobType, Registry


@dataclass(frozen=True, slots=True)
class Plan:
    job_type: JobType
    activation: Activation  # builds the class filters in order, then the handler
    filters: tuple[FilterSpec, ...]
    handler_is_async: bool
    has_async_code: bool
    decides_state: bool  # a filter has `on_state_changing`
    isolated: bool = False  # a thread waits here, and another process runs the attempt

    @property
    def needs_loop(self) -> bool:
        return (self.has_async_code or self.activation.needs_loop) and not self.isolated


class Plans:
    def __init__(self, registry: Registry, host: Host) -> None:
        self._registry = registry
        self._host = host
        self._by_name: dict[str, Plan] = {}

    @property
    def names(self) -> list[str]:
        return [name for name, job_type in self._registry.by_name.items() if job_type.handler]

    @property
    def isolated_names(self) -> set[str]:
        return {name for name in self.names if self._registry.by_name[name].options.isolate}

    def get(self, name: str) -> Plan | None:
        """`None` if there is no handler. Raises `ConfigurationError` for one that cannot be built."""
        if plan := self._by_name.get(name):
            return plan
        job_type = self._registry.by_name.get(name)
        if job_type is None or job_type.handler is None:
            return None
        filters = tuple(spec for spec in job_type.filters if overrides(spec, *PERFORM_HOOKS, "on_state_changing"))
        hooks = [getattr(spec, hook) for spec in filters for hook in PERFORM_HOOKS]
        handler_is_async = _is_async(job_type.handler.handle)
        plan = self._by_name[name] = Plan(
            job_type,
            self._host.activation((*classes_among(filters), job_type.handler), in_job=True),
            filters,
            handler_is_async,
            has_async_code=handler_is_async or any(map(_is_async, hooks)),
            decides_state=any(overrides(spec, "on_state_changing") for spec in filters),
        )
        return plan


def _is_async(function: object) -> bool:
    """Also behind a decorator whose wrapper is a plain `def`."""
    return callable(function) and any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
