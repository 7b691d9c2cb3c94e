"""The dashboard as a WSGI app of its own."""

import re
from collections.abc import Callable, Iterable
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from jobkit_core.dashboard.messages import MAX_BODY, Fields, HttpError, Request, Response
from jobkit_core.dashboard.rendering import CONTENT_TYPES, Links
from jobkit_core.dashboard.site import ROUTES, Site
from jobkit_core.runtime import Runtime

_MATCHERS = [(re.compile(re.sub(r"\{\w+\}", "[^/]+", route.pattern)), route) for route in ROUTES]
_ASSETS = {f"/assets/{name}": name for name in CONTENT_TYPES}


def wsgi_app(
    runtime: Runtime, *, authorize: Callable[[WSGIEnvironment], object], title: str = "JobKit"
) -> WSGIApplication:
    """`authorize(environ)` returns `True` or an `Access`. Anything else is a 403."""
    site = Site(lambda: runtime, authorize, title)

    def respond(environ: WSGIEnvironment) -> Response:
        method = "GET" if environ["REQUEST_METHOD"] == "HEAD" else environ["REQUEST_METHOD"]
        path = environ.get("PATH_INFO", "").removesuffix("/")
        if method == "GET" and path in _ASSETS:
            return site.asset(_ASSETS[path])
        request = _request(environ)
        for matcher, route in _MATCHERS:
            if route.method == method and matcher.fullmatch(path):
                return site.respond(route, request, authorize(environ))
        url = Links(request.mount(re.sub("/+", "/", path).rstrip("/")))
        return site.error_page(HttpError(HTTPStatus.NOT_FOUND, "There is no such page."), url)

    def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = respond(environ)
        status = HTTPStatus(response.status)
        headers = [*response.headers, ("Content-Length", str(len(response.body)))]
        start_response(f"{status.value} {status.phrase}", headers)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [response.body]

    return app


def _request(environ: WSGIEnvironment) -> Request:
    """WSGI gives bytes as Latin-1 text."""
    declared = environ.get("CONTENT_LENGTH", "")
    length = int(declared[:12]) if declared.isdecimal() else 0
    return Request(
        path=(environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")).encode("latin-1").decode(errors="replace"),
        query=Fields.parse(environ.get("QUERY_STRING", "").encode("latin-1")),
        form=Fields.parse(environ["wsgi.input"].read(length)) if length <= MAX_BODY else None,
        headers={key[5:].lower().replace("_", "-"): value for key, value in environ.items() if key.startswith("HTTP_")},
        is_secure=environ["wsgi.url_scheme"] == "https",
    )
