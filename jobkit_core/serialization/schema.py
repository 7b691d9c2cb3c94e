"""Pydantic's schema for a record, adjusted so that JSON loses nothing.

Left alone it writes NaN as null, secrets as asterisks and bytes as UTF-8, and widens an int in a float
field. A nested model keeps its own config, so the adjustments are made in the schema itself.
"""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.masking import MASK
from jobkit_core.serialization.round_trip import orm_advice

_CONFIG = core_schema.CoreConfig(
    ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings", hide_input_in_errors=True
)
_USER_DATA = frozenset({"default", "metadata", "expected", "members", "custom_error_context"})


class RecordSchema:
    """`masker` is `None` for a record without secrets."""

    def __init__(self, record: type) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(record)
        adapter.rebuild()
        self._secrets = 0
        self.is_inert = is_inert(adapter.core_schema)
        self._refs_with_secrets: set[str] = set()
        self.has_models = False
        lossless = self._adjusted(adapter.core_schema, _reveal)
        # Without the last argument a model's own compiled schema would be used in place of this one.
        self.validator = SchemaValidator(lossless, _CONFIG, False)
        self.serializer = SchemaSerializer(lossless, _CONFIG, False)
        self.masker = None
        if self._secrets:
            self.masker = SchemaSerializer(self._masking(adapter.core_schema), _CONFIG, False)

    def _masking(self, schema: Any) -> Any:
        """A type that is used twice, or within itself, stands as a reference. Each pass learns of more of those."""
        while True:
            known = len(self._refs_with_secrets)
            masking = self._adjusted(schema, _mask)
            if len(self._refs_with_secrets) == known:
                return masking

    def _adjusted(self, node: Any, write_secret: Callable[[Any], object]) -> Any:
        if type(node) in (list, tuple):
            return type(node)(self._adjusted(child, write_secret) for child in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(kind := node.get("type"), str):  # a mapping of field names or union tags
            return {key: self._adjusted(child, write_secret) for key, child in node.items()}
        secrets_before = self._secrets
        node = {key: child if key in _USER_DATA else self._adjusted(child, write_secret) for key, child in node.items()}
        self._secrets += node.get("schema_ref") in self._refs_with_secrets
        writer = node.get("serialization", {}).get("function")
        if getattr(writer, "__name__", "") in ("_serialize_secret", "_serialize_secret_field"):
            self._secrets += 1
            node["serialization"] = _written_by(write_secret)
        elif writer and write_secret is _mask and self._secrets > secrets_before:
            node["serialization"] = _written_by(_mask)  # the record's own serializer may reveal it
        if "ref" in node and self._secrets > secrets_before:
            self._refs_with_secrets.add(node["ref"])
        if kind in ("model", "dataclass", "typed-dict"):
            if hasattr(node.get("cls"), "__mapper__"):
                raise InvalidJob(orm_advice(node["cls"]))
            self.has_models = self.has_models or kind == "model"
            node["config"] = {**node.get("config", {}), **_CONFIG}
            _forbid_unknown_fields(node)
        elif kind == "dataclass-field" and node.get("init") is False:
            node["serialization_exclude"] = True
        elif node == {"type": "float"}:
            return core_schema.union_schema(
                [core_schema.int_schema(strict=True), core_schema.float_schema()],
                custom_error_type="float_type",
            )
        return node


def _written_by(write: Callable[[Any], object]) -> object:
    return core_schema.plain_serializer_function_ser_schema(write, when_used="unless-none")


def _reveal(secret: Any) -> object:
    return secret.get_secret_value()


def _mask(value: Any) -> str:
    return MASK


def _forbid_unknown_fields(node: dict[str, Any]) -> None:
    """A field that this code does not know must fail the attempt, so that newer code gets to see it."""
    if node["config"].get("extra_fields_behavior") == "allow":
        return
    node["config"]["extra_fields_behavior"] = "forbid"
    fields = node
    while fields["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
        if "schema" not in fields:
            return  # a root model
        fields = fields["schema"]
    if fields.get("extra_behavior") != "allow":
        fields["extra_behavior"] = "forbid"


_BARE = [{"type": kind} for kind in ("str", "int", "float", "bool")]
_HARMLESS_CONFIG = {"title", "extra_fields_behavior"}
# What a part of pydantic's schema may have. Any other key, or a true flag, may run code or test a value.
_HARMLESS = {"type", "schema", "fields", "metadata", "ref", "cls", "config", "name", "dataclass_name", "model_name"}
_HARMLESS |= {"default", "default_factory", "frozen", "slots", "kw_only", "init", "extra_behavior"}
_PARTS = {"dataclass", "dataclass-args", "dataclass-field", "model", "model-fields", "model-field"}


def is_inert(schema: Any) -> bool:
    """True for a dataclass or model of bare strings, numbers and flags, with no validator, constraint or hook."""
    if schema["type"] not in ("dataclass", "model") or not _HARMLESS_CONFIG.issuperset(schema.get("config", ())):
        return False
    holder = schema["schema"]
    if not (_is_harmless(schema) and _is_harmless(holder)):
        return False
    fields = holder["fields"]
    by_name = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
    return all(
        _is_harmless(field) and field.get("init", True) and _is_bare(field["schema"]) and _is_plain(schema["cls"], name)
        for name, field in by_name.items()
    )


def _is_harmless(part: Any) -> bool:
    return part["type"] in _PARTS and not any(value for key, value in part.items() if key not in _HARMLESS)


def _is_bare(schema: Any) -> bool:
    if schema["type"] in ("default", "nullable") and _HARMLESS.issuperset(key for key in schema if schema[key]):
        return _is_bare(schema["schema"])
    return schema in _BARE


def _is_plain(cls: type, name: str) -> bool:
    attribute = inspect.getattr_static(cls, name, None)
    return inspect.ismemberdescriptor(attribute) or not inspect.isdatadescriptor(attribute)
