"""Which jobs an action changes: those it can help, the members it reaches through a batch, and what was confirmed."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal, NamedTuple

from jobkit_core.model import history
from jobkit_core.model.job import (
    AWAITING,
    CANCELLED,
    ENQUEUED,
    FAILED,
    FINISHED,
    PROCESSING,
    SCHEDULED,
    SUCCEEDED,
    UNFINISHED,
    Job,
)
from jobkit_core.model.times import to_datetime
from jobkit_core.model.transitions import WITH_ITS_BATCH
from jobkit_core.stores import Query, Store
from jobkit_core.workflows.settling import MAY_FOLLOW_PARENTS

Action = Literal["retry", "run", "cancel", "delete"]
"""`run` starts a scheduled job early. `retry` does so too, but only for a caller who names the job or its state."""

APPLIES_TO: dict[Action, tuple[str, ...]] = {
    "retry": (FAILED, CANCELLED),
    "run": (SCHEDULED,),
    "cancel": UNFINISHED,
    "delete": (SCHEDULED, AWAITING, ENQUEUED, *FINISHED),
}
_WAITING = {SCHEDULED, ENQUEUED}
_EXAMPLES = 5


def can(store: Store, action: Action, job: Job) -> bool:
    """Whether the action would change the job, or a member of it."""
    notes = job.read_notes()
    if action == "delete":
        return not _is_running(store, job)
    if action == "cancel":
        return (job.state in UNFINISHED or bool(job.order_key)) and not notes.get("cancel")
    if action == "run":
        return job.state == SCHEDULED
    if not job.is_batch:
        return job.state in (SCHEDULED, FAILED, CANCELLED) and not notes.get("ended_by_parent")
    was_cancelled_itself = job.state == CANCELLED and not notes.get("ended_by_parent")
    return was_cancelled_itself or any(members(store, action, job))


def only_passes_on(action: Action, job: Job) -> bool:
    """Retrying an open batch changes its failed members, and not the batch."""
    return action == "retry" and job.state == AWAITING


def reached(store: Store, action: Action, job: Job) -> Iterator[list[Job]]:
    """Pages of the other jobs that an action on this one changes: its members, or for a cancel its steps' children."""
    yield from members(store, action, job)
    calls = _calls(job) if action == "cancel" else ()
    for batch in store.get(calls) if calls else ():
        if can(store, action, batch):
            yield from members(store, action, batch)
            yield [batch]


def members(store: Store, action: Action, batch: Job) -> Iterator[list[Job]]:
    """Pages of the jobs that an action on a batch also changes. An inner batch's members come before it.

    A retry takes failed members. If the batch was cancelled, it also takes those that were cancelled with it.
    """
    if not (batch.is_batch and (states := _states_reached(action, batch))):
        return
    if action == "retry":  # an inner batch that is still open may have failed members too
        for inner in _inner_batches(store, batch, (AWAITING,)):
            yield from members(store, action, inner)
    for page in store.pages(Query(batch_id=batch.id, states=states)):
        taken = [job for job in page if is_reached(action, job, batch) and can(store, action, job)]
        for job in taken:
            yield from reached(store, action, job)
        if taken:
            yield taken


def holder_of(job: Job) -> str | None:
    """The job whose actions may reach this one: its batch, or for the batch of a step's children, their caller."""
    return job.batch_id or job.read_notes().get("caller")


def is_reached(action: Action, member: Job, holder: Job | None) -> bool:
    """Whether an action on the job that `holder_of` names is meant for this one too."""
    if holder and not holder.is_batch:
        return action == "cancel" and member.id in _calls(holder)
    if holder is None or member.state not in _states_reached(action, holder):
        return False
    if action == "retry" and member.state == CANCELLED:
        return (history.parse(member.history)[-1].reason or "").endswith(WITH_ITS_BATCH)
    return True


def _calls(job: Job) -> Collection[str]:
    """The batches of the children that the job may still wait for."""
    return (job.read_notes().get("calls") or {}).values()


def _states_reached(action: Action, batch: Job) -> tuple[str, ...]:
    if action == "retry":
        return (
            () if batch.read_notes().get("cancel") else (FAILED, CANCELLED) if batch.state == CANCELLED else (FAILED,)
        )
    return () if action == "run" else APPLIES_TO[action]


