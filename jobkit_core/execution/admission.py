"""Whether a claimed job may start. This is where it takes its limits' permits, and frees its unique key."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from jobkit_core.concurrency.group_commit import GroupCommit
from jobkit_core.concurrency.threads import blocking
from jobkit_core.execution.attempt import Attempt, Decoded, PutBack
from jobkit_core.execution.deadlines import Deadlines
from jobkit_core.hooks.observers import Observers
from jobkit_core.limits.limiter import Limiter
from jobkit_core.limits.permits import Permit, permits_for
from jobkit_core.logs import log
from jobkit_core.model.errors import StoreUnavailable, UnknownField
from jobkit_core.model.job import ENQUEUED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.model.transitions import Outcome, unserved_delay
from jobkit_core.updater import Updater

_LOCKED_DELAY = SECOND // 10
_LONGEST_UNREADABLE = 3600 * SECOND


def decode(attempt: Attempt) -> Decoded:
    job, job_type = attempt.job, attempt.plan.job_type
    record = None
    try:
        record = job_type.decode(job)
        return record, permits_for(job_type.options, job, record) if job_type.options.limits else (), None
    except BaseException as error:  # a validator or a limit's key is the user's code
        return record, (), error


@dataclass(eq=False, repr=False)
class Admission:
    _now: Callable[[], int]
    _limiter: Limiter
    _updater: Updater
    _observers: Observers
    _deadlines: Deadlines
    _is_stopping: Callable[[], bool]

    def __post_init__(self) -> None:
        self._starts = GroupCommit(partial(_store_starts, self._updater))
        self._unreadable_names: set[str] = set()
        self.ignores_rates = False

    def reserve(self, claimed: list[Attempt]) -> None:
        """Asks for a whole claim's permits in one write. Each job is still admitted when its turn comes."""
        limited = [each for each in claimed if each.plan.job_type.options.limits] if len(claimed) > 1 else []
        for attempt in limited:
            attempt.decoded = decode(attempt)
            attempt.permits = attempt.decoded[1]
        if wanted := [permit for attempt in limited for permit in attempt.permits]:
            with suppress(Exception):  # `admit` will meet the same fault, and deal with it
                self._limiter.reserve_for_claim(wanted)

    async def admit(
        self, attempt: Attempt, permits: Sequence[Permit], error: BaseException | None, on_loop: bool
    ) -> PutBack | None:
        """Starts the attempt, or says how to put it back. One that could not be decoded starts only to fail."""
        job, job_type = attempt.job, attempt.plan.job_type
        if time.monotonic() > attempt.start_by or attempt.stop_reason or self._is_stopping():
            return PutBack(job.run_at)
        if job.deadline and (now := self._now()) > job.deadline:  # it has expired, so putting it back cancels it
            return PutBack(now)
        if error:
            if isinstance(error, UnknownField) and (put_back := self._leave_for_newer_code(job, error)):
                return put_back
        elif (permits or (job.notes and _has_a_start_to_store(job))) and (
            put_back := await self._take(attempt, permits, on_loop)
        ):
            self.release(attempt)
            return put_back
        attempt.started_at = self._now()
        if self._observers.watch_start_of(job_type):
            await self._observers.moved(ENQUEUED, attempt.job, on_loop)
        if job_type.options.timeout and not (error or attempt.plan.isolated):
            try:
                self._deadlines.watch(attempt)
            except RuntimeError:
                log.exception("Job %s goes back to its queue, as no thread could watch its timeout", job.id)
                return self.postpone()
        if job_type.options.log_events and log.isEnabledFor(logging.DEBUG):
            log.debug("Job %s %s started attempt %d", job.name, job.id, job.attempts + 1)
        return None

    def release(self, attempt: Attempt) -> None:
        self._limiter.release(attempt.permits)

    async def hold_limit(self, attempt: Attempt, outcome: Outcome, on_loop: bool) -> None:
        """For `Snooze(limit=)`. It comes before the attempt's permits are free for the next job."""
        named = [each for each in attempt.permits if each.is_named and each.name == outcome.holds_limit]
        try:
            if not self.ignores_rates:
                await blocking(on_loop, self._limiter.hold, named, outcome.at + outcome.delay)
        except StoreUnavailable as error:
            log.warning("The limit %r is held on this worker only: %s", outcome.holds_limit, error)

    def postpone(self) -> PutBack:
        """For an attempt that this process lacks the means to run. The delay keeps it from coming straight back."""
        return PutBack(self._now(), SECOND)

    async def _take(self, attempt: Attempt, permits: Sequence[Permit], on_loop: bool) -> PutBack | None:
        job = attempt.job
        wanted = attempt.permits = list(permits)
        try:
            if self.ignores_rates:
                wanted = attempt.permits = await blocking(on_loop, self._limiter.without_open_rates, wanted)
            if full := await self._limiter.acquire(wanted, on_loop):
                full.blocked = True
                return PutBack(self._now(), blocked_on=full.key, notes={"limit": (full.name, full.key_text)})
            if job.notes and _has_a_start_to_store(job):
                if not (started := await self._starts.submit(job, on_loop)):
                    # A transaction that matched its key may have locked it. The job must see what that commits.
                    return PutBack(self._now(), _LOCKED_DELAY)
                attempt.job = started
        except StoreUnavailable as error:
            log.warning("Job %s could not be started, and goes back to its queue: %s", job.id, error)
            return PutBack(job.run_at)
        for each in wanted:
            each.used = not each.lapsed
        return None

    def _leave_for_newer_code(self, job: Job, error: UnknownField) -> PutBack | None:
        now = self._now()
        since = job.read_notes().get("unreadable_since") or now
        if now - since >= _LONGEST_UNREADABLE:
            return None
        if job.name not in self._unreadable_names:
            self._unreadable_names.add(job.name)
            log.warning("Job %s waits up to an hour for a worker that can read it: %s", job.id, error)
        return PutBack(now, unserved_delay(since, now), notes={"unreadable_since": since})


def _has_a_start_to_store(job: Job) -> bool:
    notes = job.read_notes()
    return bool(notes.get("crashes") or (job.unique_key and notes.get("key_until") == "started"))


def _store_starts(updater: Updater, claimed: list[Job]) -> list[Job | None]:
    """Frees each job's unique key, and marks a crash suspect as started. `None` is a job that must not start."""
    by_id = {job.id: job for job in claimed}

    def start(job: Job) -> Job | None:
        notes = job.read_notes()
        if job.token != by_id[job.id].token or notes.get("cancel"):
            return None
        started = job.noted(started=bool(notes.get("crashes")))
        if notes.get("key_until") != "finished":
            started.unique_key = None
        return started

    stored = {(job.id, job.token): job for job in updater.apply(by_id.values(), start, wait=False)}
    return [stored.get((job.id, job.token)) for job in claimed]
