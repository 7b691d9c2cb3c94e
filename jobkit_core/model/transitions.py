"""How attempts, crashes and people change a job, as pure functions. `None` means that the change does not apply."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from jobkit_core.model import history, positions
from jobkit_core.model.failure import ErrorInfo
from jobkit_core.model.ids import digest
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
from jobkit_core.model.times import SECOND, readable

CRASHES_TO_FAIL = 5
CRASHES_TO_RUN_ALONE = CRASHES_TO_FAIL - 1  # this idles the worker's other slots, so only the last try does it
CRASHES_TO_ISOLATE = CRASHES_TO_RUN_ALONE - 1  # under a supervisor, which can give the job a process of its own
STALLS_TO_ISOLATE = 2
MANY_INTERRUPTIONS = 3  # in a row, after which a job is reported
LONGEST_UNSERVED_DELAY = 60 * SECOND
HOLDS_A_LINE = "h"  # the `cause` of a failed job that holds its line starts with it
WITH_ITS_BATCH = "Cancelled with its batch."  # retrying the batch retries the members that ended for this reason

_ENDS_WITH_AN_ATTEMPT = Notes(cancel=None, cancelled_by=None, started=False, overdue=False, limit=None)
_ENDS_WITH_A_WHOLE_ATTEMPT = _ENDS_WITH_AN_ATTEMPT | Notes(
    crashes=0, crashed_with=None, crashed_in_isolation=False, interruptions=0
)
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
    deadline: int | None = None  # when a suspended job stops waiting
    holds_limit: str | None = None  # the name of a limit that has no room during the delay


def _entered(job: Job, state: str, now: int) -> Job:
    moved = job.copy()
    moved.state = state
    moved.owner = moved.token = moved.blocked_on = moved.deadline = moved.cause = None
    if state in FINISHED:
        moved.finished_at = now
        moved.unique_key = None
    else:
        moved.finished_at = None
    has_dependants = bool(job.batch_id)
    if job.notes:
        notes = job.read_notes()
        has_dependants = has_dependants or bool(notes.get("watched"))
        if state not in FINISHED:
            moved.deadline = notes.get("expires_at")
        if (state == AWAITING and job.state == PROCESSING) or (state == CANCELLED and notes.get("calls")):
            moved.unsettled = True  # what its step waits for may have come meanwhile, or its children must stop
        if line := notes.get("line"):
            _follow_line(moved, line[0], line[3], now)
    if has_dependants and (state in FINISHED or job.state in FINISHED):
        moved.unsettled = True
    return moved


def _follow_line(moved: Job, order_key: str, failure_holds: bool, now: int) -> None:
    """Joining or leaving a line may give a job the turn, so either must be settled."""
    if moved.state in FINISHED:
        if moved.order_key and not (failure_holds and moved.state == FAILED):
            moved.order_key, moved.position, moved.unsettled = None, None, True
    elif moved.state != AWAITING:
        if moved.position is None:
            moved.order_key, moved.position, moved.unsettled = order_key, positions.next_place(now), True
        if moved.state == ENQUEUED and not positions.has_turn(moved.position):
            moved.blocked_on = order_key


def cause_of(job: Job) -> str:
    """The same for failed jobs of one name and type of error."""
    cause = digest(job.name, from_json(job.error)["type"] if job.error else None)
    return HOLDS_A_LINE + cause[1:] if job.order_key else cause


def move(job: Job, state: str, now: int, error: ErrorInfo | None = None, **details: Any) -> Job:
    """Enters `state` outside an attempt, with an entry in the history."""
    moved = _entered(job, state, now)
    moved.history = history.extended(job.history, state, now, {"error": error, **details})
    if error:
        moved.error = to_json(error).decode()
    if state == FAILED:
        moved.cause = cause_of(moved)
    return moved


def conclude(job: Job, started_at: int, outcome: Outcome, is_followed: bool = False) -> Job:
    """Stores an attempt's outcome. A cancel that was accepted while it ran has the last word.

    `is_followed` says that the next job of its line has the turn already, so a success need not pass it on.
    """
    state, reason, actor, keeps_key = outcome.state, outcome.reason, None, False
    if job.notes or outcome.notes:
        notes = job.read_notes()
        cleared = _ENDS_WITH_AN_ATTEMPT if outcome.interrupted else _ENDS_WITH_A_WHOLE_ATTEMPT
        if outcome.notes or "waits_for" in notes or not notes.keys().isdisjoint(cleared):
            job = job.noted(**Notes(waits_for=None) | (outcome.notes or {}) | cleared)
        else:
            job = job.copy()
        expires_at = job.read_notes().get("expires_at") if state in (SCHEDULED, ENQUEUED) else None
        if cancel := notes.get("cancel"):
            state, reason, actor = CANCELLED, cancel, notes.get("cancelled_by")
        elif expires_at and outcome.at + outcome.delay > expires_at:
            state, reason = CANCELLED, f"It expires at {readable(expires_at)}, before its next attempt could begin."
        keeps_key = notes.get("key_until") == "finished"
        if is_followed and state == SUCCEEDED:
            job.order_key = job.position = None
        elif job.position is not None:
            job.position = positions.with_turn_kept(job.position)
    moved = _entered(job, state, outcome.at)
    if not keeps_key:
        moved.unique_key = None
    moved.attempts += outcome.counts
    moved.result = outcome.result
    if state not in FINISHED:
        moved.run_at = outcome.at + outcome.delay
        moved.deadline = outcome.deadline or moved.deadline
    details: dict[str, Any] | None = None
    if outcome.error or reason or outcome.logs:
        details = {"error": outcome.error, "reason": reason, "actor": actor, "logs": outcome.logs}
    if outcome.error:
        moved.error = to_json(outcome.error).decode()
    elif state == SUCCEEDED:
        moved.error = None
    if state == FAILED:
        moved.cause = cause_of(moved)
    started = job.history + history.start_line(started_at, job.attempts + 1, job.owner)
    moved.history = history.extended(started, state, outcome.at, details)
    return moved


def put_back(job: Job, now: int, delay: int = 0, blocked_on: str | None = None) -> Job:
    """Gives up a claim that never started. It leaves no attempt and no history, unless the job has ended meanwhile."""
    if job.read_notes().get("cancel"):
        return cancel_as_asked(job, now)
    if expired := expire(job, now):
        return expired
    moved = reschedule(job, now + delay, now) if delay else _entered(job, ENQUEUED, now)
    moved.blocked_on = moved.blocked_on or blocked_on
    return moved


def reschedule(job: Job, run_at: int, now: int) -> Job:
    moved = _entered(job, SCHEDULED if run_at > now else ENQUEUED, now)
    moved.run_at = run_at
    return moved


def expire(job: Job, now: int) -> Job | None:
    """For a job that is not running."""
    expires_at = job.read_notes().get("expires_at")
    if not expires_at or now <= expires_at:
        return None
    return move(job, CANCELLED, now, reason=f"It expired at {readable(expires_at)}, before it could begin.")


def deadline_passed(job: Job, now: int) -> Job | None:
    """Cancels a job that has expired, or wakes one whose wait has timed out. A claimed job is left to its worker."""
    if job.deadline is None or now < job.deadline:
        return None
    if job.state != PROCESSING and job.read_notes().get("expires_at") == job.deadline:
        return expire(job, now + 1)
    if job.state == AWAITING:
        woken = move(job, ENQUEUED, now, reason="Its wait timed out.")
        woken.run_at = now
        return woken
    kept = job.copy()
    kept.deadline = None
    return kept


def unserved_delay(since: int, now: int) -> int:
    """How long a job is put back for by a worker that does not know its name, or one of its fields."""
    return min(max((now - since) // 2, SECOND), LONGEST_UNSERVED_DELAY)


def promote(job: Job, now: int) -> Job | None:
    """Makes a scheduled job due."""
    if job.state != SCHEDULED:
        return None
    return reschedule(job, min(job.run_at, now), now)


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
    job = job.noted(crashes=crashes, started=False, overdue=False)
    if not notes.get("key_until"):  # it may have started
        job.unique_key = None
    happened = f"Worker {job.owner} {'went silent' if crashed else 'shut down'} while it held the job."
    if notes.get("cancel"):  # no later attempt will show that this one was made
        job.history += history.start_line(job.started_at or now, job.attempts + 1, job.owner)
        return cancel_as_asked(job, now, f"{happened} ")
    if crashes >= CRASHES_TO_FAIL:
        return move(job, FAILED, now, _KEEPS_CRASHING)
    return move(job, ENQUEUED, now, reason=happened)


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


def cancel(job: Job, now: int, actor: str | None = None, reason: str = "Cancelled.") -> Job | None:
    """Cancels a waiting job, or a failed one that holds its line. A running job or an open batch is asked to stop."""
    if (job.state in FINISHED and not job.order_key) or job.read_notes().get("cancel"):
        return None
    if job.state != PROCESSING and not job.is_batch:
        return move(job, CANCELLED, now, reason=reason, actor=actor)
    asked = job.noted(cancel=reason, cancelled_by=actor)
    asked.unsettled = job.unsettled or job.is_batch
    return asked


def cancel_as_asked(job: Job, now: int, preface: str = "") -> Job:
    """Ends a job that `cancel` asked to stop, now that it has."""
    notes = job.read_notes()
    reason, actor = f"{preface}{notes.get('cancel')}", notes.get("cancelled_by")
    return move(job.noted(cancel=None, cancelled_by=None), CANCELLED, now, reason=reason, actor=actor)


def retry(job: Job, now: int, actor: str | None = None, reason: str = "Retried.") -> Job | None:
    """Runs a scheduled job now, or a failed or cancelled one afresh. Its parents still come first."""
    notes = job.read_notes()
    if job.state not in (SCHEDULED, FAILED, CANCELLED) or notes.get("ended_by_parent"):
        return None
    job = job.noted(expires_at=None, expires_after=None)
    if job.state != SCHEDULED:
        job = job.noted(attempts_before_retry=job.attempts, crashes=0, interruptions=0, unreadable_since=None)
        job.error = job.result = None
    waits = job.is_batch or bool(notes.get("conditions"))
    moved = move(job, AWAITING if waits else ENQUEUED, now, reason=reason, actor=actor)
    moved.run_at = now
    moved.unsettled = moved.unsettled or waits
    return moved
