"""Gives views the current app's manager, and fills their parameters by type."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

from flask import current_app
from werkzeug.local import LocalProxy

from jobkit_core.api.managers import JobManager
from jobkit_core.model.signatures import is_unresolved, signature

T = TypeVar("T")


def _current_jobs() -> JobManager:
    from jobkit_flask.services import current_manager

    return current_manager()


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
        from jobkit_flask.services import get_services, registry_of, services_for

        missing = [each for each in parameters()[len(given) :] if each.name not in named]
        kinds = services_for(view, missing, registry_of(current_app))
        return view(*given, **named, **get_services(kinds))

    @wraps(view)
    async def injected_async(*given: Any, **named: Any) -> Any:
        return await injected(*given, **named)

    return cast(Callable[..., T], injected_async if inspect.iscoroutinefunction(view) else injected)


def _evaluated(annotation: object, view: Callable[..., object]) -> object:
    """Evaluates one annotation at a time, so that a name imported only for type checking spoils no other."""
    try:
        kind = eval(annotation, inspect.unwrap(view).__globals__) if isinstance(annotation, str) else annotation
    except NameError:
        return inspect.Parameter.empty
    return inspect.Parameter.empty if is_unresolved(kind) else kind
