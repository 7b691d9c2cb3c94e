"""JSON for a result that cannot be stored as it is. A note or a `repr` replaces each part that cannot be kept."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from jobkit_core.model.masking import masked_excerpt
from jobkit_core.model.text import storable
from jobkit_core.serialization.size_limits import MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LARGE, Bounds

MAX_REPR = 1000
_MOST_DISCARDED = 8 * MAX_BYTES  # bounds the work, since shared parts can make a small value endless


def salvaged_json(value: object) -> str:
    try:
        return _Salvage().write(value, ()).decode()
    except _Full:
        return _note(f"the result {TOO_LARGE}").decode()
    except BaseException:
        return to_json(_no_form(value)).decode()


class _Full(BaseException):
    """The size limit is reached. It passes the handlers that catch a bad part's own exceptions."""


class _Salvage:
    """Writes a value part by part, so that a bad part costs only itself."""

    def __init__(self) -> None:
        self._size = self._discarded = 0

    def write(self, value: Any, holders: tuple[int, ...]) -> bytes:
        if id(value) in holders:
            return self._counted(_note("this part contains itself"))
        if len(holders) == MAX_DEPTH:
            return self._counted(_note(f"this part {TOO_DEEP}"))
        inside = (*holders, id(value))
        if isinstance(value, Mapping):
            return self._joined(b"{%b}", (self._key(key) + self._field(part, inside) for key, part in value.items()))
        if dataclasses.is_dataclass(type(value)) and not hasattr(value, "__pydantic_serializer__"):
            return self.write({each.name: _attribute(value, each.name) for each in dataclasses.fields(value)}, inside)
        if isinstance(value, tuple):
            return self._joined(b"[%b]", (self._field(part, inside) for part in value))
        if isinstance(value, list | set | frozenset | deque):
            return self._joined(b"[%b]", (self.write(part, inside) for part in value))
        return self._counted(self._leaf(value, "this part" if holders else "the result"))

    def _field(self, value: object, holders: tuple[int, ...]) -> bytes:
        """A field that is too large is left out whole, since half of a list could pass for all of it."""
        before = self._size
        try:
            return self.write(value, holders)
        except _Full:
            self._discard(self._size - before)
            note = _note(f"this part {TOO_LARGE}")
        except Exception:
            note = to_json(_no_form(value))
        self._size = before
        return self._counted(note)

    def _leaf(self, value: object, what: str) -> bytes:
        """A pydantic model is not taken apart, as its own serializer may hide some fields."""
        with suppress(Exception):
            if not (problem := Bounds().problem(value)):
                return to_json(storable(value) if type(value) is str else value, inf_nan_mode="strings", fallback=_repr)
            if problem == TOO_LARGE and not isinstance(value, str | bytes):
                self._discard(MAX_BYTES)
            return _note(f"{what} {problem}")
        return to_json(_repr(value))

    def _key(self, key: object) -> bytes:
        try:
            text = to_json({storable(key) if type(key) is str else key: 0}, inf_nan_mode="strings")[1:-2]
        except Exception:
            text = to_json(_repr(key)) + b":"
        return self._counted(text)

    def _joined(self, brackets: bytes, parts: Iterable[bytes]) -> bytes:
        self._counted(b"[]")
        return brackets % b",".join(parts)

    def _discard(self, size: int) -> None:
        self._discarded += size
        if self._discarded > _MOST_DISCARDED:
            raise _Full

    def _counted(self, text: bytes) -> bytes:
        if self._size + len(text) >= MAX_BYTES:
            self._discard(len(text))
            raise _Full
        self._size += len(text) + 1  # and a comma
        return text


def _attribute(value: object, name: str) -> object:
    try:
        return getattr(value, name)
    except Exception as error:  # as on an ORM object whose session has closed
        return f"(not stored: reading this part raised {type(error).__name__})"


def _repr(value: object) -> str:
    try:
        return masked_excerpt(repr(value), MAX_REPR)
    except Exception:
        return _no_form(value)


def _no_form(value: object) -> str:
    return f"(not stored: this {type(value).__name__} has no JSON form)"


def _note(problem: str) -> bytes:
    return to_json(f"(not stored: {problem})")
