"""Builds handlers and filters with FastAPI's own resolver, through a route that no request can match."""

import inspect
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from fastapi import BackgroundTasks, FastAPI, Request, Response
from fastapi.exceptions import FastAPIError
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection
from starlette.routing import Match
from starlette.types import Message, Scope

from jobkit_core.hooks.injection import Activation, Activator, Body, Host, WithoutArguments, constructor_parameters
from jobkit_fastapi.constructors import Overrides, check_route, unresolvable
from jobkit_fastapi.middleware import SCOPE_KEY, current_call

_BODY = "jobkit.body"
_REQUEST = "jobkit_request"
_ONE_PER_ENDPOINT = (Request, HTTPConnection, Response, BackgroundTasks)
_FROM_THE_REQUEST = ("headers", "query_string", "path_params", "state", "session", "user", "auth", "client")


class FastAPIHost(Host):
    def __init__(self, app: FastAPI, activator: Activator | None, overrides: Overrides) -> None:
        super().__init__(activator)
        self.app = self.asgi_app = app
        self.overrides = overrides

    @property
    def dependency_overrides(self) -> Overrides:
        """The overrides in a job: the app's, and then the kit's. A test may in turn override a kit's replacement."""
        of_app = self.app.dependency_overrides
        if not self.overrides:
            return of_app
        return {**of_app, **{original: of_app.get(new, new) for original, new in self.overrides.items()}}

    def activation(self, classes: Sequence[type], *, in_job: bool) -> Activation:
        if self.activator:
            return super().activation(classes, in_job=in_job)
        if not any(map(constructor_parameters, classes)):
            return WithoutArguments(classes)
        return _ThroughRoute(self, classes, in_job)


class _Unmatchable(APIRoute):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return Match.NONE, {}


class _ThroughRoute(Activation):
    needs_loop = True

    def __init__(self, host: FastAPIHost, classes: Sequence[type], in_job: bool) -> None:
        self._host = host
        self._in_job = in_job
        self._route = _route(classes, host)
        if in_job:
            check_route(self._route, classes, host.dependency_overrides, host.overrides)
        # A filter that runs in a request resolves its dependencies from that request.
        self._route_in_request = self._route if in_job else _route(classes, host.app)
        host.app.router.routes.append(self._route)  # lifespan dependencies are found through the router

    async def run(self, body: Body) -> None:
        app = self._host.app
        _, request = (None, None) if self._in_job else current_call.get()
        async with AsyncExitStack() as stack:
            scope = {
                "type": "http",
                "method": "GET",
                "path": self._route.path,
                "headers": [],
                "query_string": b"",
                "app": app,
                "router": app.router,
                "state": dict(self._host.state or {}),
                "fastapi_middleware_astack": stack,  # undocumented: a route expects it from the app's middleware
                SCOPE_KEY: app.state.jobkit,
                _BODY: body,
            }
            if request:
                scope.update((key, request[key]) for key in _FROM_THE_REQUEST if key in request)
            await (self._route_in_request if request else self._route).handle(scope, _no_body, _discard)


def _route(classes: Sequence[type], overrides_provider: object) -> APIRoute:
    parameters = {_REQUEST: inspect.Parameter(_REQUEST, inspect.Parameter.KEYWORD_ONLY, annotation=Request)}
    names = [
        {each.name: _added(each, parameters) for each in constructor_parameters(cls, resolved=True)} for cls in classes
    ]

    async def endpoint(**values: Any) -> Response:
        built = [
            cls(**{name: values[key] for name, key in keys.items()}) for cls, keys in zip(classes, names, strict=True)
        ]
        await values[_REQUEST].scope[_BODY](built)
        return Response()

    endpoint.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    try:
        return _Unmatchable(
            f"/jobkit/{classes[-1].__name__}",
            endpoint,
            name=f"jobkit.{classes[-1].__name__}",
            include_in_schema=False,
            dependency_overrides_provider=overrides_provider,
        )
    except FastAPIError as error:
        raise unresolvable(classes, error) from None


def _added(wanted: inspect.Parameter, parameters: dict[str, inspect.Parameter]) -> str:
    """Adds a constructor's parameter to the endpoint's, and returns its name there."""
    for name, each in parameters.items():
        if each.annotation is wanted.annotation and each.annotation in _ONE_PER_ENDPOINT:
            return name
    # It keeps its name where it can, since a header or query value is looked up by that.
    name = f"{wanted.name}_{len(parameters)}" if wanted.name in parameters else wanted.name
    parameters[name] = wanted.replace(name=name, kind=wanted.KEYWORD_ONLY)
    return name


async def _no_body() -> Message:
    return {"type": "http.request"}


async def _discard(message: Message) -> None:
    """Nobody waits for the response."""
