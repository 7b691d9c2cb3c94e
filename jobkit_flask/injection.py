"""Getting a manager in a view."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import svcs
from flask import Flask, current_app
from werkzeug.local import LocalProxy

from jobkit_core import ConfigurationError, JobManager
from jobkit_core.hosted import no_kit
from jobkit_core.model.signatures import is_unresolved, signature
from jobkit_flask.services import EXTENSION, registry_of, services_for

T = TypeVar("T")


def _current_registry() -> svcs.Registry:
    app: Flask = current_app
    if EXTENSION not in app.extensions:
        raise no_kit()
    return registry_of(app)


def _current_jobs() -> JobManager:
    _current_registry()
    return svcs.flask.get(JobManager)


current_jobs = cast(JobManager, LocalProxy(_current_jobs))
"""The current app's manager."""


def inject(view: Callable[..., T]) -> Callable[..., T]:
    """Fills the parameters that the caller leaves out from svcs, by their types. Put it below the route."""

    @cache
    def parameters() -> list[inspect.Parameter]:
        declared = signature(view).parameters.values()
        return [each.replace(annotation=_evaluated(each.annotation, view)) for each in declared]

    def services(given: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        missing = [each for each in parameters()[len(given) :] if each.name not in named]
        kinds = services_for(missing, _current_registry())
        for each in missing:
            if each.name not in kinds and each.default is each.empty and each.kind not in _VARIADIC:
                raise ConfigurationError(
                    f"Nothing can supply {each.name!r} to {view.__name__}(). Annotate it with JobManager "
                    "or with a type that is registered with svcs, imported outside TYPE_CHECKING."
                )
        container = svcs.flask.svcs_from()
        return {name: container if kind is svcs.Container else container.get(kind) for name, kind in kinds.items()}

    @wraps(view)
    def injected(*given: Any, **named: Any) -> Any:
        return view(*given, **named, **services(given, named))

    @wraps(view)
    async def injected_async(*given: Any, **named: Any) -> Any:
        return await injected(*given, **named)

    return cast(Callable[..., T], injected_async if inspect.iscoroutinefunction(view) else injected)


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _evaluated(annotation: object, view: Callable[..., object]) -> object:
    """One at a time, so that a name imported only for type checking spoils no other parameter."""
    try:
        kind = eval(annotation, inspect.unwrap(view).__globals__) if isinstance(annotation, str) else annotation
    except NameError:
        return inspect.Parameter.empty
    return inspect.Parameter.empty if is_unresolved(kind) else kind
