"""Whether a value came back from its stored form equal and with the same types, or as the built-in types declared."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel

from jobkit_core.serialization.declared_types import MEMBER, Step, declared_types

_SCALARS = frozenset({str, int, bool, bytes, type(None)})
_BUILT_IN = frozenset({"builtins", "collections", "datetime", "decimal", "uuid"})  # modules
_MISSING = object()
_NOT_STORED = (
    "would arrive with another value, because a field with init=False is not stored. Remove init=False, "
    "or use functools.cached_property for a value that the handler may work out anew"
)


class Difference(NamedTuple):
    path: tuple[str, ...]
    problem: str


def difference(given: Any, restored: Any, path: tuple[Step, ...] = ()) -> Difference | None:
    kind = type(given)
    if kind is not type(restored) and not _arrives_as_declared(kind, type(restored), path):
        if hasattr(kind, "__mapper__"):
            return _at(path, orm_advice(kind))
        got = "nothing" if restored is _MISSING else f"type {type(restored).__name__}"
        return _at(path, f"has type {kind.__name__}, but would arrive as {got}. Declare its exact type")
    parts = _parts(given, restored)
    if parts is None:
        return None if _equal(given, restored) else _at(path, "would arrive with another value")
    for name, left, right in parts:
        if type(left) in _SCALARS and type(left) is type(right) and left == right:
            continue
        if found := difference(left, right, (*path, Step(type(restored), name))):
            if dataclasses.is_dataclass(kind) and not kind.__dataclass_fields__[str(name)].init:
                return _at((*path, Step(kind, name)), _NOT_STORED)
            return found
    return None


def _at(path: tuple[Step, ...], problem: str) -> Difference:
    return Difference(tuple(str(step.name) for step in path), problem)


def _arrives_as_declared(given: type, restored: type, path: tuple[Step, ...]) -> bool:
    """True for a subclass where its built-in base is declared, as a `StrEnum` in a `str` field.

    Not where the field could have held the subclass itself. A `bool` for a number is more likely a mistake.
    """
    if given is bool or restored not in given.__mro__ or restored.__module__ not in _BUILT_IN:
        return False
    return declared_types(path).isdisjoint({Any, *given.__mro__[: given.__mro__.index(restored)]})


def orm_advice(kind: type) -> str:
    return f"is an ORM object ({kind.__name__}). Pass its id instead, and load it in the handler"


@lru_cache(1024)
def field_names(kind: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, BaseModel):
        return (*kind.model_fields, "__pydantic_extra__", "__pydantic_private__")
    return None


def _parts(given: Any, restored: Any) -> Iterable[tuple[object, Any, Any]] | None:
    """The named parts of two values of one type, side by side. `None` for a value without parts."""
    kind: type = type(restored)
    if (names := field_names(kind)) is not None:
        return [(name, getattr(given, name, None), getattr(restored, name, None)) for name in names]
    if not isinstance(given, list | tuple | deque | set | frozenset | Mapping) or len(given) != len(restored):
        return None
    if isinstance(given, deque) and given.maxlen != restored.maxlen:
        return [("maxlen", given.maxlen, restored.maxlen)]
    if isinstance(given, list | tuple | deque):
        return zip(range(len(given)), given, restored, strict=True)
    twins = {member: member for member in restored}
    members = [(MEMBER, member, twins.get(member, _MISSING)) for member in given]
    if isinstance(given, Mapping):
        return members + [(key, value, restored.get(key, _MISSING)) for key, value in given.items()]
    return members


def _equal(given: Any, restored: Any) -> bool:
    if isinstance(given, datetime):
        # In a repeated hour, Python calls equal instants in different zones unequal.
        return bool(given.isoformat() == restored.isoformat() or given == restored)
    return bool(given == restored or (given != given and restored != restored))
