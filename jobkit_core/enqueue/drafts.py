"""A job between `enqueue` and the store: checked and encoded, but not yet given a time."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from jobkit_core.api.options import check_priority
from jobkit_core.model import history, ids
from jobkit_core.model.errors import InvalidJob, JobNotFound
from jobkit_core.model.job import ANY_END, AWAITING, BATCH_NAME, ENQUEUED, FAILED, SCHEDULED, SUCCEEDED, Job, Notes
from jobkit_core.model.text import label, queue_name
from jobkit_core.model.times import from_datetime, micros, seconds
from jobkit_core.registry import JobType
from jobkit_core.serialization.json_values import exact_json

MAX_HEADER_BYTES = 64 * 1024
MAX_PARENTS = 1000


class UnknownParent(JobNotFound, InvalidJob):
    """`after` names a job that is not stored."""


@dataclass(slots=True)
class DraftOptions:
    """The options of one enqueue, checked."""

    tenant: str | None = None
    correlation_id: str | None = None
    delay: int = 0
    at: int | None = None
    queue: str | None = None
    priority: int | None = None
    headers: str | None = None
    conditions: dict[str, str] | None = None  # each parent's id, and the state that it must end in
    unique_key: str | None = None
    idempotency_key: str | None = None
    batch_id: str | None = None

    def stored_unique_key(self, name: str) -> str | None:
        return self.unique_key and ids.digest("unique", name, self.tenant, self.unique_key)

    def stored_idempotency_key(self, name: str) -> str | None:
        return self.idempotency_key and ids.digest("idempotent", name, self.tenant, self.idempotency_key)


def check_options(
    tenant: str | None,
    inherited_correlation_id: str | None,
    /,
    *,
    delay: object = None,
    at: object = None,
    queue: object = None,
    priority: object = None,
    correlation_id: object = None,
    headers: object = None,
    after: object = None,
    on: object = None,
    unique_key: object = None,
    idempotency_key: object = None,
) -> DraftOptions:
    if delay is not None and at is not None:
        raise InvalidJob("Give either delay or at, not both.")
    return DraftOptions(
        tenant,
        inherited_correlation_id if correlation_id in (None, "") else label(correlation_id, "correlation_id"),
        0 if delay is None else micros(seconds(delay, "delay")),
        None if at is None else from_datetime(at, "at"),
        None if queue is None else queue_name(queue),
        None if priority is None else check_priority(priority),
        None if headers is None else check_headers(headers),
        None if after is None and on is None else _conditions(after, on),
        None if unique_key is None else label(unique_key, "unique_key"),
        None if idempotency_key is None else label(idempotency_key, "idempotency_key"),
    )


def check_headers(headers: object) -> str | None:
    if not isinstance(headers, Mapping):
        raise InvalidJob(f"headers must be a dict, not {type(headers).__name__}.")
    return exact_json(dict(headers), "headers", MAX_HEADER_BYTES) if headers else None


def _conditions(after: object, on: object) -> dict[str, str] | None:
    condition = SUCCEEDED if on is None else str(on).strip().lower()
    if condition not in (SUCCEEDED, FAILED, ANY_END):
        raise InvalidJob(f'on must be "succeeded", "failed" or "finished", not {on!r}.')
    if after is None:
        if condition != SUCCEEDED:
            raise InvalidJob(f"on={condition!r} needs after=, the id of the job to follow.")
        return None
    conditions = {}
    for parent in after if isinstance(after, Iterable) and not isinstance(after, str) else [after]:
        if not (parent_id := ids.parse_id(parent)):
            raise UnknownParent(
                f"after names {reprlib.repr(parent)}, which is not a job id. Pass what enqueue returned."
            )
        conditions[parent_id] = condition
        if len(conditions) > MAX_PARENTS:
            raise InvalidJob(f"after takes at most {MAX_PARENTS:,} ids. Put the jobs in a batch, and follow that.")
    return conditions or None


@dataclass(slots=True)
class Draft:
    id: str
    job_type: JobType
    record: Any
    args: str
    payload: str | None
    options: DraftOptions
    size: int = 0  # a batch's members

    @property
    def queue(self) -> str:
        return self.options.queue or self.job_type.options.queue

    @property
    def priority(self) -> int:
        return self.job_type.options.priority if self.options.priority is None else self.options.priority

    def job(self, now: int) -> Job:
        options, name = self.options, self.job_type.options.name
        due = now + options.delay if options.at is None else options.at
        waits = bool(options.conditions) or name == BATCH_NAME
        state = AWAITING if waits else SCHEDULED if due > now else ENQUEUED
        notes: Notes = {}
        if due != now:
            notes["scheduled_for"] = due
        if options.conditions:
            notes["conditions"] = options.conditions
        if self.size:
            notes["size"] = self.size
        # Positional, since this runs for every job and keywords would double its cost.
        return Job(
            self.id,
            1,  # version
            state,
            due if due > now else now,  # run_at
            None,  # started_at
            None,  # finished_at
            0,  # attempts
            None,  # owner
            None,  # token
            waits and (bool(options.conditions) or not self.size),  # unsettled; a batch waits for a member to end
            None,  # parked_on
            options.unique_key and options.stored_unique_key(name),
            None,  # result
            None,  # error
            history.extended("", state, now),
            to_json(notes).decode() if notes else None,
            name,
            self.queue,
            self.priority,
            now,  # created_at
            options.tenant,
            options.correlation_id,
            options.batch_id,
            options.idempotency_key and options.stored_idempotency_key(name),
            " ".join(options.conditions) if options.conditions else None,
            options.headers,
            self.args,
            self.payload,
        )