def _is_running(store: Store, job: Job) -> bool:
    if not job.is_batch or job.state == SUCCEEDED:
        return job.state == PROCESSING
    if store.count(Query(batch_id=job.id, states=(PROCESSING,)), cap=1):
        return True
    return any(_is_running(store, inner) for inner in _inner_batches(store, job, MAY_FOLLOW_PARENTS))


def _inner_batches(store: Store, batch: Job, states: tuple[str, ...]) -> Iterator[Job]:
    for page in store.pages(Query(batch_id=batch.id, name=batch.name, states=states)):
        yield from page


@dataclass(slots=True)
class Preview:
    """What an action would change. `by_state` counts every such job once, also those that `reached` yields."""

    by_state: Counter[str] = field(default_factory=Counter)
    members: int = 0  # those that are counted only because their batch was chosen
    called: int = 0  # the same, for the children of a cancelled job's steps
    abandoned: int = 0  # jobs that stay, and are cancelled because the job whose step called them is deleted
    skipped: int = 0  # chosen jobs that the action cannot change
    failed_batches: int = 0  # batches that stay, and can never succeed once these members are deleted
    examples: list[Job] = field(default_factory=list)  # at least one of each state that was chosen
    newest_id: str | None = None
    stopped_at: str | None = None  # if time ran out, older jobs than this id were not looked at

    @property
    def total(self) -> int:
        return self.by_state.total()


def preview(store: Store, action: Action, pages: Iterable[tuple[list[Job], str | None]], seconds: float) -> Preview:
    """Each page of chosen jobs comes with the id before which the next begins, or `None` if it is the last."""
    found, deadline = Preview(), time.monotonic() + seconds
    chosen_members: set[str] = set()
    reached_members: set[str] = set()
    called: set[str] = set()
    abandoned: set[str] = set()
    batches: set[str] = set()
    incomplete: set[str] = set()

    def count(job: Job) -> None:
        if not (job.id in chosen_members or job.id in reached_members or only_passes_on(action, job)):
            found.by_state[job.state] += 1
        if job.is_batch:
            batches.add(job.id)
        elif action == "delete" and job.state in UNFINISHED:  # it is cancelled first
            abandoned.update(each.id for page in reached(store, "cancel", job) for each in page)
        if job.batch_id and job.state != SUCCEEDED:
            incomplete.add(job.batch_id)

    for page, resume in pages:
        for job in page:
            if not can(store, action, job):
                found.skipped += 1
                continue
            found.newest_id = found.newest_id or job.id
            if len(found.examples) < _EXAMPLES or all(each.state != job.state for each in found.examples):
                found.examples.append(job)
            count(job)
            if holder_of(job):
                chosen_members.add(job.id)
            for member in chain.from_iterable(reached(store, action, job)):
                count(member)
                reached_members.add(member.id)
                if action == "cancel" and member.read_notes().get("caller"):
                    called.add(member.id)
        if resume and time.monotonic() > deadline:
            found.stopped_at = resume
            break
    found.members = len(reached_members - chosen_members - called)
    found.called = len(called - chosen_members)
    found.abandoned = len(abandoned - chosen_members - reached_members)
    found.failed_batches = len(incomplete - batches) if action == "delete" else 0
    return found


class Confirmed(NamedTuple):
    """What a person agreed to change: at most so many `jobs`, of those that matched at `counted_at`."""

    jobs: int
    counted_at: int


def as_shown(jobs: Sequence[Job], query: Query, instant: int) -> list[Job]:
    """Of jobs that match now, those that also matched at an earlier instant. In doubt, a job is left out."""
    return [job for job in jobs if _matched_at(job, query, instant)]


def _matched_at(job: Job, query: Query, instant: int) -> bool:
    if job.state in FINISHED:
        return (job.finished_at or 0) <= instant
    entries = history.parse(job.history)
    earlier = [entry.state.value for entry in entries if entry.at <= to_datetime(instant)]
    later = entries[len(earlier) :]
    # Becoming due and being claimed leave no history.
    entered_at = {ENQUEUED: job.run_at, PROCESSING: job.started_at}.get(job.state) or 0
    if not later and entered_at <= instant:
        return True
    if not earlier or earlier[-1] in FINISHED:
        return False
    if any(entry.error for entry in later) and not query.matches(replace(job, error=None)):
        return False
    possible_states = _WAITING if earlier[-1] in _WAITING else {earlier[-1]}
    return possible_states.issubset(query.every_state)
