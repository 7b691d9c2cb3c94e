"""One authorized request: what a page may see, and how it answers."""

import logging
from collections.abc import Iterable
from http import HTTPStatus
from urllib.parse import quote, unquote

from jobkit_core.admin.service import Admin
from jobkit_core.api.access import Access
from jobkit_core.api.info import JobInfo
from jobkit_core.dashboard import csrf
from jobkit_core.dashboard.messages import Fields, Request, Response
from jobkit_core.dashboard.rendering import Links, html
from jobkit_core.model.job import FAILED, Job
from jobkit_core.model.text import shortened
from jobkit_core.model.times import to_datetime
from jobkit_core.stores import Query

audit_log = logging.getLogger("jobkit.audit")

MOST_COUNTED = 100_000
_NOTICE = "jobkit_notice"


class PageContext:
    def __init__(self, admin: Admin, access: Access, request: Request, url: Links, title: str, section: str) -> None:
        self.admin = admin.scoped(access.tenant, access.actor or "dashboard")
        self.request = request
        self.form = request.form or Fields()
        self.url = url
        self.csrf = csrf.Csrf(request, access)
        self._access = access
        self._title = title
        self._section = section  # the link that the navigation marks

    def infos(self, jobs: Iterable[Job]) -> list[JobInfo]:
        """The jobs as templates show them."""
        return [self.admin.registry.info(job) for job in jobs]

    def audit(self, action: str, subject: object) -> None:
        fields = {"actor": self.admin.actor, "tenant": self.admin.tenant, "action": action, "subject": subject}
        audit_log.info("actor=%r tenant=%r action=%s subject=%r", *fields.values(), extra={"audit": fields})

    def render(self, template: str, **context: object) -> Response:
        notice = unquote(self.request.cookie(_NOTICE))
        common = {
            "title": self._title,
            "url": self.url,
            "section": self._section,
            "access": self._access,
            "csrf_token": self.csrf.token,
            "now": to_datetime(self.admin.now()),
            "failed_count": self.admin.count(Query(states=(FAILED,)), MOST_COUNTED),
            "most_counted": MOST_COUNTED,
            "notice": notice,
        }
        response = html(HTTPStatus.OK, template, common | context)
        if self.csrf.is_new:
            response.headers.append(self._cookie(csrf.COOKIE, self.csrf.nonce))
        if notice:
            response.headers.append(self._cookie(_NOTICE, "", "Max-Age=0"))
        return response

    def redirect(self, location: str, notice: str | None = None) -> Response:
        """`location` must come from `url`. The next page shows `notice` once."""
        headers = [("Location", location)]
        if notice:
            headers.append(self._cookie(_NOTICE, quote(shortened(notice, 240), safe=""), "Max-Age=30"))
        return Response(HTTPStatus.SEE_OTHER, headers=headers)

    def _cookie(self, name: str, value: str, *attributes: str) -> tuple[str, str]:
        secure = ["Secure"] if self.request.is_secure else []
        parts = [f"{name}={value}", f"Path={self.url.mount or '/'}", "HttpOnly", "SameSite=Lax", *secure, *attributes]
        return "Set-Cookie", "; ".join(parts)
