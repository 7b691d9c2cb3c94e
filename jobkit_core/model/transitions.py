"""How attempts, crashes and people change a job, as pure functions. `None` means that the change does not apply."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from jobkit_core.model import history
from jobkit_core.model.failure import ErrorInfo
from jobkit_core.model.job import (
    AWAITING,
    CANCELLED,
    ENQUEUED,
    FAILED,
    FINISHED,
    PROCESSING,
    SCHEDULED,
    SUCCEEDED,
    Job,
    Notes,
)
from jobkit_core.model.times import SECOND

CRASHES_TO_FAIL = 5
CRASHES_TO_RUN_ALONE = CRASHES_TO_FAIL - 1  # this idles the worker's other slots, so only the last try does it
CRASHES_TO_ISOLATE = CRASHES_TO_RUN_ALONE - 1  # under a supervisor, which can give the job a process of its own
STALLS_TO_ISOLATE = 2
MANY_INTERRUPTIONS = 3  # in a row, after which a job is reported
LONGEST_UNSERVED_DELAY = 60 * SECOND

_KEEPS_CRASHING = ErrorInfo(
    "WorkerCrashed",
    f"The worker's process died {CRASHES_TO_FAIL} times while it ran this job, the last time with no other job "
    "beside it. Look for an exit, a crash in native code or a lack of memory.",
)


@dataclass(slots=True)
class Outcome:
    """How a started attempt ended."""

    state: str
    at: int
    result: str | None = None
    error: ErrorInfo | None = None
    delay: int = 0
    reason: str | None = None
    counts: bool = True
    interrupted: bool = False  # by a shutdown or a crash, so the job is not cleared of suspicion
    notes: Notes | None = None
    logs: list[str] | None = None
    stored: tuple[Job, Job] | None = None  # the job before and after, if `complete_in` has committed this outcome


def _entered(job: Job, state: str, now: int) -> Job:
    moved = job.copy()
    moved.state = state
    moved.owner = moved.token = moved.parked_on = None
    if state in FINISHED:
        moved.finished_at = now
        moved.unique_key = None
    else:
        moved.finished_at = None
    has_dependants = job.batch_id or (job.notes and job.read_notes().get("watched"))
    if has_dependants and (state in FINISHED or job.state in FINISHED):
        moved.unsettled = True
    return moved


def move(job: Job, state: str, now: int, error: ErrorInfo | None = None, **details: Any) -> Job:
    """Enters `state` outside an attempt, with an entry in the history."""
    moved = _entered(job, state, now)
    moved.history = history.extended(job.history, state, now, {"error": error, **details})
    if error:
        moved.error = to_json(error).decode()
    return moved


def conclude(job: Job, started_at: int, outcome: Outcome) -> Job:
    """Stores an attempt's outcome. A cancel that was accepted while it ran has the last word."""
    state, reason = outcome.state, outcome.reason
    if job.notes or outcome.notes:
        if cancel := job.read_notes().get("cancel"):
            state, reason = CANCELLED, cancel
        job = job.noted(**outcome.notes or Notes()).noted(cancel=None, started=False, overdue=False)
        if not outcome.interrupted:
            job = job.noted(crashes=0, crashed_with=None, crashed_in_isolation=False, interruptions=0)
    moved = _entered(job, state, outcome.at)
    moved.unique_key = None
    moved.attempts += outcome.counts
    moved.result = outcome.result
    if state not in FINISHED:
        moved.run_at = outcome.at + outcome.delay
    details: dict[str, Any] | None = None
    if outcome.error or reason or outcome.logs:
        details = {"error": outcome.error, "reason": reason, "logs": outcome.logs}
    if outcome.error:
        moved.error = to_json(outcome.error).decode()
    elif state == SUCCEEDED:
        moved.error = None
    started = job.history + history.start_line(started_at, job.attempts + 1, job.owner)
    moved.history = history.extended(started, state, outcome.at, details)
    return moved


def put_back(job: Job, now: int, delay: int = 0, blocked_on: str | None = None) -> Job:
    """Gives up a claim that never started. It leaves no attempt and no history."""
    if cancel := job.read_notes().get("cancel"):
        return move(job.noted(cancel=None), CANCELLED, now, reason=cancel)
    moved = _entered(job, SCHEDULED if delay else ENQUEUED, now)
    if delay:
        moved.run_at = now + delay
        moved.parked_on = blocked_on
    return moved


