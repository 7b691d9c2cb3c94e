"""What `serialization/schema.py` assumes of pydantic. These must pass before its upper bound is raised."""

import pytest
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, create_model
from pydantic_core import SchemaSerializer, SchemaValidator

from jobkit_core import JobKit
from tests.support.kits import handler_for


class Blob(BaseModel):
    raw: bytes


AS_BASE64 = {**Blob.__pydantic_core_schema__, "config": {"ser_json_bytes": "base64", "val_json_bytes": "base64"}}


@pytest.mark.parametrize(("options", "raw"), [({}, b"YQ=="), ({"_use_prebuilt": False}, b"a")])
def test_a_validator_follows_an_adjusted_schema_only_with_the_private_argument(options, raw):
    assert SchemaValidator(AS_BASE64, **options).validate_json('{"raw":"YQ=="}').raw == raw


@pytest.mark.parametrize(("options", "text"), [({}, b'{"raw":"a"}'), ({"_use_prebuilt": False}, b'{"raw":"YQ=="}')])
def test_a_serializer_follows_an_adjusted_schema_only_with_the_private_argument(options, text):
    config = AS_BASE64["config"]
    assert SchemaSerializer(AS_BASE64, config, **options).to_json(Blob(raw=b"a")) == text


class Token(SecretStr):
    pass


class Pin(Secret[int]):
    pass


@pytest.mark.parametrize(
    ("kind", "value"), [(SecretStr, "a"), (Token, "a"), (SecretBytes, b"\xff"), (Secret[float], 1.5), (Pin, 1234)]
)
def test_every_kind_of_secret_is_recognized(kind, value):
    record, arrived = create_model("Login", secret=kind), []
    kit = JobKit(url="memory://", handlers=[handler_for(record, lambda job, ctx: arrived.append(job.secret))])
    job_id = kit.jobs.enqueue(record(secret=value))
    kit.drain()
    assert [secret.get_secret_value() for secret in arrived] == [value]
    assert kit.jobs.get(job_id).args == {"secret": "**********"}
