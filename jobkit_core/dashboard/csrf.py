"""Refuses changes that another site has a browser send. It needs no secret key and no session of the host's.

A form must carry a token made from a random cookie, which other sites cannot read. A sibling domain could
plant such a cookie, so the browser must also not say that the request comes from elsewhere.
"""

import re
import secrets
from http import HTTPStatus

from wtforms import Form
from wtforms.csrf.session import SessionCSRF

from jobkit_core.api.access import Access
from jobkit_core.dashboard.messages import Fields, HttpError, Request

COOKIE = "jobkit_csrf"


class _TokenForm(Form):
    class Meta:
        csrf = True
        csrf_class = SessionCSRF
        csrf_time_limit = None  # a page may stay open all night


class Csrf:
    def __init__(self, request: Request, access: Access) -> None:
        self._request = request
        self.nonce = request.cookie(COOKIE)
        self.is_new = not re.fullmatch("[0-9a-f]{64}", self.nonce)
        if self.is_new:
            self.nonce = secrets.token_hex(32)
        # A form that was made for one person is no good to the next who signs in on that browser.
        meta = {"csrf_context": {"csrf": self.nonce}, "csrf_secret": ascii((access.actor, access.tenant)).encode()}
        self._form = _TokenForm(request.form or Fields(), meta=meta)

    @property
    def token(self) -> str:
        return str(vars(self._form["csrf_token"])["current_token"])

    def check(self) -> None:
        if not _is_same_origin(self._request):
            raise HttpError(
                HTTPStatus.FORBIDDEN,
                "This request came from another site, so nothing was changed. "
                "If the dashboard is behind a proxy, have that pass on the Host header.",
            )
        if not self._form.validate():
            raise HttpError(
                HTTPStatus.FORBIDDEN,
                "The form's CSRF token is missing or out of date, so nothing was changed. "
                "Allow cookies, reload the page and try again.",
            )


def _is_same_origin(request: Request) -> bool:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):  # browsers send it only over HTTPS and to loopback
        return site in ("same-origin", "none")
    if origin := headers.get("origin"):
        hosts = f"{headers.get('host', '')},{headers.get('x-forwarded-host', '')}".lower().replace(",", " ").split()
        return origin.lower().partition("://")[2] in hosts
    return True
