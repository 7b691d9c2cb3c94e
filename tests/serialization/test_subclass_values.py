"""A value of a subclass of a built-in type arrives as the declared type. Nothing else changes silently."""

import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired

import pydantic
import pytest
from freezegun import freeze_time
from markupsafe import Markup
from pydantic import BaseModel, Field
from typing_extensions import TypeAliasType, TypedDict

from jobkit_core import InvalidJob, JobKit
from tests.support.kits import handler_for


class Plan(enum.StrEnum):
    FREE = "free"


class OldPlan(str, enum.Enum):  # noqa: UP042
    FREE = "free"


class Level(enum.IntEnum):
    LOW = 1


class Metres(float):
    pass


class Pair(NamedTuple):
    name: str
    anything: Any


class Labels(TypedDict):
    name: NotRequired[str]
    anything: NotRequired[Any]


class Model(BaseModel, extra="allow"):
    name: str = ""


@dataclass
class Line:
    name: str


@dataclass
class DiscountedLine(Line):
    pass


def arrival_of(record):
    arrived = []
    kit = JobKit(url="memory://", handlers=[handler_for(type(record), lambda job, ctx: arrived.append(job))])
    kit.jobs.enqueue(record)
    kit.drain()
    return arrived[0]


def holding(declared, value):
    return make_dataclass("Record", [("value", declared)])(value)


@pytest.mark.parametrize(
    ("declared", "value", "arrives"),
    [
        (str, Plan.FREE, "free"),
        (str, OldPlan.FREE, "free"),
        (str | None, Markup("<b>"), "<b>"),
        (int, Level.LOW, 1),
        (float, Metres(1.5), 1.5),
        (Annotated[str, Field(max_length=9)], Plan.FREE, "free"),
        (Literal["free", "paid"], Plan.FREE, "free"),
        (NewType("Name", str), Plan.FREE, "free"),
        (TypeAliasType("Names", list[str]), [Plan.FREE], ["free"]),
        (Sequence[str], [Plan.FREE], ["free"]),
        (set[str], {Plan.FREE}, {"free"}),
        (tuple[Any, int], ("a", Level.LOW), ("a", 1)),
        (tuple[str, int], Pair("a", 1), ("a", 1)),
        (dict[str, Any], defaultdict(list, {Plan.FREE: [1]}), {"free": [1]}),
        (Mapping[str, list[int]] | list[Any], OrderedDict(a=[Level.LOW]), {"a": [1]}),
        (Pair, Pair(Plan.FREE, 1), Pair("free", 1)),
        (Labels, {"name": Plan.FREE}, {"name": "free"}),
        (list[Line], [Line(Plan.FREE)], [Line("free")]),
        (Model, Model.model_construct(name=Plan.FREE), Model(name="free")),
        (Plan, Plan.FREE, Plan.FREE),
    ],
    ids=str,
)
def test_an_equal_value_of_a_subclass_arrives_as_the_declared_type(declared, value, arrives):
    assert repr(arrival_of(holding(declared, value)).value) == repr(arrives)


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (Any, Plan.FREE),
        (list, [Level.LOW]),
        (dict[str, Any], {"a": Plan.FREE}),
        (dict[str, Any], {"a": [{"b": OrderedDict()}]}),
        (tuple[int, Any], (1, Level.LOW)),
        (str | Plan, Plan.FREE),
        (Pair, Pair("a", Plan.FREE)),
        (Labels, {"anything": Plan.FREE}),
        (Model, Model(more=Plan.FREE)),
        (Line, DiscountedLine("a")),
        (date, datetime(2027, 1, 2)),
        (deque[int], deque([1], maxlen=3)),
    ],
    ids=str,
)
def test_a_value_that_would_change_in_another_way_is_refused(declared, value):
    with pytest.raises(InvalidJob, match=r"Record\.value"):
        arrival_of(holding(declared, value))


def test_frozen_times_arrive():
    @dataclass
    class Remind:
        at: datetime
        days: list[date]

    with freeze_time("2027-01-02 03:04:05"):
        record = Remind(datetime.now(UTC), [date.today()])
    assert type(record.at) is not datetime
    assert arrival_of(record) == Remind(datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC), [date(2027, 1, 2)])
    if not pydantic.VERSION.startswith("2.13."):  # which cannot build a schema for a date while time is frozen
        with freeze_time("2027-01-02 03:04:05"):
            assert arrival_of(Remind(datetime.now(UTC), [date.today()])) == record


def test_a_field_that_is_neither_stored_nor_compared_must_not_have_changed():
    @dataclass
    class Import:
        notes: list[str] = field(init=False, compare=False, default_factory=list)

        @cached_property
        def scratch(self):
            return object()

    record = Import()
    assert record.scratch
    assert arrival_of(record).notes == []
    record.notes.append("urgent")
    with pytest.raises(InvalidJob, match=r"Import\.notes.*init=False is not stored"):
        arrival_of(record)
