"""What a request may ask for, checked. Anything else is a 400."""

from dataclasses import replace
from http import HTTPStatus
from typing import Any, TypeVar, get_args

from wtforms import Form, IntegerField, StringField
from wtforms.validators import AnyOf, Length, NumberRange, Optional, Regexp

from jobkit_core.admin.actions import Action
from jobkit_core.admin.filters import query_for
from jobkit_core.dashboard.messages import Fields, HttpError
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import SCHEDULED, State
from jobkit_core.model.text import storable
from jobkit_core.stores import Query

FormT = TypeVar("FormT", bound=Form)

RETRIES = "retries"
VIEWS = (*(state.value for state in State), RETRIES)


def _trimmed(value: str | None) -> str:
    return (value or "").strip()


def _text(label: str) -> StringField:
    return StringField(label, [Length(max=1000, message="may have at most 1,000 characters")], [_trimmed])


def _choice(label: str, *choices: str) -> StringField:
    allowed = AnyOf(choices, f"must be one of {', '.join(filter(None, choices))}")
    return StringField(label, [allowed], [_trimmed, str.lower])


def _job_id(label: str) -> StringField:
    is_id = Regexp(r"([0-9a-f]{32})?\Z", message="must be a job's id")
    return StringField(label, [is_id], [_trimmed, lambda text: parse_id(text) or text])


def _whole_number(label: str, most: int) -> IntegerField:
    return IntegerField(label, [Optional(), NumberRange(1, most, "must be a whole number from 1 to %(max)s")])


class Cursor(Form):
    before = _job_id("before")


class JobFilter(Cursor):
    """Selects jobs, both for a list and for a change to all that match."""

    state = _choice("State", "", *VIEWS)
    q = _text("Text")
    name = _text("Job name")
    queue = _text("Queue")
    correlation_id = _text("Correlation id")
    error_type = _text("Error type")
    batch = _job_id("Batch")
    parent = _job_id("Parent")

    @property
    def given(self) -> dict[str, Any]:
        """The filters that are set, as the query of a link. The cursor is left out."""
        names = ("state", "q", "name", "queue", "correlation_id", "error_type", "batch", "parent")
        return {name: self[name].data for name in names if self[name].data}

    def query(self) -> Query:
        """A field that was left empty is no filter."""
        retries = self.state.data == RETRIES
        same_name = ("name", "queue", "correlation_id", "batch", "parent", "before")  # here and in `query_for`
        query = query_for(
            state=SCHEDULED if retries else self.state.data or None,
            text=self.q.data or None,
            **{name: self[name].data or None for name in same_name},
        )
        return replace(query, retried=retries, error_type=storable(self.error_type.data or "") or None)


class BulkChange(JobFilter):
    """`before`, `after`, `counted` and `counted_at` limit a confirmed change to the jobs that were counted for it."""

    action = _choice("action", *get_args(Action))
    scope = _choice("scope", "ticked", "matching")
    confirmed = _choice("confirmed", "", "yes")
    after = _job_id("after")
    counted = _whole_number("counted", 2**62)
    counted_at = _whole_number("counted_at", 2**62)


class GraphRange(Form):
    range = _choice("range", "", "live", "day", "week")


class PageNumber(Form):
    page = _whole_number("page", 1_000_000)


def checked(form_class: type[FormT], fields: Fields) -> FormT:
    form = form_class(fields)
    if not form.validate():
        field = next(field for field in form if field.errors)
        raise HttpError(HTTPStatus.BAD_REQUEST, f"{field.label.text} {field.errors[-1]}.")
    return form
