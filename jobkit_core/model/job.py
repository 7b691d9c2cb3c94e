"""A job as stores keep it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypedDict, Unpack, cast

from pydantic_core import from_json, to_json


class State(StrEnum):
    """Where a job stands. A job that waits for its retry is `scheduled`."""

    SCHEDULED = "scheduled"
    AWAITING = "awaiting"
    ENQUEUED = "enqueued"
    PROCESSING = "processing"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        """Whether this is `succeeded`, `failed` or `cancelled`."""
        return self in FINISHED


# Stored jobs hold plain strings, which encode several times faster than enum members.
SCHEDULED, AWAITING, ENQUEUED, PROCESSING, SUCCEEDED, FAILED, CANCELLED = (state.value for state in State)
FINISHED = (SUCCEEDED, FAILED, CANCELLED)
UNFINISHED = (SCHEDULED, AWAITING, ENQUEUED, PROCESSING)

ANY_END = "finished"  # as the condition of a continuation

MIN_PRIORITY, MAX_PRIORITY = -100, 100
BATCH_NAME = "jobkit.batch"
READY = "-"  # in a wait key, in place of what blocks the job
SMALL_JOB = 2000  # characters. Limiting the number of such jobs bounds memory well enough
_SHORT_NOTES = 300


class Notes(TypedDict, total=False):
    """What few jobs need and no store looks up. A falsy value is the same as an absent one."""

    scheduled_for: int
    snoozes: int
    attempts_before_retry: int  # a retry by hand starts the count of retries afresh
    progress: tuple[float, str | None] | None
    checkpoint: str | None  # JSON
    overdue: bool  # past its timeout and still running
    cancel: str | None  # why a running job or open batch must stop
    cancelled_by: str | None  # who asked for that
    crashes: int  # how often its worker died under it
    started: bool  # stored before a start, once it has crashed
    crashed_with: list[str] | None  # the other jobs that were running in its last crash
    crashed_in_isolation: bool  # it killed a process of its own
    stalls: int  # how often its process was killed because native code held the interpreter lock
    interruptions: int  # shutdowns in a row that cut it short
    unreadable_since: int | None  # when a worker first found a field in it that it does not know
    conditions: dict[str, str] | None  # parent id to `on`, until the job is released
    ended_by_parent: bool  # failed or cancelled by a parent, so retrying that re-arms it
    watched: list[str] | bool  # the jobs that wait for this one, or True if they are many
    size: int  # a batch's members
    lost_member: int  # how many of a batch's members were deleted before they had succeeded
    line: tuple[str, str, str | None, bool]  # its `InOrder`: order key, name, key, and whether a failure holds the line
    limit: tuple[str, str | None] | None  # the name and key of the limit that blocked it since its last attempt
    waits_for: tuple[str, str] | None  # why it is suspended: the kind and detail of `JobInfo.waiting_for`
    key_until: str  # "started" or "finished". Without it, a unique key holds until the job is claimed
    debounce: int  # how long after its creation it is due at the latest, or -1 for no bound
    expires_at: int | None
    expires_after: int | None  # becomes `expires_at` when its parents have finished
    options: dict[str, Any]  # replace those of its type: `timeout` and `retries`
    waits_on: str | None  # with `waits_for`: the key of its sleep, its topic, or the batch of its children
    calls: dict[str, str]  # for each `call` step that may still be open, its key and the batch of its children
    caller: str  # on such a batch and on its members: the job whose step made them
    abandoned: bool  # on such a batch: it was cancelled with its caller, and runs again if that is retried
    failed_step: str | None  # the step in which its last attempt failed
    failed_call: str  # the key of the `call` whose `ChildFailed` failed it
    rewinds: list[int]  # for each `retry(from_step=)`, the number of the first step that it forgot
    exact_result: str | None  # of a child of `call`, where that is not `result`
    typed_result: bool  # the handler returned types that `result` holds only in their JSON form
    inexact_result: str | None  # why `result` is not quite what the handler returned


@dataclass(slots=True)
class Job:
    """One row. Instants are microseconds on the store's clock. Treat a job as a value: copy to change."""

    id: str
    version: int
    # Written by `Store.update`.
    state: str
    run_at: int
    started_at: int | None
    finished_at: int | None
    attempts: int  # those that ended and counted; a snooze, crash or shutdown does not
    owner: str | None
    token: str | None
    unsettled: bool  # its effect on other jobs, or theirs on it, is yet to be applied
    blocked_on: str | None  # the limit or line that keeps it from being claimed. Only an enqueued job has one
    unique_key: str | None
    order_key: str | None  # the line that it is in
    position: int | None  # in that line. See `model/positions.py`
    deadline: int | None  # when it expires, or its wait times out
    cause: str | None  # the same for jobs that failed alike. Only a failed job has one
    result: str | None  # JSON
    error: str | None  # JSON
    history: str
    notes: str | None  # JSON
    # Fixed at the insert.
    name: str
    queue: str
    priority: int
    created_at: int
    tenant: str | None
    correlation_id: str | None
    batch_id: str | None
    idempotency_key: str | None
    parents: str | None  # ids, separated by spaces
    headers: str | None  # JSON
    # Also written by `Store.replace_arguments`, as `headers` is.
    args: str  # JSON with secrets masked: what people see and search
    payload: str | None  # what the handler gets, where that is not `args`

    def copy(self) -> "Job":
        return _copy(self)

    @property
    def is_batch(self) -> bool:
        return self.name == BATCH_NAME

    @property
    def has_key(self) -> bool:
        return bool(self.unique_key or self.idempotency_key)

    @property
    def is_debounced(self) -> bool:
        return bool(self.notes and self.read_notes().get("debounce"))

    @property
    def wait_key(self) -> str:
        """Where it waits while it is enqueued. Jobs with one wait key are served oldest first."""
        return wait_key(self.blocked_on, self.queue, self.priority, self.tenant)

    @property
    def characters(self) -> int:
        """The length of the fields that can be long."""
        size = len(self.args) + len(self.history)
        if self.payload or self.result or self.error or self.headers or self.notes:
            size += sum(map(len, filter(None, (self.payload, self.result, self.error, self.headers, self.notes))))
        return size

    @property
    def parent_ids(self) -> list[str]:
        return self.parents.split() if self.parents else []

    def without_contents(self) -> "Job":
        """A copy without the long fields, for a reader that gathers many pages. It must never be written back."""
        job = self.copy()
        job.args = job.history = ""
        job.payload = job.headers = job.result = job.error = None
        return job.noted(checkpoint=None) if job.notes else job

    def read_notes(self) -> Notes:
        """Other callers may get the same object, so change it only through `noted`."""
        if not (text := self.notes):
            return {}
        return _short_notes(text) if len(text) < _SHORT_NOTES else cast(Notes, from_json(text))

    def read_headers(self) -> dict[str, Any]:
        return cast(dict[str, Any], from_json(self.headers)) if self.headers else {}

    def noted(self, **changes: Unpack[Notes]) -> "Job":
        notes = {key: value for key, value in {**self.read_notes(), **changes}.items() if value}
        changed = self.copy()
        changed.notes = to_json(notes).decode() if notes else None
        return changed


@lru_cache(2048)
def _short_notes(text: str) -> Notes:
    """An attempt reads its job's notes several times, and the jobs of one line or limit have the same."""
    return cast(Notes, from_json(text))


def wait_key(blocked_on: str | None, queue: str, priority: int, tenant: str | None) -> str:
    """Sorts by what blocks the job, then by queue, highest priority and tenant. A queue's name may hold any text."""
    return f"{blocked_on or READY}{len(queue):03d}{queue}{MAX_PRIORITY - priority:03d}{tenant or ''}"


FIELDS = tuple(field.name for field in fields(Job))
UPDATE_FIELDS = FIELDS[: FIELDS.index("name")]


def _getter(names: tuple[str, ...], into: str = "") -> Any:
    """Generated, as `dataclass` generates its methods. With `attrgetter`, a drain takes a twentieth longer."""
    return eval(f"lambda job: {into}(job.{', job.'.join(names)})")


_Values = Callable[[Job], tuple[Any, ...]]
all_values: _Values = _getter(FIELDS)
update_values: _Values = _getter(UPDATE_FIELDS)
fixed_values: _Values = _getter(FIELDS[len(UPDATE_FIELDS) :])
_copy: Callable[[Job], Job] = _getter(FIELDS, "Job")
