"""How values read on a page: the templates' filters."""

import json
from collections.abc import Callable
from datetime import datetime, timedelta

from jobkit_core.admin.scan import instant_of
from jobkit_core.admin.wording import UNITS, counted, relative
from jobkit_core.dashboard.masking import without_credentials
from jobkit_core.model.masking import masked, without_passwords
from jobkit_core.model.text import shortened
from jobkit_core.model.times import to_datetime

_MOST_SHOWN = 100_000


def number(count: int, cap: int | None = None) -> str:
    return f"{count:,}{'+' if count == cap else ''}"


def percent(share: float) -> str:
    """A share that is not nothing never reads as 0%, nor one that is not all as 100%."""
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


def pretty(value: object) -> str:
    return shortened(without_passwords(json.dumps(value, indent=2, ensure_ascii=False)), _MOST_SHOWN)


def glimpse(value: object) -> str:
    """Arguments or a message, on one short line."""
    if isinstance(value, dict):
        value = ", ".join(f"{name}={json.dumps(each, ensure_ascii=False)}" for name, each in value.items())
    text = without_passwords(str(value)[:1000])
    return text if len(text) <= 200 else f"{text[:200]}…"


FILTERS: dict[str, Callable[..., object]] = {
    each.__name__: each
    for each in (number, counted, percent, duration, relative, made_at, masked, without_credentials, pretty, glimpse)
}
