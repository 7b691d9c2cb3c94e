"""Filling parameters from svcs by their types."""

import inspect
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import svcs
from flask import Flask

from jobkit_core import AsyncJobManager, ConfigurationError, JobManager
from jobkit_core.hooks.injection import type_not_found
from jobkit_core.model.signatures import is_unresolved
from jobkit_core.settings import PREFIX

EXTENSION = "jobkit"
_CONFIG_AT_INIT = "jobkit.config"


def refuse_late_config(app: Flask) -> None:
    now = app.config.get_namespace(PREFIX, lowercase=False, trim_namespace=False)
    read = app.extensions.setdefault(_CONFIG_AT_INIT, now)
    if changed := [name for name in now | read if now.get(name) != read.get(name)]:
        raise ConfigurationError(
            f"{changed[0]} was changed after the kit had read this app's config, so it would have no effect. "
            "Set it before JobKit(app) or kit.init_app(app)."
        )


def registry_of(app: Flask) -> svcs.Registry:
    """The app's registry with the managers in it, also if the app has replaced it since."""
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


def services_for(parameters: Iterable[inspect.Parameter], registry: svcs.Registry) -> dict[str, Any]:
    """The service type of each parameter that svcs can fill, by the parameter's name."""
    found: dict[str, Any] = {}
    for parameter in parameters:
        wanted = parameter.annotation
        if is_unresolved(wanted):
            raise type_not_found(f"The parameter {parameter.name!r}", inspect.formatannotation(wanted))
        optional = get_origin(wanted) in (Union, UnionType) and get_args(wanted)[1:] == (NoneType,)
        for kind in (wanted, get_args(wanted)[0]) if optional else (wanted,):
            if kind is svcs.Container or kind in registry:
                found.setdefault(parameter.name, kind)
    return found
