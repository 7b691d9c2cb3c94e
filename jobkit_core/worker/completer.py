"""Stores how attempts ended, in batches, and then does what follows: permits, dependants and observers."""

import time
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from queue import Empty, Queue, SimpleQueue
from typing import NamedTuple

from jobkit_core.admin.statistics import RETRIED, StatisticsBuffer, duration_class
from jobkit_core.concurrency.background_loop import BackgroundLoop, ErrorBackoff
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.execution.attempt import Attempt
from jobkit_core.hooks.observers import Observers
from jobkit_core.limits.limiter import Limiter
from jobkit_core.limits.permits import Permit
from jobkit_core.logs import log
from jobkit_core.model.errors import JobKitError, StoreUnavailable
from jobkit_core.model.job import ENQUEUED, FAILED, FINISHED, SUCCEEDED, Job
from jobkit_core.model.transitions import Outcome
from jobkit_core.stores import PAGE_BYTES, Store
from jobkit_core.updater import LOCKED_PAUSE, Changed, reapply
from jobkit_core.worker.followers import Followers
from jobkit_core.workflows.settling import Workflows

_MOST_FOLLOW_UPS = 5
_LINGER = 0.01
_FLUSH_INTERVAL, _LONGEST_FLUSH_INTERVAL = 1.0, 15.0
_MOST_TIME_FLUSHING = 0.02  # as a share; thousands of busy tenants make a flush long


class FollowUp(NamedTuple):
    observed: list[Changed]
    unsettled: list[Job]
    permits: set[Permit]


@dataclass(eq=False, repr=False)
class EndingWriter:
    _store: Store
    _workflows: Workflows
    _limiter: Limiter
    _observers: Observers
    _wakeups: Wakeups

    def __post_init__(self) -> None:
        self.statistics = StatisticsBuffer(self._store)
        self.followers = Followers()

    def write(self, attempts: Sequence[Attempt]) -> tuple[FollowUp, list[Attempt]]:
        """Also returns the attempts to try again. One that has lost its job is dropped."""
        by_id = {attempt.job.id: attempt for attempt in attempts}
        committed = [each.ending.stored for each in attempts if type(each.ending) is Outcome and each.ending.stored]
        stored_ids = {job.id for job, _ in committed}
        ends, batches = self._workflows.flag_batches(
            [(each.job, each.end) for job_id, each in by_id.items() if job_id not in stored_ids]
        )
        changes, locked = reapply(self._store, ends)
        changes += committed
        again = [by_id[job.id] for job, _ in locked]
        if len(by_id) < len(attempts):  # an attempt that lost its lease, and the one that took its place
            again += [attempt for attempt in attempts if by_id[attempt.job.id] is not attempt]
        jobs = [new for _, new in changes]
        self._wakeups.stored(jobs)
        if in_lines := [each for each in by_id.values() if each.job.order_key and each not in again]:
            self.followers.move_up(in_lines, jobs)
        self._count(jobs, by_id)
        observed = []
        if self._observers.watch_changes(jobs):  # nobody was told of a claim that never started
            observed = [
                (old if by_id[old.id].started_at else replace(old, state=ENQUEUED), new) for old, new in changes
            ]
        permits = {permit for attempt in attempts for permit in attempt.permits}
        return FollowUp(observed, [job for job in jobs if job.unsettled] + batches, permits), again

    def follow_up(self, work: FollowUp) -> None:
        self._observers.changed(work.observed)
        self._limiter.return_and_unblock(work.permits)
        self._workflows.settle(work.unsettled)

    def close(self) -> None:
        try:
            self.statistics.flush()
        except JobKitError as error:
            log.warning("The last attempts are missing from the statistics: %s", error)

    def _count(self, jobs: list[Job], attempts: dict[str, Attempt]) -> None:
        """A snooze, a cancel or a shutdown is neither a success nor a failure."""
        endings = [
            (
                job.tenant,
                job.name,
                SUCCEEDED if job.state == SUCCEEDED else FAILED if job.state in FINISHED else RETRIED,
                duration_class(outcome.at - (attempt.started_at or outcome.at)),
                duration_class((attempt.started_at or outcome.at) - attempt.job.run_at),
            )
            for job in jobs
            if type(outcome := (attempt := attempts[job.id]).ending) is Outcome
            and (job.state == SUCCEEDED or outcome.error)
        ]
        if endings:
            self.statistics.add(endings, self._store.known_now())