def unserved_delay(since: int, now: int) -> int:
    """How long a job is put back for by a worker that does not know its name, or one of its fields."""
    return min(max((now - since) // 2, SECOND), LONGEST_UNSERVED_DELAY)


def promote(job: Job, now: int) -> Job | None:
    """Makes a scheduled job due."""
    if job.state != SCHEDULED:
        return None
    moved = _entered(job, ENQUEUED, now)
    # A job that waited for a limit goes back to its place in the line.
    moved.run_at = job.created_at if job.parked_on else min(job.run_at, now)
    return moved


def rescue(job: Job, now: int, *, crashed: bool, running: Collection[str] = ()) -> Job:
    """Takes a job from a worker that is gone. No retry is used. `running` are the suspects that it had started.

    Starts are not stored at first, so one crash makes suspects of all that the worker held. A suspect's
    start is stored, and only a stored start adds a crash. Its last chance is to run alone.
    """
    notes = job.read_notes()
    crashes = notes.get("crashes", 0)
    if not crashed:
        job = job.noted(interruptions=notes.get("interruptions", 0) + 1)
    elif not crashes or notes.get("started"):
        crashes += 1
        if crashes == CRASHES_TO_RUN_ALONE:
            job = job.noted(crashed_with=[each for each in running if each != job.id])
    job = job.noted(crashes=crashes, started=False, overdue=False, cancel=None)
    if cancel := notes.get("cancel"):
        return move(job, CANCELLED, now, reason=cancel)
    if crashes >= CRASHES_TO_FAIL:
        return move(job, FAILED, now, _KEEPS_CRASHING)
    happened = "went silent" if crashed else "shut down"
    return move(job, ENQUEUED, now, reason=f"Worker {job.owner} {happened} while it held the job.")


def acquit(job: Job) -> Job | None:
    """Another job was found to cause the crashes that this one shared, so it need not run alone."""
    notes = job.read_notes()
    if job.state in FINISHED or notes.get("crashes") != CRASHES_TO_RUN_ALONE:
        return None
    return job.noted(crashes=CRASHES_TO_RUN_ALONE - 1, crashed_with=None)


def after_crashing_in_isolation(job: Job, now: int, cause: str) -> Outcome:
    """For a suspect that was given a process of its own, and killed it."""
    crashes = job.read_notes().get("crashes", 0) + 1
    notes = Notes(crashes=crashes, crashed_in_isolation=True)
    if crashes >= CRASHES_TO_FAIL:
        return Outcome(FAILED, now, error=_KEEPS_CRASHING, counts=False, interrupted=True, notes=notes)
    return Outcome(ENQUEUED, now, reason=cause, counts=False, interrupted=True, notes=notes)


def after_stall(job: Job, owner: str, overdue: Collection[str]) -> Job | None:
    """For the jobs of a process that was killed in a stall. `overdue` are those that were past their timeout.

    Nothing tells which thread held the interpreter lock. So if several were overdue, each is retried in isolation.
    """
    if job.owner != owner:
        return None
    if job.id not in overdue:
        return job.noted(stalls=job.read_notes().get("stalls", 0) + 1)
    return job.noted(stalls=STALLS_TO_ISOLATE, overdue=len(overdue) == 1)


def needs_own_process(job: Job) -> bool:
    """Whether it is suspected of crashing or stalling the process that it shares with other jobs."""
    notes = job.read_notes()
    return (
        notes.get("crashed_in_isolation", False)
        or notes.get("crashes", 0) >= CRASHES_TO_ISOLATE
        or notes.get("stalls", 0) >= STALLS_TO_ISOLATE
    )


def cancel(job: Job, now: int, actor: str | None = None) -> Job | None:
    """Cancels a waiting job. A running job or an open batch is asked to stop, and ends when it has."""
    if job.state in FINISHED or job.read_notes().get("cancel"):
        return None
    if job.state != PROCESSING and not job.is_batch:
        return move(job, CANCELLED, now, reason="Cancelled.", actor=actor)
    asked = job.noted(cancel=f"Cancelled by {actor}." if actor else "Cancelled.")
    asked.unsettled = job.unsettled or job.is_batch
    return asked


def retry(job: Job, now: int, actor: str | None = None) -> Job | None:
    """Runs a scheduled job now, or a failed or cancelled one afresh. Its parents still come first."""
    notes = job.read_notes()
    if job.state not in (SCHEDULED, FAILED, CANCELLED) or notes.get("blocked"):
        return None
    if job.state != SCHEDULED:
        job = job.noted(attempts_before_retry=job.attempts, crashes=0, interruptions=0, unreadable_since=None)
        job.error = job.result = None
    waits = job.is_batch or bool(notes.get("conditions"))
    moved = move(job, AWAITING if waits else ENQUEUED, now, reason="Retried.", actor=actor)
    moved.run_at = now
    moved.unsettled = moved.unsettled or waits
    return moved
