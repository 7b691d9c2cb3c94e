import enum
import json
import logging
import math
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, Secret, SecretStr, computed_field, field_serializer

from jobkit_core import InvalidJob, JobKit
from tests.support.kits import PATIENCE, Task, handler_for
from tests.support.sql import User
from tests.support.stores import on_memory


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Line:
    amount: Decimal
    raw: bytes


class Address(BaseModel):
    postal_code: str = Field(alias="postalCode")
    stamp: bytes
    weight: float

    @computed_field
    @property
    def label(self) -> str:
        return self.postal_code.upper()


@dataclass(frozen=True)
class Rich:
    id: UUID
    price: Decimal
    at: datetime
    day: date
    wait: timedelta
    colour: Colour
    pair: tuple[int, str]
    tags: set[str]
    blob: bytes
    lines: list[Line]
    by_number: dict[int, Line]
    address: Address
    whole_number_as_float: float
    huge: int


RICH = Rich(
    uuid4(),
    Decimal("1.10"),
    datetime(2026, 10, 25, 2, 30, 0, 123456, ZoneInfo("Europe/Paris"), fold=1),
    date(2026, 1, 2),
    timedelta(days=1, microseconds=1),
    Colour.RED,
    (1, "a"),
    {"x", "y"},
    b"\x00\xff",
    [Line(Decimal("0.5"), b"\xfe")],
    {7: Line(Decimal(1), b"")},
    Address(postalCode="ab1", stamp=b"\x80", weight=math.inf),
    5,
    10**30,
)


@dataclass(frozen=True)
class Anything:
    value: Any


@dataclass(frozen=True)
class Typed:
    count: int = 0
    ratio: float = 0.0
    text: str = ""
    numbers: list[int] = field(default_factory=list)
    line: Line | None = None


def arrival_of(make_kit, record, through_worker=False, **options):
    arrived = []
    kit = make_kit(handlers=[handler_for(type(record), lambda job, ctx: arrived.append(job))], **options)
    job_id = kit.jobs.enqueue(record)
    if through_worker:
        with kit.worker():
            kit.jobs.wait(job_id, PATIENCE)
    else:
        kit.drain()
    return arrived[0]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize("through_worker", [False, True])
def test_a_record_arrives_with_equal_values_and_types(make_kit, through_worker):
    arrived = arrival_of(make_kit, RICH, through_worker)
    assert arrived.at.isoformat() == RICH.at.isoformat()
    assert {**vars(arrived), "at": None} == {**vars(RICH), "at": None}
    assert list(map(type, vars(arrived).values())) == list(map(type, vars(RICH).values()))
    assert str(arrived.price) == "1.10"


@on_memory
def test_a_pydantic_model_is_a_record_too(make_kit):
    address = Address(postalCode="x", stamp=b"\xff", weight=math.nan)
    arrived = arrival_of(make_kit, address)
    assert (arrived.postal_code, arrived.stamp, math.isnan(arrived.weight)) == ("x", b"\xff", True)


@on_memory
def test_a_models_defaults_arrive_as_they_were_and_still_count_as_unset(make_kit):
    class Patch(BaseModel):
        name: str | None = None
        email: str | None = None
        request: UUID = Field(default_factory=uuid4)

    @dataclass
    class Update:
        patches: dict[str, list[Patch]]

    update = Update({"a": [Patch(name=None), Patch(email="e")]})
    arrived = arrival_of(make_kit, update)
    assert arrived == update
    assert [each.model_dump(exclude_unset=True) for each in arrived.patches["a"]] == [{"name": None}, {"email": "e"}]


@on_memory
def test_a_field_that_the_record_works_out_itself_is_worked_out_again(make_kit):
    @dataclass
    class Doubled:
        number: int
        twice: int = field(init=False)

        def __post_init__(self):
            self.twice = 2 * self.number

    assert arrival_of(make_kit, Doubled(4)).twice == 8


def test_nul_and_emoji_arrive_whole(make_kit):
    record = Task("a\x00b \U0001f600 \\u0000 \u2028")
    assert arrival_of(make_kit, record) == record


