"""Renders templates: the filters that format their values, and the links and static files in them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from hashlib import blake2b
from importlib.resources import files
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from jobkit_core.admin.scan import instant_of
from jobkit_core.admin.wording import UNITS, counted, relative
from jobkit_core.dashboard.messages import Response
from jobkit_core.model.masking import MASK, masked, without_passwords
from jobkit_core.model.text import shortened
from jobkit_core.model.times import to_datetime

_MOST_SHOWN = 100_000
_CREDENTIAL = re.compile("authorization|cookie|password|secret|token|api.?key", re.IGNORECASE)
# The few static files hold no data, so they alone are served without `authorize`.
CONTENT_TYPES = {
    "dashboard.css": "text/css; charset=utf-8",
    "dashboard.js": "text/javascript; charset=utf-8",
    "icon.svg": "image/svg+xml",
}


def number(count: int, cap: int | None = None) -> str:
    return f"{count:,}{'+' if count == cap else ''}"


def percent(share: float) -> str:
    """Only exactly 0 reads as 0%, and only exactly 1 as 100%."""
    return f"{share:.0%}" if share in (0, 1) else "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def duration(length: float | timedelta) -> str:
    seconds = max(0, length.total_seconds() if isinstance(length, timedelta) else length)
    if seconds < 0.9995:
        return "<1 ms" if seconds < 0.001 else f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    left, parts = round(seconds), list[str]()
    for unit, size in UNITS:
        if (whole := left // size) or parts:
            parts.append(f"{whole}{unit}" if whole else "")
        left %= size
    return " ".join(parts[:2]).strip()


def made_at(job_id: str) -> datetime:
    return to_datetime(instant_of(job_id))


def without_credentials(headers: Mapping[str, object]) -> dict[str, object]:
    """For a job's headers. A declared `SecretStr` is masked before it is stored."""
    return {name: MASK if _CREDENTIAL.search(name) else value for name, value in headers.items()}


def pretty(value: object) -> str:
    return shortened(without_passwords(json.dumps(value, indent=2, ensure_ascii=False)), _MOST_SHOWN)


def preview(value: object) -> str:
    """Arguments or a message, on one short line."""
    if isinstance(value, dict):
        value = ", ".join(f"{name}={json.dumps(each, ensure_ascii=False)}" for name, each in value.items())
    text = without_passwords(str(value)[:1000])
    return text if len(text) <= 200 else f"{text[:200]}…"


_templates = Environment(
    loader=PackageLoader("jobkit_core.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_FILTERS = (number, counted, percent, duration, relative, made_at, masked, without_credentials, pretty, preview)
_templates.filters.update({each.__name__: each for each in _FILTERS})


@dataclass(frozen=True, slots=True)
class Links:
    """Every link and redirect is made here, from a fixed path. What a user gave goes in the query only."""

    mount: str

    def __call__(self, path: str, /, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"{self.mount}{path}{'?' if given else ''}{given}"

    def asset(self, name: str) -> str:
        return self(f"/assets/{name}", v=_version_of(name))


def html(status: int, template: str, context: Mapping[str, object]) -> Response:
    body = _templates.get_template(template).render(context).replace("\x00", "\ufffd").encode(errors="replace")
    return Response(status, body, [("Content-Type", "text/html; charset=utf-8")])


@cache
def asset(name: str) -> bytes:
    return files("jobkit_core.dashboard").joinpath("static", name).read_bytes()


@cache
def _version_of(name: str) -> str:
    """It goes in the file's URL, so that a browser may keep the file for long."""
    return blake2b(asset(name), digest_size=6).hexdigest()
