"""Measures a value before it is encoded, because encoding a huge or endless one could take all memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from operator import length_hint
from typing import Any
from uuid import UUID

from jobkit_core.serialization.round_trip import field_names

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 100

TOO_LARGE = "is over the limit of 1 MB"
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
SIZE_ADVICE = "Pass plain data of a modest size, or save it elsewhere and pass its id"

_NUMBERS = frozenset({int, float, bool, type(None)})
_LEAVES = _NUMBERS | {str, bytes, UUID, Decimal, datetime, date, time, timedelta}
_PLAIN = _LEAVES | {list, tuple, dict}


def size_problem(value: object) -> str | None:
    """Which limit `value` breaks, as the end of a sentence."""
    return None if plain_types((value,)) else SizeBudget().problem(value)


def plain_types(values: Sequence[Any]) -> list[type] | None:
    """The quick check, for plain data. Returns the type of every part, one level of nesting after another.

    Returns `None` if a part is not plain or the values may be over a limit. `SizeBudget` then decides.
    """
    types: list[type] = []
    size = depth = 0
    while True:
        types += (level := [*map(type, values)])
        is_last = _LEAVES.issuperset(level)
        if not is_last and (depth == MAX_DEPTH or not _PLAIN.issuperset(level)):
            return None
        size += sum(map(length_hint, values))
        if size > MAX_BYTES:
            return None
        if is_last:
            return types
        containers = [value for value in values if type(value) not in _LEAVES]
        values = [*chain(*containers), *chain(*[each.values() for each in containers if type(each) is dict])]
        depth += 1


class SizeBudget:
    """The full check, for any values. Adds up a lower bound of their size as JSON, and stops once that is too much."""

    def __init__(self) -> None:
        self._left = MAX_BYTES

    def problem(self, value: Any, depth: int = 1) -> str | None:
        kind: type = type(value)
        parts: Iterable[object]
        if kind in _NUMBERS:
            return None
        if isinstance(value, str | bytes | bytearray):
            self._left -= len(value)
            return TOO_LARGE if self._left < 0 else None
        if isinstance(value, list | tuple | set | frozenset | deque):
            parts = value
        elif isinstance(value, Mapping):
            parts = chain.from_iterable(value.items())
        elif (names := field_names(kind)) is not None:
            parts = (getattr(value, name, None) for name in names if name != "__pydantic_private__")
        else:
            return "holds an iterator" if isinstance(value, Iterator) else None
        if depth > MAX_DEPTH:
            return TOO_DEEP
        for part in parts:
            self._left -= 1
            if self._left < 0:
                return TOO_LARGE
            if type(part) not in _NUMBERS and (problem := self.problem(part, depth + 1)):
                return problem
        return None
