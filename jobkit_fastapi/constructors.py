"""Refuses, at start-up, a constructor that cannot be filled in a job as it is written.

FastAPI documents no way to list a dependency's needs, so this reads the `dependant` tree of a route.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastapi import Depends
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from fastapi.security.base import SecurityBase

from jobkit_core import ConfigurationError
from jobkit_core.hooks.injection import cannot_supply, constructor_parameters

Dependency = Callable[..., Any]
Overrides = Mapping[Dependency, Dependency]

_USE_DEPENDS = "Declare it as Annotated[TheType, Depends(provider)]."


def check_route(route: APIRoute, classes: Sequence[type], overrides: Overrides, job_overrides: Overrides) -> None:
    """`overrides` are all that apply in a job. `job_overrides` are those among them that do not apply in requests."""

    def check(dependant: Dependant, via: Dependency | None) -> None:
        _refuse_request_parameters(dependant, classes, via)
        for sub in dependant.dependencies:
            # FastAPI takes a lifespan dependency from what it made at start-up, and would ignore the replacement.
            if sub.call in job_overrides and getattr(sub, "scope", None) == "lifespan":
                raise ConfigurationError(
                    f"overrides cannot replace {getattr(sub.call, '__name__', sub.call)}, as requests and jobs share a "
                    "lifespan dependency. Put an ordinary dependency in front of it, and replace that."
                )
            used = sub
            if sub.call and sub.call in overrides:
                [used] = APIRoute("/", lambda: None, dependencies=[Depends(overrides[sub.call])]).dependant.dependencies
            check(used, (via or sub.call) if isinstance(sub.call, SecurityBase) else sub.call)

    check(route.dependant, None)


def _refuse_request_parameters(dependant: Dependant, classes: Sequence[type], via: Dependency | None) -> None:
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
    if not needs:
        return
    kind, name = needs[0]
    if via is None:
        owners = (cls for cls in classes for each in constructor_parameters(cls) if each.name == name)
        owner = next(owners, classes[-1]).__name__
        raise ConfigurationError(f"Nothing can supply {name!r} to {owner}(): a job has no request. {_USE_DEPENDS}")
    provider = getattr(via, "__name__", type(via).__name__)
    raise ConfigurationError(
        f"{_names(classes)} depends on {provider}, which needs the {kind} {name!r}, but a job has "
        f"no request. Replace it in jobs with JobKit(..., overrides={{{provider}: a_provider_for_jobs}})."
    )


def unresolvable(classes: Sequence[type], error: Exception) -> ConfigurationError:
    """FastAPI could make nothing of a parameter, which is mostly a plain class without `Depends`."""
    for cls in classes:
        for each in constructor_parameters(cls, resolved=True):
            is_plain = each.default is each.empty and not hasattr(each.annotation, "__metadata__")
            if is_plain and repr(each.annotation) in str(error):
                return cannot_supply(each.name, cls, _USE_DEPENDS)
    return ConfigurationError(f"FastAPI cannot resolve the dependencies of {_names(classes)}: {error}")


def _names(classes: Sequence[type]) -> str:
    return " or ".join(cls.__name__ for cls in reversed(classes))
