"""A record that came back whole once must not let a later one through that would not."""

from dataclasses import dataclass, field, make_dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from jobkit_core import InvalidJob, JobKit
from tests.support.kits import handler_for


@dataclass
class Shouts:
    value: str

    def __post_init__(self):
        self.value += "!" * self.value.startswith("x")


class Strips(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True)
    value: str


class Lowers(BaseModel):
    value: str

    @field_validator("value")
    @classmethod
    def lower(cls, value):
        return value.lower()


class Hidden:
    def __get__(self, record, owner):
        return getattr(record, "_value", "a")

    def __set__(self, record, value):
        record._value = value


def record_of(kind, *default):
    return make_dataclass("Record", [("value", kind, *default)])


@pytest.mark.parametrize(
    ("record", "good", "bad"),
    [
        (record_of(int), 1, True),
        (record_of(int), 1, "1"),
        (record_of(int), 1, 10**5000),
        (record_of(str), "a", "\ud800"),
        (record_of(str), "a", "a" * 2**21),
        (record_of(str | None), None, 1),
        (record_of(Annotated[int, Field(gt=0)]), 1, -1),
        (record_of(Annotated[str, AfterValidator(str.lower)]), "a", "A"),
        (record_of(str, field(default="a", init=False)), "a", "b"),
        (record_of(str, Hidden()), "a", "b"),
        (record_of(list[bytes]), [b"a"], [bytearray(b"a")]),
        (record_of(dict), {"a": [1, {"b": 2}]}, {"a": [1, {"b": (2,)}]}),
        (Shouts, "a", "x"),
        (Strips, "a", " a"),
        (Lowers, "a", "A"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_record_is_checked_for_what_could_change_it(record, good, bad):
    def holding(value):
        made = record.model_construct() if issubclass(record, BaseModel) else object.__new__(record)
        made.value = value
        return made

    jobs = JobKit(records=[record], url="memory://").jobs
    jobs.enqueue_many([holding(good)] * 2)
    with pytest.raises(InvalidJob):
        jobs.enqueue(holding(bad))


def test_later_plain_records_arrive_whole():
    class Plain(BaseModel):
        number: float
        text: str | None = None

    given = [Plain(number=number, **text) for number in (0.1, -1e300, float("inf")) for text in ({}, {"text": "\0é"})]
    arrived = []
    kit = JobKit(handlers=[handler_for(Plain, lambda job, ctx: arrived.append(job))], url="memory://")
    kit.jobs.enqueue_many(given)
    kit.drain()
    assert [(job, job.model_fields_set) for job in arrived] == [(job, job.model_fields_set) for job in given]


def test_extra_fields_are_checked_each_time():
    class Open(BaseModel, extra="allow"):
        number: int

    jobs = JobKit(records=[Open], url="memory://").jobs
    jobs.enqueue(Open(number=1))
    with pytest.raises(InvalidJob, match="tuple"):
        jobs.enqueue(Open(number=1, more=(1, 2)))
