"""Headers, checkpoints and results to stored text, and back."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.text import shortened, storable
from jobkit_core.serialization.results import MAX_REPR, salvaged_json
from jobkit_core.serialization.size_limits import MAX_BYTES, SMALLER, Bounds, outline


def _out_of_bounds(value: object) -> str | None:
    return None if outline((value,)) else Bounds().problem(value)


def exact_json(value: object, what: str, max_bytes: int = MAX_BYTES) -> str:
    """JSON that reads back as `value`, for headers and checkpoints."""
    advice = "Use only str, int, float, bool, None, and lists and str-keyed dicts of them."
    if problem := _out_of_bounds(value):
        raise InvalidJob(f"{what} {problem}. {SMALLER}.")
    try:
        text = to_json(value, inf_nan_mode="null")
        if len(text) > max_bytes:
            raise InvalidJob(f"{what} takes {len(text):,} bytes, over the limit of {max_bytes:,}.")
        same = from_json(text) == value
    except InvalidJob:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidJob(f"{what} cannot be stored ({storable(str(error))}). {advice}") from None
    if not same:
        raise InvalidJob(f"{what} would not read back the same. {advice}")
    return text.decode()


def lenient_json(value: object) -> str:
    """JSON for any value at all, since a result must never keep an outcome from being stored."""
    try:
        if not _out_of_bounds(value) and len(text := to_json(value, inf_nan_mode="strings")) <= MAX_BYTES:
            return text.decode()
    except BaseException:  # not `suppress`, which would cost every job two calls
        pass
    return salvaged_json(value)


def read_json(text: str) -> Any:
    """Never raises, so that one job cannot break a list.

    An integer with more digits than Python converts is returned as a string.
    """
    with suppress(ValueError):
        return from_json(text)
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=_integer)
    return f"(not readable: {shortened(text, MAX_REPR)})"


def _integer(digits: str) -> int | str:
    try:
        return int(digits)
    except ValueError:
        return digits
