"""One authorized request: what a page may see, and how it answers."""

import logging
from collections.abc import Collection
from http import HTTPStatus
from urllib.parse import quote, unquote

from jobkit_core.api.access import Access
from jobkit_core.backend import Backend
from jobkit_core.dashboard import csrf
from jobkit_core.dashboard.messages import Fields, Refusal, Request, Response
from jobkit_core.dashboard.rendering import Links, html
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import FAILED, Job
from jobkit_core.model.text import shortened
from jobkit_core.model.times import to_datetime
from jobkit_core.stores.query import Query

audit_log = logging.getLogger("jobkit.audit")

MOST_COUNTED = 100_000
_NOTICE = "jobkit_notice"


class Visit:
    def __init__(self, backend: Backend, access: Access, request: Request, url: Links, title: str) -> None:
        self.backend = backend
        self.store = backend.store
        self.request = request
        self.form = request.form or Fields()
        self.url = url
        self.access = access
        self.tenant = access.tenant
        self.actor = access.actor or "dashboard"
        self.csrf = csrf.Csrf(request, access)
        self._title = title

    def jobs(self, ids: Collection[str]) -> list[Job]:
        """Those that exist and may be seen, oldest first."""
        visible = (job for job in self.store.get(set(ids)) if self.tenant in (None, job.tenant))
        return sorted(visible, key=lambda job: job.id)

    def job(self, spelled: str) -> Job:
        """Another tenant's job is told apart from a missing one by nothing."""
        if (job_id := parse_id(spelled)) and (jobs := self.jobs([job_id])):
            return jobs[0]
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such job. It may have expired or been deleted.")

    def count(self, state: str) -> int:
        return self.store.count(Query(states=(state,), tenant=self.tenant), MOST_COUNTED)

    def audit(self, action: str, subject: object) -> None:
        fields = {"actor": self.actor, "tenant": self.tenant, "action": action, "subject": subject}
        audit_log.info("actor=%r tenant=%r action=%s subject=%r", *fields.values(), extra={"audit": fields})

    def page(self, template: str, **context: object) -> Response:
        notice = unquote(self.request.cookie(_NOTICE))
        common = {
            "title": self._title,
            "url": self.url,
            "access": self.access,
            "csrf_token": self.csrf.token,
            "now": to_datetime(self.store.now()),
            "failed_count": self.count(FAILED),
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
