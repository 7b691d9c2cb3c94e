"""Records to stored text and back."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, length_hint
from typing import Any, NoReturn, Protocol

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from jobkit_core.model.errors import InvalidJob, UnknownField
from jobkit_core.model.text import is_storable, shortened, storable
from jobkit_core.serialization.json_values import lenient_json
from jobkit_core.serialization.round_trip import Difference, difference, field_names, orm_advice
from jobkit_core.serialization.schema import RecordSchema
from jobkit_core.serialization.size_limits import MAX_BYTES, SMALLER, TOO_LARGE, Bounds, outline
from jobkit_core.serialization.unset_fields import mark_unset, unset_in

_SHORT = 4000  # longer text might hold a number with more digits than can be read
_MOST_PROVEN = 256
_UNKNOWN_FIELD = frozenset({"extra_forbidden", "unexpected_keyword_argument", "unexpected_positional_argument"})


class Serializer(Protocol):
    """Replaces the built-in JSON form of records."""

    def dumps(self, record: Any) -> str:
        """The record as text of up to 1 MB, without NUL. `enqueue` raises `InvalidJob` unless it reads back equal."""

    def loads(self, cls: type[Any], text: str) -> Any:
        """A record of the class `cls`. In a worker, an exception here fails the attempt."""


class Codec:
    """Encodes one record type, and proves that the handler will get the same record."""

    def __init__(self, record_type: type, serializer: Serializer | None) -> None:
        if (names := field_names(record_type)) is None:
            raise InvalidJob(f"{record_type!r} cannot be a job. Make it a dataclass or a pydantic model.")
        self._type = record_type
        self._name = record_type.__name__
        self._custom = serializer
        self._fields = [name for name in names if not name.startswith("__")]
        # With fewer than two names, attrgetter would not give a tuple.
        self._values_of: Callable[[Any], tuple[Any, ...]] = (
            attrgetter(*names) if len(names) > 1 else lambda record: tuple([getattr(record, name) for name in names])
        )
        self._proven: set[tuple[type, ...]] = set()  # of an inert record: the types of values that came back the same
        if serializer is None:
            self._schema = _schema_for(record_type)
            self._write = partial(
                self._schema.serializer.to_json, by_alias=False, round_trip=True, warnings=False, fallback=_unsupported
            )

    def encode(self, record: Any) -> tuple[str, str | None]:
        """The arguments as people may see them, and the handler's copy where that differs."""
        try:
            values = self._values_of(record)
        except AttributeError:  # a field that was never set
            values = None
        if values and tuple(map(type, values)) in self._proven and sum(map(length_hint, values)) < _SHORT:
            text = self._dump(record)
            if len(text) >= _SHORT:
                self._prove(record, values)
        else:
            text = self._prove(record, values)
        if self._custom:
            return lenient_json({name: getattr(record, name, None) for name in self._fields}), text
        shown = text
        if masker := self._schema.masker:
            shown = masker.to_json(record, by_alias=False, round_trip=True, warnings=False).decode()
        if self._schema.has_models and (unset := unset_in(record)):
            text = f"{text}\n{to_json(unset).decode()}"  # compact JSON has no line break of its own
        return shown, None if text is shown else text

    def decode(self, text: str) -> Any:
        if self._custom:
            return self._custom.loads(self._type, text)
        fields, _, unset = text.partition("\n")
        try:
            record = self._schema.validator.validate_json(fields, by_alias=False, by_name=True)
            if unset:
                mark_unset(record, from_json(unset))
            return record
        except ValidationError as error:
            errors = error.errors(include_input=False)
        unknown = [each for each in errors if _is_unknown_field(each)]
        first = (unknown or errors)[0]
        found = Difference(tuple(map(str, first["loc"])), f"does not fit the record: {first['msg']}")
        return self._refuse(found, UnknownField if unknown else InvalidJob)

    def _prove(self, record: Any, values: tuple[Any, ...] | None) -> str:
        """Encodes the record, and checks that it is within bounds and decodes to the same."""
        kinds = None if values is None else outline(values)
        if kinds is None:
            self._check_bounds(record)
        text = self._dump(record)
        if len(text) > MAX_BYTES // 4 and len(text.encode()) > MAX_BYTES:
            self._refuse(Difference((), f"{TOO_LARGE}. {SMALLER}"))
        restored = self.decode(text)
        if values and kinds and self._holds(restored, values, kinds):
            is_inert = not self._custom and self._schema.is_inert and dict not in kinds  # a model's extra fields
            if is_inert and len(self._proven) < _MOST_PROVEN:
                self._proven.add(tuple(kinds))
        elif found := difference(record, restored):
            self._refuse(found)
        return text

    def _check_bounds(self, record: Any) -> None:
        bounds = Bounds()
        for name in self._fields:
            if problem := bounds.problem(getattr(record, name, None)):
                self._refuse(Difference((name,), f"{problem}. {SMALLER}"))

    def _holds(self, record: Any, values: tuple[Any, ...], kinds: list[type]) -> bool:
        try:
            own = self._values_of(record)
            return type(record) is self._type and outline(own) == kinds and own == values
        except (AttributeError, ArithmeticError):  # a signalling NaN refuses to be compared
            return False

    def _dump(self, record: Any) -> str:
        if self._custom:
            text = self._custom.dumps(record)
            if not isinstance(text, str) or not is_storable(text):
                raise InvalidJob("The serializer's dumps must return a str without NUL or lone surrogates.")
            return text
        try:
            return self._write(record).decode()
        except Exception as error:
            self._refuse(self._culprit(record) or Difference((), f"cannot be stored: {error}"))

    def _culprit(self, record: Any) -> Difference | None:
        for name in self._fields:
            try:
                self._write(record, include={name})
            except Exception as error:
                return Difference((name,), f"cannot be stored: {storable(str(error))}")
        return None

    def _refuse(self, found: Difference, error: type[InvalidJob] = InvalidJob) -> NoReturn:
        where = ".".join((self._name, *found.path[:8]))
        raise error(shortened(f"{where} {found.problem}.", 1000)) from None


def _is_unknown_field(error: ErrorDetails) -> bool:
    if error["type"] == "too_long":  # a named tuple is stored as a list
        return error.get("ctx", {}).get("field_type") == "NamedTuple"
    return error["type"] in _UNKNOWN_FIELD


def _schema_for(record_type: type) -> RecordSchema:
    name = record_type.__name__
    try:
        return RecordSchema(record_type)
    except InvalidJob as error:
        raise InvalidJob(f"A field of {name} {error}.") from None
    except PydanticUndefinedAnnotation as error:
        raise InvalidJob(
            f"{name} names the type {error.name!r}, which is not defined at the top level of its module. "
            "Define or import it there, outside TYPE_CHECKING."
        ) from None
    except PydanticUserError as error:
        reason = error.message.split(". ")[0]
        unknown = reason.rpartition(" for ")[2].removeprefix("<class '").removesuffix("'>").rpartition(".")[2]
        fields = getattr(record_type, "__dataclass_fields__", {}).values()
        where = next((f"{name}.{field.name}" for field in fields if unknown in str(field.type)), name)
        raise InvalidJob(
            f"{where} has a type that cannot be stored ({reason}). Use plain data types. "
            "For an ORM object, pass its id instead, and load it in the handler."
        ) from None


def _unsupported(value: object) -> NoReturn:
    kind = type(value)
    if hasattr(kind, "__mapper__"):
        raise TypeError(f"it {orm_advice(kind)}")
    raise TypeError(f"type {kind.__name__} has no JSON form. Pass plain data, or an id to load it by")
