"""What a record's annotations declare for one value inside it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

MEMBER = "(a member)"


class Step(NamedTuple):
    """From a value of the type `holder` to one of its parts: a field, an index, a key's value, or a `MEMBER`."""

    holder: type
    name: object


def declared_types(path: Sequence[Step]) -> set[object]:
    """The classes that may stand at the end of a path from a record. It holds `Any` where that is left open."""
    hints: list[Any] = []
    for step in path:
        if fields := _field_hints(step.holder):
            names = list(fields)
            declared = [fields.get(names[step.name] if isinstance(step.name, int) else step.name, Any)]
        else:
            declared = [part for hint in hints for part in _part_hints(hint, step)]
        hints = [choice for hint in declared or [Any] for choice in _choices(hint)]
    return {get_origin(hint) or hint for hint in hints}


@lru_cache(1024)
def _field_hints(kind: Any) -> dict[Any, Any]:
    if issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    try:
        return get_type_hints(kind)
    except NameError:  # a type that is local to a function, or imported only for type checking
        return {}


def _part_hints(hint: Any, step: Step) -> list[Any]:
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if hint is Any or not isinstance(kind, type):
        return [Any]
    if issubclass(kind, dict) and (fields := _field_hints(kind)):  # a TypedDict
        return [str if step.name is MEMBER else fields.get(step.name, Any)]
    if not issubclass(step.holder, kind):  # another choice of a union
        return []
    if issubclass(kind, Mapping) and step.name is not MEMBER:
        return [*arguments[1:]] or [Any]
    if kind is tuple and ... not in arguments and isinstance(step.name, int):
        return [*arguments[step.name : step.name + 1]] or [Any]
    return [*arguments[:1]] or [Any]


def _choices(hint: Any) -> Iterator[Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType, Annotated):
        for each in arguments[:1] if origin is Annotated else arguments:
            yield from _choices(each)
    elif origin is Literal:
        yield from map(type, arguments)
    elif meaning := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None):  # a NewType or an alias
        yield from _choices(meaning)
    else:
        yield Any if hint is object or isinstance(hint, TypeVar) else hint
