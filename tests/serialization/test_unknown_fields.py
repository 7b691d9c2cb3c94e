"""Arguments that newer code wrote are told apart from arguments that are wrong."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from jobkit_core.model.errors import InvalidJob, UnknownField
from jobkit_core.serialization.codec import Codec


class Address(BaseModel):
    city: str


class Labels(TypedDict):
    colour: str


class Point(NamedTuple):
    x: int


@dataclass
class Line:
    count: int


@dataclass
class Ship:
    order: int = 0
    address: Address | None = None
    labels: Labels | None = None
    point: Point | None = None
    lines: list[Line] = field(default_factory=list)
    either: Address | Line | None = None


@pytest.mark.parametrize(
    "stored",
    [
        '{"new":1}',
        '{"address":{"city":"Oslo","new":1}}',
        '{"labels":{"colour":"red","new":1}}',
        '{"point":[1,2]}',
        '{"lines":[{"count":1},{"count":1,"new":1}]}',
        '{"lines":[{"renamed":1}]}',
        '{"either":{"count":1,"new":1}}',
    ],
)
def test_a_field_that_this_code_does_not_know_is_reported_as_such(stored):
    with pytest.raises(UnknownField):
        Codec(Ship, None).decode(stored)


@pytest.mark.parametrize("stored", ['{"order":"many"}', '{"address":{}}', '{"point":[]}', "[1]", "{"])
def test_other_arguments_that_do_not_fit_are_merely_invalid(stored):
    with pytest.raises(InvalidJob) as refusal:
        Codec(Ship, None).decode(stored)
    assert refusal.type is InvalidJob


def test_a_model_that_ignores_extra_fields_still_reports_them():
    class Tags(TypedDict):
        __pydantic_config__ = ConfigDict(extra="ignore")
        colour: str

    class Lenient(BaseModel, extra="ignore"):
        tags: Tags | None = None

    for stored in ('{"new":1}', '{"tags":{"colour":"red","new":1}}'):
        with pytest.raises(UnknownField):
            Codec(Lenient, None).decode(stored)
