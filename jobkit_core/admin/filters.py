"""Turns a caller's filters into a store query."""

from collections.abc import Iterable
from uuid import UUID

from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import State
from jobkit_core.model.text import storable
from jobkit_core.stores import Query

_NO_JOB = "0" * 32
_MOST_TEXT = 1000


def query_for(
    *,
    state: object = None,
    name: object = None,
    queue: object = None,
    batch: object = None,
    parent: object = None,
    correlation_id: object = None,
    text: object = None,
    before: object = None,
) -> Query:
    """Only `None` is no filter. A blank one is refused, since the caller may go on to delete whatever matches."""
    cursor = parse_id(before) if before else None
    if before and not cursor:
        raise InvalidJob(f"before must be the id of the last job seen, not {before!r:.80}.")
    needle = _text(text, "text", "the text to look for").strip()
    if len(needle) > _MOST_TEXT:
        raise InvalidJob(f"text may have at most {_MOST_TEXT:,} characters.")
    return Query(
        states=() if state is None else _states(state),
        name=storable(_text(name, "name", "the job's stored name, as in name='SendEmail'")).strip() or None,
        queue=storable(_text(queue, "queue", "a queue's name")).strip() or None,
        batch_id=_related(batch, "batch"),
        parent_id=_related(parent, "parent"),
        correlation_id=storable(_text(correlation_id, "correlation_id", "text")) or None,
        # NUL is escaped in stored JSON, so it can be searched for.
        text=needle.encode(errors="replace").decode() or None,
        before=cursor,
    )


def job_id_of(value: object, what: str = "id") -> str | None:
    """The id that a caller gave, or `None` if no job can have it. An object such as a `JobInfo` is refused."""
    if value is not None and not isinstance(value, str | UUID):
        raise InvalidJob(f"{what} must be a job's id, such as job.id or batch.id, not {value!r:.80}.")
    return parse_id(value)


def _text(value: object, option: str, meant: str) -> str:
    """Empty only for `None`."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidJob(f"{option} must be {meant}, not {value!r:.80}.")
    text = str.__str__(value) if isinstance(value, str) else str(value)  # a string enum's value, not its member
    if not text.strip():
        raise InvalidJob(f"{option} is blank. To match every job, leave it out or pass None.")
    return text


def _related(value: object, option: str) -> str | None:
    return (job_id_of(value, option) or _NO_JOB) if _text(value, option, "an id, such as batch.id") else None


def _states(given: object) -> tuple[str, ...]:
    states = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not states:
        raise InvalidJob("state is empty. To match every job, leave it out or pass None.")
    try:
        return tuple(dict.fromkeys(State(str(state).strip().lower()).value for state in states))
    except ValueError:
        raise InvalidJob(f"state must be one of {', '.join(State)}, not {given!r:.80}.") from None
