"""Job ids: 13 hex digits of microseconds, so that they sort by time, then 19 random ones."""

import hashlib
import os
import re
import time

_ID = re.compile("[0-9a-f]{32}")
_latest = 0


def new_id() -> str:
    return f"{_take_instants(1):013x}{os.urandom(10).hex()[1:]}"


def new_ids(count: int) -> list[str]:
    """In ascending order."""
    first, random = _take_instants(count), os.urandom(10 * count).hex(" ", 10).split()
    return [f"{instant:013x}{part[1:]}" for instant, part in enumerate(random, first)]


def _take_instants(count: int) -> int:
    global _latest
    # A race between threads can only repeat the time part, which the random part makes harmless.
    first = max(_latest + 1, time.time_ns() // 1000)
    _latest = first + count - 1
    return first


def new_token() -> str:
    return os.urandom(6).hex()


def derived_id(instant: int, *parts: str | None) -> str:
    """Every process computes the same id from these arguments, so only one of them can insert the job."""
    return f"{instant:013x}{digest(str(instant), *parts)[:19]}"


def id_floor(instant: int) -> str:
    """Sorts before every id made at or after `instant`."""
    return f"{max(0, instant):013x}"


def digest(*parts: str | None) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def parse_id(value: object) -> str | None:
    """The id that `value` spells, also when pasted with spaces, in upper case or as a UUID."""
    text = str(value)[:100].strip().lower().replace("-", "")
    return text if _ID.fullmatch(text) else None
