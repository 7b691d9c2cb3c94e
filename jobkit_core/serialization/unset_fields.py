"""Which fields of a record's pydantic models were left to their defaults.

Every value is stored, so that a later change of a default alters no waiting job. Without this list a
handler's `model_dump(exclude_unset=True)` would then take each default for something that was asked for.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from jobkit_core.serialization.round_trip import field_names

Path = tuple[str | int, ...]


def unset_in(record: object) -> list[tuple[Path, list[str]]]:
    return [
        (path, sorted(unset))
        for path, model in _models(record, ())
        if (unset := model.__pydantic_fields__.keys() - model.model_fields_set)
    ]


def mark_unset(record: object, unset: Iterable[tuple[Iterable[str | int], list[str]]]) -> None:
    by_path = {tuple(path): names for path, names in unset}
    for path, model in _models(record, ()):
        model.model_fields_set.difference_update(by_path.get(path, ()))


def _models(value: Any, path: Path) -> Iterator[tuple[Path, BaseModel]]:
    parts: Iterable[tuple[str | int, object]] = ()
    kind: type = type(value)
    if isinstance(value, BaseModel):
        yield path, value
    if names := field_names(kind):
        parts = ((name, getattr(value, name, None)) for name in names)
    elif isinstance(value, list | tuple | Mapping):
        parts = enumerate(value.values() if isinstance(value, Mapping) else value)
    for step, part in parts:
        if not isinstance(part, str | int | float | None):
            yield from _models(part, (*path, step))