class Completer:
    """It takes whatever is waiting, so a busy worker writes large batches and an idle one adds no delay.

    While prefetched jobs keep the slots busy, it also lingers between writes. Handlers that wait for I/O leave it the
    interpreter after every job, and it would otherwise pay for a commit for each.
    """

    def __init__(self, writer: EndingWriter, held: set[Attempt], longest_batch: int) -> None:
        self._writer = writer
        self._held = held
        self._longest_batch = longest_batch
        self._ended: SimpleQueue[Attempt | None] = SimpleQueue()
        self._follow_ups: Queue[FollowUp | None] = Queue()
        self._closed = False
        self._flusher = BackgroundLoop("statistics", self._flush)
        self._written_at = 0.0
        self.add = self._ended.put
        self.prefetched: Sized = ()

    @property
    def is_following_up(self) -> bool:
        return self._follow_ups.unfinished_tasks > 0

    @property
    def is_behind(self) -> bool:
        """Whether claims should pause. Outcomes never wait for their follow-ups."""
        return self._follow_ups.unfinished_tasks > _MOST_FOLLOW_UPS

    def start(self, set_up_thread: Callable[[], None], set_up_flusher: Callable[[], None]) -> None:
        start_thread("completer", lambda: self._complete(set_up_thread))
        start_thread("follow-up", lambda: self._follow_up(set_up_thread))
        self._flusher.start(set_up_flusher)

    def close(self) -> None:
        self._closed = True
        self._ended.put(None)
        self._follow_ups.put(None)
        self._flusher.stop()
        self._writer.close()

    def _flush(self) -> float:
        began = time.monotonic()
        self._writer.statistics.flush()
        return min(_LONGEST_FLUSH_INTERVAL, max(_FLUSH_INTERVAL, (time.monotonic() - began) / _MOST_TIME_FLUSHING))

    def _complete(self, set_up: Callable[[], None]) -> None:
        set_up()
        errors = ErrorBackoff("storing of outcomes")
        again: list[Attempt] = []
        while not self._closed:
            attempts = self._waiting(LOCKED_PAUSE * 5 if again else None) + again
            try:
                again = self._store(attempts)
                errors.succeeded()
            except Exception as error:
                time.sleep(errors.failed(error))
                again = attempts if isinstance(error, StoreUnavailable) else self._store_singly(attempts)

    def _waiting(self, timeout: float | None) -> list[Attempt]:
        attempts = []
        characters = 0
        try:
            attempt = self._ended.get(timeout=timeout)
            self._linger()
            while attempt:
                attempts.append(attempt)
                if type(ending := attempt.ending) is Outcome and ending.result:
                    characters += len(ending.result)
                if len(attempts) == self._longest_batch or characters >= PAGE_BYTES:
                    break
                attempt = self._ended.get_nowait()
        except Empty:
            pass
        return attempts

    def _linger(self) -> None:
        """It ends early if the slots may run out of jobs, as an outcome may be what releases their next."""
        until = self._written_at + _LINGER
        while time.monotonic() < until and len(self.prefetched) > self._ended.qsize():
            time.sleep(_LINGER / 4)
        self._written_at = time.monotonic()

    def _store(self, attempts: list[Attempt]) -> list[Attempt]:
        follow_up, again = self._writer.write(attempts)
        if any(follow_up):
            self._follow_ups.put(follow_up)
        self._held.difference_update(set(attempts).difference(again) if again else attempts)
        return again

    def _store_singly(self, attempts: list[Attempt]) -> list[Attempt]:
        """One outcome that the store refuses must not hold back the others."""
        again = []
        for attempt in attempts:
            try:
                again += self._store([attempt])
            except Exception:
                again.append(attempt)
        return again

    def _follow_up(self, set_up: Callable[[], None]) -> None:
        set_up()
        errors = ErrorBackoff("settling of jobs")
        while follow_up := self._follow_ups.get():
            try:
                self._writer.follow_up(follow_up)
                errors.succeeded()
            except Exception as error:
                errors.failed(error)  # maintenance does what is left
            finally:
                self._follow_ups.task_done()
