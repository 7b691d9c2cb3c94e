"""A secret stays masked, whatever serializer stands over it."""

import pytest
from pydantic import BaseModel, SecretStr, field_serializer, model_serializer

from jobkit_core import JobKit
from tests.support.kits import handler_for


class Key(BaseModel):
    value: SecretStr


class Ring(BaseModel):
    key: Key


class Whole(Key):
    @model_serializer
    def reveal(self):
        return {"value": self.value.get_secret_value()}


class UsedTwice(BaseModel):
    shown: Ring
    first: Ring
    spare: Key

    @field_serializer("shown")
    def reveal(self, ring):
        return {"key": {"value": ring.key.value.get_secret_value()}}


class WithinItself(Key):
    earlier: "WithinItself | None" = None

    @field_serializer("earlier")
    def reveal(self, earlier):
        return earlier and {"value": earlier.value.get_secret_value()}


KEY = {"value": "hunter2"}


@pytest.mark.parametrize(
    "record",
    [Whole(**KEY), UsedTwice(shown={"key": KEY}, first={"key": KEY}, spare=KEY), WithinItself(**KEY, earlier=KEY)],
    ids=lambda record: type(record).__name__,
)
def test_a_records_own_serializer_reveals_a_secret_to_the_handler_only(record):
    arrived = []
    kit = JobKit(url="memory://", handlers=[handler_for(type(record), lambda job, ctx: arrived.append(job))])
    job_id = kit.jobs.enqueue(record)
    kit.drain()
    assert arrived == [record]
    assert ("hunter2" in str(kit.jobs.get(job_id)), kit.jobs.count(text="hunter2")) == (False, 0)
