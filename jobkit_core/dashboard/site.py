"""The one way in. Every request is authorized, and every change checked, before its page is called."""

import inspect
import logging
from collections.abc import Callable
from http import HTTPStatus

from jobkit_core.api.access import Access
from jobkit_core.dashboard import assets
from jobkit_core.dashboard.messages import Refusal, Request, Response
from jobkit_core.dashboard.rendering import Links, html
from jobkit_core.dashboard.routes import Route
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.errors import ConfigurationError, InvalidJob, InvalidSchedule, StoreUnavailable
from jobkit_core.runtime import Runtime

log = logging.getLogger("jobkit")

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_PROTECTIONS = [
    ("Content-Security-Policy", _POLICY),
    ("X-Frame-Options", "DENY"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "same-origin"),  # with no-referrer, browsers send a form's Origin as null
]


class Site:
    """`runtime` is asked for at each request, since a kit may get its app later, or have several."""

    def __init__(self, runtime: Callable[[], Runtime], authorize: object, title: str) -> None:
        if not callable(authorize):
            raise ConfigurationError(
                f"authorize must be a function that returns True or Access(...), not {authorize!r}. "
                "The dashboard shows every job and can change it, so it is never open by default."
            )
        self._runtime = runtime
        self._title = title

    def respond(self, route: Route, request: Request, verdict: object) -> Response:
        """`verdict` is what `authorize` returned. This blocks, for as long as the store takes."""
        url = Links(request.mount(route.pattern))
        try:
            return _protected(self._visit(route, request, _access(verdict), url))
        except Refusal as refusal:
            return self.refuse(refusal, url)
        except (InvalidJob, InvalidSchedule) as error:
            return self.refuse(Refusal(HTTPStatus.BAD_REQUEST, str(error)), url)
        except (StoreUnavailable, ConfigurationError) as error:
            log.warning("The dashboard could not answer. %s", error)
            reason = "The job store is unavailable. The app's log has the details."
            if route.method == "POST":
                reason += " Some of the change may have been made, so look before you try again."
            return self.refuse(Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason), url)

    def asset(self, name: str) -> Response:
        return _protected(assets.serve(name), caching="max-age=31536000, immutable")

    def refuse(self, refusal: Refusal, url: Links) -> Response:
        return _protected(html(refusal.status, "error.html", {"title": self._title, "url": url, "refusal": refusal}))

    def _visit(self, route: Route, request: Request, access: Access, url: Links) -> Response:
        visit = Visit(self._runtime(), access, request, url, self._title)
        if route.method == "POST":
            if access.read_only:
                raise Refusal(HTTPStatus.FORBIDDEN, "Your access is read-only, so nothing was changed.")
            if request.form is None:
                raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "The form is too large, so nothing was changed.")
            visit.csrf.check()
        return route.page(visit, *route.arguments(request.path))


def _access(verdict: object) -> Access:
    if verdict is True:
        return Access()
    if isinstance(verdict, Access):
        return verdict
    if inspect.iscoroutine(verdict):
        verdict.close()
    if verdict is not False and verdict is not None:
        log.warning("authorize returned a %s, so access is refused. Return True or Access(...)", type(verdict).__name__)
    raise Refusal(HTTPStatus.FORBIDDEN, "You do not have access to this dashboard.")


def _protected(response: Response, caching: str = "no-store") -> Response:
    response.headers += [*_PROTECTIONS, ("Cache-Control", caching)]
    return response
