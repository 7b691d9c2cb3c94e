"""Mounts the dashboard as a router. Pages are made on a thread, so the event loop never waits for the store."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import urlencode

import fastapi
from fastapi import APIRouter, Depends
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.routing import Match
from starlette.types import Scope

from jobkit_core.dashboard.messages import MAX_BODY, Fields, Request, Response
from jobkit_core.dashboard.rendering import CONTENT_TYPES
from jobkit_core.dashboard.site import ROUTES, Route, Site


class _OptionalSlash(APIRoute):
    """Matches with or without a trailing slash. Starlette's redirect would lose a `root_path` that the path lacks."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child = super().matches(scope)
        return (match, child) if child.get("path_params", {}).get("jobkit_slash", "") in ("", "/") else (Match.NONE, {})


def router_for(site: Site, authorize: Callable[..., Any]) -> APIRouter:
    def page(route: Route) -> Callable[..., Awaitable[fastapi.Response]]:
        async def endpoint(request: fastapi.Request, verdict: Annotated[Any, Depends(authorize)]) -> fastapi.Response:
            return _response(await run_in_threadpool(site.respond, route, await _request(request), verdict))

        return endpoint

    def asset(name: str) -> Callable[[], fastapi.Response]:
        return lambda: _response(site.asset(name))

    router = APIRouter(include_in_schema=False, route_class=_OptionalSlash)
    for route in ROUTES:
        methods = ["GET", "HEAD"] if route.method == "GET" else ["POST"]
        path = route.pattern + "{jobkit_slash:path}"
        router.add_api_route(path, page(route), methods=methods, name=f"jobkit.{route.name}")
    for name in CONTENT_TYPES:
        router.add_api_route(f"/assets/{name}", asset(name), methods=["GET", "HEAD"], name=f"jobkit.{name}")
    return router


async def _request(request: fastapi.Request) -> Request:
    # A server's root_path is part of the path, but that of FastAPI(root_path=...) is not.
    root, path = request.scope.get("root_path", "").rstrip("/"), request.scope["path"]
    return Request(
        path=path if f"{path}/".startswith(f"{root}/") else root + path,
        query=Fields.parse(request.scope["query_string"]),
        form=await _form(request),
        headers={name: "; ".join(request.headers.getlist(name)) for name in request.headers},
        is_secure=request.scope.get("scheme") == "https",
    )


async def _form(request: fastapi.Request) -> Fields | None:
    body = b""
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY:
                return None
    except RuntimeError:  # a dependency has read the form. Starlette keeps that, and not the body
        fields = (await request.form()).multi_items()
        body = urlencode([(name, value) for name, value in fields if isinstance(value, str)]).encode()
    return Fields.parse(body) if len(body) <= MAX_BODY else None


def _response(response: Response) -> fastapi.Response:
    converted = fastapi.Response(response.body, int(response.status))
    for name, value in response.headers:
        converted.headers.append(name, value)
    return converted
