"""What its parents and members make of a job. Pure functions; `None` means no change."""

from collections.abc import Mapping

from jobkit_core.model.failure import ErrorInfo
from jobkit_core.model.job import ANY_END, AWAITING, CANCELLED, ENQUEUED, FAILED, FINISHED, SCHEDULED, SUCCEEDED, Job
from jobkit_core.model.transitions import move


def follows_parents(job: Job) -> bool:
    return job.state == AWAITING or (job.state in FINISHED and job.read_notes().get("blocked", False))


def is_met(condition: str, parent: Job) -> bool:
    return parent.state == condition or (condition == ANY_END and parent.state in FINISHED)


def held_by(job: Job, parents: Mapping[str, Job]) -> tuple[str, str] | None:
    """The state that its parents hold the job in, and why. `None` once every condition is met."""
    holds: dict[str, str] = {}
    for parent_id, condition in (job.read_notes().get("conditions") or {}).items():
        parent = parents.get(parent_id)
        if parent is None:
            holds[CANCELLED] = f"Its parent {parent_id} was deleted."
        elif parent.state not in FINISHED:
            holds[AWAITING] = f"Its parent {parent_id} will run again."
        elif parent.state == FAILED and condition == SUCCEEDED:
            holds[FAILED] = f"Its parent {parent_id} failed. Retrying that job re-arms this one."
        elif not is_met(condition, parent):
            holds[CANCELLED] = f"It runs if {parent_id} has {condition}, but that job ended as {parent.state}."
    return next(((state, holds[state]) for state in (FAILED, CANCELLED, AWAITING) if state in holds), None)


def hold(job: Job, state: str, reason: str, now: int) -> Job | None:
    if state == job.state:
        return None
    job = job.noted(blocked=state in FINISHED)
    job.error = None
    if state == FAILED:
        return _to_review(move(job, FAILED, now, ErrorInfo("ParentFailed", reason)))
    return _to_review(move(job, state, now, reason=reason))


def release(job: Job, now: int) -> Job:
    freed = job.noted(conditions=None, blocked=False)
    freed.error = None
    if job.is_batch:
        return _to_review(freed if job.state == AWAITING else move(freed, AWAITING, now))
    freed.unsettled = job.unsettled and job.state != AWAITING
    freed.run_at = max(job.run_at, now)
    return move(freed, SCHEDULED if job.run_at > now else ENQUEUED, now)


def follow_members(batch: Job, members: str, now: int) -> Job | None:
    """`members` is `AWAITING` while any is unfinished, then `SUCCEEDED` if all are, and else `FAILED`."""
    notes = batch.read_notes()
    if members == SUCCEEDED and notes.get("lost_member"):
        members = FAILED
    if members != AWAITING and (reason := notes.get("cancel")):
        return _to_review(move(batch.noted(cancel=None), CANCELLED, now, reason=reason))
    if members == batch.state or (batch.state == CANCELLED and members != AWAITING):
        return None
    batch = batch.copy()
    batch.error = None
    error = ErrorInfo("MembersFailed", "Not every member succeeded.") if members == FAILED else None
    return _to_review(move(batch, members, now, error))


def _to_review(job: Job) -> Job:
    """The verdict rests on reads that may be stale when it lands, so it is checked once more afterwards."""
    job.unsettled = True
    return job