@on_memory
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (Typed(count="7"), "Typed.count has type str"),
        (Typed(count=True), "Typed.count has type bool"),
        (Typed(count=None), "Typed.count"),
        (Typed(ratio="many"), "Typed.ratio"),
        (Typed(text=5), "Typed.text"),
        (Typed(text="\ud800"), "Typed.text.*surrogate"),
        (Typed(numbers=(1, 2)), "Typed.numbers has type tuple"),
        (Typed(numbers=[1, "2"]), "Typed.numbers.1"),
        (Typed(line=Line(1.5, b"")), "Typed.line.amount"),
        (Anything(datetime.now(UTC)), "Anything.value has type datetime.*Declare"),
        (Anything({1: "a"}), "Anything.value"),
        (Anything(object()), "Anything.value.*no JSON form"),
        (Anything(SecretStr("x")), "Anything.value"),
        (Anything(User(id=1)), "Anything.value.*ORM object.*its id"),
        (Typed(count=User(id=1)), "Typed.count.*ORM object.*its id"),
        (Typed(text="x" * 2**20), "limit of 1 MB"),
        (Typed(text="é" * 600_000), "limit of 1 MB"),
        (Anything(nested(101)), "100 levels"),
        (Anything(nested(230)), "100 levels"),
        (Anything(nested(10_000)), "100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_would_not_arrive_the_same_is_refused(make_kit, record, message):
    jobs = make_kit(records=[Typed, Anything]).jobs
    with pytest.raises(InvalidJob, match=message):
        jobs.enqueue(record)
    with pytest.raises(InvalidJob, match=message):
        jobs.enqueue_many([Task(), record])
    assert jobs.count() == 0


def test_arguments_at_the_limits_are_taken(make_kit):
    record = Anything([nested(99), "x" * 1_000_000])
    assert arrival_of(make_kit, record) == record


def test_a_field_declared_as_an_orm_class_is_refused_with_the_kit():
    @dataclass
    class Welcome:
        user: User

    with pytest.raises(InvalidJob, match=r"Welcome\.user.*pass its id"):
        JobKit(url="memory://", records=[Welcome])


def test_a_plain_class_is_no_record():
    with pytest.raises(InvalidJob, match="dataclass or a pydantic model"):
        JobKit(url="memory://", records=[type("Plain", (), {})])


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary() | st.uuids()
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(values)
def test_any_value_arrives_the_same_or_is_refused(value):
    arrived = []
    kit = JobKit(url="memory://", handlers=[handler_for(Anything, lambda job, ctx: arrived.append(job.value))])
    try:
        kit.jobs.enqueue(Anything(value))
    except InvalidJob as error:
        assert "Anything.value" in str(error)
    else:
        kit.drain()
        assert ascii(arrived) == ascii([value])


class Credentials(BaseModel):
    token: SecretStr

    @field_serializer("token")
    def reveal(self, token):
        return token.get_secret_value()


@dataclass(frozen=True)
class Login:
    user: str
    password: SecretStr
    more: list[Credentials]


@on_memory
def test_a_generic_secret_is_masked_although_its_own_serializer_reveals_it(make_kit):
    class Unlock(BaseModel):
        pin: Secret[int]

        @field_serializer("pin")
        def reveal(self, pin):
            return pin.get_secret_value()

    kit = make_kit(handlers=[handler_for(Unlock, lambda job, ctx: job.pin.get_secret_value() == 4711)])
    job_id = kit.jobs.enqueue(Unlock(pin=4711))
    kit.drain()
    assert (kit.jobs.get(job_id).args, kit.jobs.get(job_id).result) == ({"pin": "**********"}, True)


def test_a_secret_reaches_the_handler_and_nothing_else(make_kit, caplog):
    caplog.set_level(logging.DEBUG)
    seen = []

    def log_in(job, ctx):
        seen.extend([job.password.get_secret_value(), job.more[0].token.get_secret_value()])
        raise RuntimeError(f"Refused: {job}")

    kit = make_kit(handlers=[handler_for(Login, log_in)])
    job_id = kit.jobs.enqueue(Login("ada", SecretStr("hunter2"), [Credentials(token="hunter3")]))
    kit.drain(raise_errors=False)
    info = kit.jobs.get(job_id)
    assert seen == ["hunter2", "hunter3"]
    assert info.args == {"user": "ada", "password": "**********", "more": [{"token": "**********"}]}
    assert "hunter" not in f"{info}{caplog.text}"
    assert (kit.jobs.count(text="hunter"), kit.jobs.count(text="ada")) == (0, 1)


def test_a_serializer_replaces_the_stored_form(make_kit):
    class Point:
        def __init__(self, x):
            self.x = x

        def __eq__(self, other):
            return self.x == other.x

    @dataclass
    class Move:
        to: Point

    class Serializer:
        def dumps(self, record):
            return f"x={record.to.x}"

        def loads(self, cls, text):
            return cls(Point(int(text[2:])))

    assert arrival_of(make_kit, Move(Point(3)), serializer=Serializer()).to.x == 3


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no text")


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("result", "stored"),
    [
        ({"at": date(2026, 1, 2), "line": (1, Decimal("1.5"))}, {"at": "2026-01-02", "line": [1, "1.5"]}),
        ("a\x00\U0001f600", "a\x00\U0001f600"),
        (["a\ud800"], ["a\ufffd"]),
        (0, 0),
        (math.nan, "NaN"),
        (range(3), "range(0, 3)"),
        (circular(), ["(not stored: this part contains itself)"]),
        ({range(3): "\ud800"}, {"range(0, 3)": "\ufffd"}),
        ("x" * 2**21, "(not stored: the result is over the limit of 1 MB)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_result_keeps_a_success_from_being_stored(make_kit, result, stored):
    kit = make_kit(lambda job, ctx: result)
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    info = kit.jobs.get(job_id)
    assert (info.state, info.result) == ("succeeded", stored)
    json.dumps(info.result, allow_nan=False)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("a\x00b\ud800 \U0001f600\nnext"), "a\ufffdb\ufffd \U0001f600\nnext"),
        (Unprintable(), "__str__ raised"),
        (ValueError("x" * 5_000_000), "characters cut"),
        (SystemExit(3), "3"),
        (StopIteration("early"), "early"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_error_keeps_a_failure_from_being_stored(make_kit, error, message, caplog):
    caplog.set_level(logging.CRITICAL, "jobkit")

    def throw(job, ctx):
        raise error

    kit = make_kit(throw, defaults={"retries": 0})
    job_id = kit.jobs.enqueue(Task())
    with kit.worker():
        info = kit.jobs.wait(job_id, PATIENCE)
    assert (info.state, info.error.type) == ("failed", type(error).__name__)
    assert message in info.error.message
    assert info.error.traceback.splitlines()[1].endswith("in handle")
    assert "in throw" in info.error.traceback
