"""Finds an app's services in svcs.

Importing svcs imports each web framework that is installed. So this module is loaded only once there is an app.
"""

import inspect
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import svcs
from flask import Flask, current_app

from jobkit_core import AsyncJobManager, JobManager
from jobkit_core.hooks.injection import VARIADIC, cannot_supply, type_not_found
from jobkit_core.hosted import no_kit
from jobkit_core.model.signatures import is_unresolved
from jobkit_flask.apps import EXTENSION, refuse_late_config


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


def current_manager() -> JobManager:
    registry_of(current_app)
    return svcs.flask.get(JobManager)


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
    if not kinds:
        return {}
    container = svcs.flask.svcs_from()
    return {name: container if kind is svcs.Container else container.get(kind) for name, kind in kinds.items()}


def _fix(owner: object, wanted: object) -> str:
    if not isinstance(owner, type):
        return "Annotate it with JobManager or a type that is registered with svcs, imported outside TYPE_CHECKING."
    if wanted is inspect.Parameter.empty:
        return "Annotate it with a type that is registered with svcs."
    return f"Register it: svcs.flask.register_factory(app, {getattr(wanted, '__name__', wanted)}, make_it)."
