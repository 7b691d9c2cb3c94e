"""Compiles a record's pydantic schema, adjusted so that JSON loses nothing.

By default pydantic writes NaN as null, secrets as asterisks and bytes as UTF-8, and turns an int in a float field
into a float. A nested model keeps its own config, so the adjustments are made in the schema itself.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.masking import MASK
from jobkit_core.serialization.round_trip import field_names, orm_advice

Node = dict[str, Any]  # a part of a core schema that has a "type"
Compiled = TypeVar("Compiled", SchemaValidator, SchemaSerializer)

_CONFIG = core_schema.CoreConfig(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings", hide_input_in_errors=True
)
_USER_DATA = {"default", "metadata", "expected", "members", "custom_error_context"}  # keys that hold no nodes
_CLASSES = {"dataclass", "model", "typed-dict"}
_STRUCTURE = {"dataclass", "dataclass-args", "dataclass-field", "model", "model-fields", "model-field"}
_STRUCTURE |= {"default", "nullable"}
# Keys of a node or its config that neither run code nor test a value.
_HARMLESS_KEYS = {"type", "schema", "fields", "metadata", "ref", "cls", "config", "name", "dataclass_name", "title"}
_HARMLESS_KEYS |= {"model_name", "default", "default_factory", "frozen", "slots", "kw_only", "init"}
_HARMLESS_KEYS |= {"extra_behavior", "extra_fields_behavior"}


class RecordSchema:
    """`masker` writes the record with its secrets masked, and is `None` if it has none.

    A record `is_simple` if its fields are strings, numbers, flags or other such records, and it has no validator,
    constraint, hook or descriptor that could change or refuse a value.
    """

    def __init__(self, record: type) -> None:
        schema = _core_schema(record)
        nodes = _nodes(schema)
        self.has_models = any(node["type"] == "model" for node in nodes)
        self.is_simple = all(map(_is_simple, nodes)) and not _has_descriptor(record)
        lossless = _rewritten(schema, _make_lossless)
        self.validator = _compiled(SchemaValidator, lossless)
        self.serializer = _compiled(SchemaSerializer, lossless)
        self.masker = _compiled(SchemaSerializer, _masking(lossless)) if _holds_secret(lossless, {}) else None


def _compiled(kind: type[Compiled], schema: Any) -> Compiled:
    # Without this private argument, a model's own compiled schema is used in place of the adjusted one.
    # pydantic has no public way to say so, which is why pyproject.toml bounds its version.
    return kind(schema, _CONFIG, _use_prebuilt=False)


def _core_schema(record: type) -> Any:
    name = record.__name__
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(record)
        adapter.rebuild()
    except PydanticUndefinedAnnotation as error:
        raise InvalidJob(
            f"{name} names the type {error.name!r}, which is not defined at the top level of its module. "
            "Define or import it there, outside TYPE_CHECKING."
        ) from None
    except PydanticUserError as error:
        reason = error.message.split(". ")[0]
        unknown = reason.rpartition(" for ")[2].removeprefix("<class '").removesuffix("'>").rpartition(".")[2]
        fields = getattr(record, "__dataclass_fields__", {}).values()
        where = next((f"{name}.{field.name}" for field in fields if unknown in str(field.type)), name)
        raise InvalidJob(
            f"{where} has a type that cannot be stored ({reason}). Use plain data types. "
            "For an ORM object, pass its id instead, and load it in the handler."
        ) from None
    for node in _nodes(adapter.core_schema):
        if node["type"] in _CLASSES and hasattr(node.get("cls"), "__mapper__"):
            raise InvalidJob(f"A field of {name} {orm_advice(node['cls'])}.")
    return adapter.core_schema


def _rewritten(schema: Any, change: Callable[[Node], None]) -> Any:
    """A copy of `schema`, in which `change` has been called on each node, innermost first."""
    if type(schema) in (list, tuple):
        return type(schema)(_rewritten(child, change) for child in schema)
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):  # a mapping of field names or union tags
        return {key: _rewritten(child, change) for key, child in schema.items()}
    node = {key: child if key in _USER_DATA else _rewritten(child, change) for key, child in schema.items()}
    change(node)
    return node


def _nodes(schema: Any) -> list[Node]:
    nodes: list[Node] = []
    _rewritten(schema, nodes.append)
    return nodes


def _make_lossless(node: Node) -> None:
    # Decoding must fail on a field that this code does not know, so that newer code gets to run the job.
    if node.get("extra_behavior") == "ignore":
        node["extra_behavior"] = "forbid"
    if _writer(node) in _PYDANTIC_SECRET_WRITERS:
        node["serialization"] = _REVEAL
    elif node["type"] in _CLASSES:
        config = node.get("config", {})
        extra_fields = "allow" if config.get("extra_fields_behavior") == "allow" else "forbid"
        node["config"] = {**config, **_CONFIG, "extra_fields_behavior": extra_fields}
    elif node["type"] == "dataclass-field" and node.get("init") is False:
        node["serialization_exclude"] = True
    elif node == {"type": "float"}:
        choices: list[Any] = [core_schema.int_schema(strict=True), core_schema.float_schema()]
        node.update(core_schema.union_schema(choices, custom_error_type="float_type"))


def _writer(node: Node) -> object:
    """The function that serializes the node, if it has one."""
    return node.get("serialization", {}).get("function")


def _validator_code(node: Node) -> object:
    validator = node.get("function")  # a serializer's node holds a bare function here
    return getattr(validator["function"], "__code__", None) if isinstance(validator, dict) else None


def _reveal(secret: Any) -> object:
    return secret.get_secret_value()


_REVEAL = core_schema.plain_serializer_function_ser_schema(_reveal, when_used="unless-none")
_MASK = core_schema.plain_serializer_function_ser_schema(lambda value: MASK, when_used="unless-none")
# A schema does not mark its secrets, so they are recognized by the functions that pydantic serializes them with.
_SECRET_NODES = _nodes(TypeAdapter(tuple[SecretStr, SecretBytes, Secret[int]]).core_schema)
_PYDANTIC_SECRET_WRITERS = [_writer(node) for node in _SECRET_NODES if _writer(node)]
# A field's own serializer replaces that of a `Secret[...]`, which leaves only its validator to know it by.
_PYDANTIC_SECRET_VALIDATORS = set(filter(None, map(_validator_code, _SECRET_NODES)))


def _masking(lossless: Any) -> Any:
    """Masks each secret, and each value that holds one and has its own serializer, which might reveal it."""
    definitions = {node["ref"]: node for node in _nodes(lossless) if "ref" in node}

    def mask(node: Node) -> None:
        if _writer(node) and _holds_secret(node, dict(definitions)):
            node["serialization"] = _MASK

    return _rewritten(lossless, mask)


def _holds_secret(schema: Any, unvisited: dict[Any, Node]) -> bool:
    """A type that is used twice, or within itself, appears as a reference to one of the `unvisited` definitions."""
    return any(
        node.get("serialization") in (_REVEAL, _MASK)
        or _validator_code(node) in _PYDANTIC_SECRET_VALIDATORS
        or _holds_secret(unvisited.pop(node.get("schema_ref"), None), unvisited)
        for node in _nodes(schema)
    )


def _is_simple(node: Node) -> bool:
    if node["type"] in ("str", "int", "float", "bool"):
        return len(node) == 1
    keys = [key for key in node if node[key]] + list(node.get("config", ()))
    return node["type"] in _STRUCTURE and node.get("init", True) and _HARMLESS_KEYS.issuperset(keys)


def _has_descriptor(record: type) -> bool:
    attributes = (inspect.getattr_static(record, name, None) for name in field_names(record) or ())
    return any(inspect.isdatadescriptor(each) and not inspect.ismemberdescriptor(each) for each in attributes)
