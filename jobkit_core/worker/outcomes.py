"""From how an attempt ended to the state that its job goes to."""

import logging
from collections.abc import Sequence

from jobkit_core.model import retries
from jobkit_core.model.errors import Abort, InvalidJob, JobCancelled, JobTimeout, Snooze
from jobkit_core.model.failure import ErrorInfo, describe
from jobkit_core.model.filters import Filter, StateChangingEvent
from jobkit_core.model.job import CANCELLED, ENQUEUED, FAILED, FINISHED, SCHEDULED, SUCCEEDED, Job, Notes, State
from jobkit_core.model.json_values import lenient_json
from jobkit_core.model.times import SECOND, micros, seconds
from jobkit_core.model.transitions import Outcome
from jobkit_core.worker.attempt import Attempt, Stop
from jobkit_core.worker.context import AttemptContext

log = logging.getLogger("jobkit")


def interruption(attempt: Attempt, reason: Stop, raised: BaseException | None) -> Exception:
    """What an attempt that was told to stop ends with, whatever its handler did about it."""
    error: Exception = JobCancelled(reason.value)
    if reason is Stop.TIMEOUT:
        error = JobTimeout(f"The attempt ran past its timeout of {attempt.plan.definition.options.timeout:g} s.")
    error.__cause__ = raised
    return error


def overran(attempt: Attempt, raised: BaseException | None) -> str | None:
    """The note for an attempt that was told to stop, never noticed, and ended as its handler meant it to."""
    if attempt.saw_stop or not isinstance(raised, Abort | Snooze | None):
        return None
    if attempt.stop_reason is Stop.TIMEOUT:
        return f"It overran its timeout of {attempt.plan.definition.options.timeout:g} s, and finished."
    return "It overran the shutdown's grace, and finished." if attempt.stop_reason is Stop.SHUTDOWN else None


def outcome_of(attempt: Attempt, now: int) -> Outcome:
    if attempt.error is None:
        outcome = Outcome(SUCCEEDED, now, None if attempt.result is None else lenient_json(attempt.result))
        outcome.reason = attempt.note
    else:
        outcome = _after_error(attempt, attempt.error, now)
    if attempt.notes:
        outcome.notes = {**attempt.notes, **(outcome.notes or {})}
    if attempt.logs:
        outcome.logs = list(attempt.logs)
    return outcome


def _after_error(attempt: Attempt, error: BaseException, now: int) -> Outcome:
    if isinstance(error, JobCancelled) and attempt.stop_reason is Stop.CANCEL:
        return Outcome(CANCELLED, now)
    if isinstance(error, JobCancelled) and attempt.stop_reason in (Stop.SHUTDOWN, Stop.LOST):
        return _after_interruption(attempt, error, now)
    if isinstance(error, Snooze):
        try:
            delay = micros(seconds(error.delay, "Snooze's delay"))
        except InvalidJob as invalid:
            attempt.error = invalid
            return _after_error(attempt, invalid, now)
        snoozes = attempt.job.read_notes().get("snoozes", 0) + 1
        state = SCHEDULED if delay else ENQUEUED
        return Outcome(state, now, delay=delay, reason="Snoozed.", counts=False, notes={"snoozes": snoozes})
    return retries.after_failure(attempt.job, attempt.plan.definition.options, error, now)


def _after_interruption(attempt: Attempt, error: JobCancelled, now: int) -> Outcome:
    reason = str(error)
    if isinstance(cause := error.__cause__, Exception) and not isinstance(cause, JobCancelled):
        raised = describe(cause)
        reason += f" The attempt ended with {raised.type}: {raised.message}"
    notes = Notes(interruptions=attempt.job.read_notes().get("interruptions", 0) + 1)
    return Outcome(ENQUEUED, now, reason=reason, counts=False, interrupted=True, notes=notes)


def let_filters_decide(ctx: AttemptContext, outcome: Outcome, filters: Sequence[Filter]) -> None:
    attempt = ctx.current
    for each in filters:
        delay = None if outcome.state in FINISHED else outcome.delay / SECOND
        event = StateChangingEvent(ctx.id, attempt.record, ctx.headers, ctx, State(outcome.state), delay, attempt.error)
        try:
            each.on_state_changing(event)
            if (event.state, event.delay) != (outcome.state, delay):
                _replace_state(outcome, event, type(each).__name__)
        except BaseException:
            log.exception("%s.on_state_changing failed, so job %s keeps its outcome", type(each).__name__, ctx.id)


def _replace_state(outcome: Outcome, event: StateChangingEvent, by: str) -> None:
    state = str(event.state).strip().lower()
    if state not in (*FINISHED, SCHEDULED, ENQUEUED):
        raise InvalidJob(f"An attempt cannot end as {event.state!r}. Use a finished state, scheduled or enqueued.")
    outcome.delay = micros(seconds(event.delay or 0, "delay")) if state == SCHEDULED or state == outcome.state else 0
    outcome.state = state if state in FINISHED else SCHEDULED if outcome.delay else ENQUEUED
    outcome.reason = f"Set by {by}."
    if state == FAILED:
        outcome.error = outcome.error or ErrorInfo("FailedByFilter", f"{by} failed the job.")
    elif state == SUCCEEDED:
        outcome.error = None


def is_failure(attempt: Attempt) -> bool:
    return bool(attempt.error and attempt.outcome and attempt.outcome.error)


def log_crash(job: Job, outcome: Outcome) -> None:
    if error := outcome.error:
        log.error("Job %s %s failed with %s: %s", job.name, job.id, error.type, error.message)
    else:
        log.warning("Job %s %s will run again. %s", job.name, job.id, outcome.reason)


def log_outcome(attempt: Attempt, outcome: Outcome) -> None:
    job = attempt.job
    if is_failure(attempt):
        again = outcome.state not in FINISHED
        level, then = (
            (logging.WARNING, f"Next try in {outcome.delay / SECOND:.0f} s")
            if again
            else (logging.ERROR, "No more tries")
        )
        log.log(
            level,
            "Job %s %s failed in attempt %d. %s",
            job.name,
            job.id,
            job.attempts + 1,
            then,
            exc_info=attempt.error,
        )
    elif outcome.notes and (times := outcome.notes.get("interruptions", 0)) >= retries.MANY_INTERRUPTIONS:
        log.warning("Job %s %s was interrupted %d times in a row, and may never finish", job.name, job.id, times)
    elif attempt.plan.definition.options.log_events:
        log.debug("Job %s %s ended its attempt as %s", job.name, job.id, outcome.state)
