"""Fills the parameters of views and constructors from svcs, by their types."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, wraps
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

import svcs
from flask import Flask, current_app
from werkzeug.local import LocalProxy

from jobkit_core import AsyncJobManager, ConfigurationError, JobManager
from jobkit_core.hooks.injection import VARIADIC, cannot_supply, type_not_found
from jobkit_core.hosted import no_kit
from jobkit_core.model.signatures import is_unresolved, signature
from jobkit_core.settings import PREFIX

T = TypeVar("T")

EXTENSION = "jobkit"
_CONFIG_AT_INIT = "jobkit.config"


def _current_jobs() -> JobManager:
    registry_of(current_app)
    return svcs.flask.get(JobManager)


current_jobs = cast(JobManager, LocalProxy(_current_jobs))
"""The current app's manager."""


def inject(view: Callable[..., T]) -> Callable[..., T]:
    """Fills the parameters that the caller leaves out from svcs, by their types. Put it below the route."""

    @cache
    def parameters() -> list[inspect.Parameter]:
        declared = signature(view).parameters.values()
        return [each.replace(annotation=_evaluated(each.annotation, view)) for each in declared]

    @wraps(view)
    def injected(*given: Any, **named: Any) -> Any:
        missing = [each for each in parameters()[len(given) :] if each.name not in named]
        kinds = services_for(view, missing, registry_of(current_app))
        return view(*given, **named, **get_services(kinds))

    @wraps(view)
    async def injected_async(*given: Any, **named: Any) -> Any:
        return await injected(*given, **named)

    return cast(Callable[..., T], injected_async if inspect.iscoroutinefunction(view) else injected)


def registry_of(app: Flask) -> svcs.Registry:
    """The app's registry with the managers in it, also if the app has replaced it since."""
    if EXTENSION not in app.extensions:
        raise no_kit()
    refuse_late_config(app)
    try:
        registry = svcs.flask.get_registry(app)
    except KeyError:
        registry = svcs.flask.get_registry(svcs.flask.init_app(app))
    if JobManager not in registry:
        registry.register_value(JobManager, app.extensions[EXTENSION].jobs)
    if AsyncJobManager not in registry:
        registry.register_value(AsyncJobManager, app.extensions[EXTENSION].async_jobs)
    return registry


def refuse_late_config(app: Flask) -> None:
    now = app.config.get_namespace(PREFIX, lowercase=False, trim_namespace=False)
    read = app.extensions.setdefault(_CONFIG_AT_INIT, now)
    if changed := [name for name in now | read if now.get(name) != read.get(name)]:
        raise ConfigurationError(
            f"{changed[0]} was changed after the kit had read this app's config, so it would have no effect. "
            "Set it before JobKit(app) or kit.init_app(app)."
        )


def services_for(owner: Any, parameters: Iterable[inspect.Parameter], registry: svcs.Registry) -> dict[str, Any]:
    """The service type of each parameter that svcs can fill, by name. `owner` is their view or class."""
    found: dict[str, Any] = {}
    for parameter in parameters:
        wanted = parameter.annotation
        if is_unresolved(wanted):
            raise type_not_found(f"The parameter {parameter.name!r}", inspect.formatannotation(wanted))
        optional = get_origin(wanted) in (Union, UnionType) and get_args(wanted)[1:] == (NoneType,)
        for kind in (wanted, get_args(wanted)[0]) if optional else (wanted,):
            if kind is svcs.Container or kind in registry:
                found.setdefault(parameter.name, kind)
        if parameter.name not in found and parameter.default is parameter.empty and parameter.kind not in VARIADIC:
            raise cannot_supply(parameter.name, owner, _fix(owner, wanted))
    return found


def get_services(kinds: dict[str, Any]) -> dict[str, Any]:
    """Turns the result of `services_for` into arguments, from the current app context's container."""
    return {
        name: svcs.flask.svcs_from() if kind is svcs.Container else svcs.flask.get(kind) for name, kind in kinds.items()
    }


def _fix(owner: object, wanted: object) -> str:
    if not isinstance(owner, type):
        return "Annotate it with JobManager or a type that is registered with svcs, imported outside TYPE_CHECKING."
    if wanted is inspect.Parameter.empty:
        return "Annotate it with a type that is registered with svcs."
    return f"Register it: svcs.flask.register_factory(app, {getattr(wanted, '__name__', wanted)}, make_it)."


def _evaluated(annotation: object, view: Callable[..., object]) -> object:
    """Evaluates one annotation at a time, so that a name imported only for type checking spoils no other."""
    try:
        kind = eval(annotation, inspect.unwrap(view).__globals__) if isinstance(annotation, str) else annotation
    except NameError:
        return inspect.Parameter.empty
    return inspect.Parameter.empty if is_unresolved(kind) else kind
