"""What can be kept of a result is kept."""

import itertools
from dataclasses import dataclass
from datetime import date
from types import MappingProxyType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, Session, mapped_column

from jobkit_core import JobKit
from tests.serialization.test_records import circular, nested
from tests.support.kits import Task, handler_for

TOO_LARGE = "(not stored: this part is over the limit of 1 MB)"


class Base(MappedAsDataclass, DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


class Account(BaseModel):
    name: str
    password: str = Field(exclude=True)


@dataclass
class Report:
    day: date
    rows: object


class Shown:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text


def stored(result):
    kit = JobKit(url="memory://", handlers=[handler_for(Task, lambda job, ctx: result)])
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    return kit.jobs.get(job_id).result


def test_an_orm_object_whose_session_has_closed_costs_only_itself():
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(order := Order(1))
        session.commit()
    engine.dispose()
    assert stored({"count": 3, "row": order}) == {
        "count": 3,
        "row": {"id": "(not stored: reading this part raised DetachedInstanceError)"},
    }


@pytest.mark.parametrize(
    ("part", "kept"),
    [
        (itertools.count(), "(not stored: this part holds an iterator)"),
        ("x" * 2**21, TOO_LARGE),
        ("é" * 600_000, TOO_LARGE),
        (["x" * 1000] * 2000, TOO_LARGE),
        ((1, ["x" * 1000] * 2000), [1, TOO_LARGE]),
        (Report(date(2027, 1, 2), "x" * 2**21), {"day": "2027-01-02", "rows": TOO_LARGE}),
        ([b"\xff", date(2027, 1, 2)], [r"b'\xff'", "2027-01-02"]),
        (MappingProxyType({1: None}), {"1": None}),
        (Shown("x" * 900), "x" * 900),
        (Shown("<Response https://example.org?key=hunter2>"), "<Response https://example.org?key=**********>"),
        (Shown(None), "(not stored: this Shown has no JSON form)"),
        ([Account(name="ada", password="hunter2"), range(1)], [{"name": "ada"}, "range(0, 1)"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_part_that_cannot_be_kept_costs_only_itself(part, kept):
    assert stored({"part": part, "count": 3}) == {"part": kept, "count": 3}


def test_a_result_whose_shared_parts_make_it_endless_is_given_up():
    value = "x" * 1000
    for _ in range(60):
        value = {"left": value, "right": value}
    assert stored(value) == "(not stored: the result is over the limit of 1 MB)"


awkward = st.sampled_from([object(), circular(), nested(120), "\ud800", b"\xff", iter(()), float("nan")])
keys = st.sampled_from([None, 1, 1.5, "a", "\ud800", (1, 2), b"\xff", object()])


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.recursive(awkward, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner)))
def test_a_plain_field_survives_whatever_is_beside_it(other):
    assert stored({"other": other, "count": 3})["count"] == 3
