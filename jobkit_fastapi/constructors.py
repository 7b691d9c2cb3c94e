"""Refuses, at start-up, a constructor that cannot be filled in a job as it is written."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_dependant
from fastapi.security.base import SecurityBase

from jobkit_core import ConfigurationError
from jobkit_core.hooks.injection import constructor_parameters

_USE_DEPENDS = "Declare it as Annotated[TheType, Depends(provider)]."


def refuse_request_parameters(
    dependant: Dependant,
    overrides: Mapping[Callable[..., Any], Callable[..., Any]],
    classes: Sequence[type],
    via: Callable[..., Any] | None = None,
) -> None:
    """`via` is the dependency that `dependant` stands for, or `None` for the constructors themselves."""
    fields = {
        "query parameter": dependant.query_params,
        "header": dependant.header_params,
        "cookie": dependant.cookie_params,
        "request body": dependant.body_params,
        "path parameter": dependant.path_params,
    }
    needs = [(kind, field.name) for kind, each in fields.items() for field in each if field.field_info.is_required()]
    if isinstance(dependant.call, SecurityBase) and getattr(dependant.call, "auto_error", True):
        needs.append(("credentials", type(dependant.call).__name__))
    if needs and via is None:
        name = needs[0][1]
        cls = next(
            (cls for cls in classes if any(each.name == name for each in constructor_parameters(cls))),
            classes[-1],
        )
        raise ConfigurationError(
            f"Nothing can supply {name!r} to {cls.__name__}(): a job has no request. {_USE_DEPENDS}"
        )
    if needs:
        provider = getattr(via, "__name__", type(via).__name__)
        raise ConfigurationError(
            f"{_names(classes)} depends on {provider}, which needs the {needs[0][0]} {needs[0][1]!r}, but a job has "
            f"no request. Replace it in jobs with JobKit(..., overrides={{{provider}: a_provider_for_jobs}})."
        )
    for sub in dependant.dependencies:
        if sub.call:
            used = get_dependant(path="", call=overrides[sub.call]) if sub.call in overrides else sub
            refuse_request_parameters(
                used,
                overrides,
                classes,
                (via or sub.call) if isinstance(sub.call, SecurityBase) else sub.call,
            )


def refuse_lifespan_overrides(dependant: Dependant, overrides: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
    """FastAPI takes a lifespan dependency from what it made at start-up, and would ignore the replacement."""
    for sub in dependant.dependencies:
        if sub.call in overrides and getattr(sub, "scope", None) == "lifespan":
            raise ConfigurationError(
                f"overrides cannot replace {getattr(sub.call, '__name__', sub.call)}, as requests and jobs share a "
                "lifespan dependency. Put an ordinary dependency in front of it, and replace that."
            )
        used = get_dependant(path="", call=overrides[sub.call]) if sub.call and sub.call in overrides else sub
        refuse_lifespan_overrides(used, overrides)


def unresolvable(classes: Sequence[type], error: Exception) -> ConfigurationError:
    """FastAPI could make nothing of a parameter, which is mostly a plain class without `Depends`."""
    plain = [
        f"{each.name!r} to {cls.__name__}()"
        for cls in classes
        for each in constructor_parameters(cls, resolved=True)
        if each.default is each.empty
        and not hasattr(each.annotation, "__metadata__")
        and repr(each.annotation) in str(error)
    ]
    if plain:
        return ConfigurationError(f"Nothing can supply {plain[0]}. {_USE_DEPENDS}")
    return ConfigurationError(f"FastAPI cannot resolve the dependencies of {_names(classes)}: {error}")


def _names(classes: Sequence[type]) -> str:
    return " or ".join(cls.__name__ for cls in reversed(classes))
