"""Runs one attempt: admit, build, filters, handler, teardown, outcome."""

import asyncio
import contextvars
import inspect
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any

from jobkit_core.client.backend import Backend
from jobkit_core.model import transitions
from jobkit_core.model.errors import Abort, JobCancelled, JobKitError, Snooze, UnknownField
from jobkit_core.model.filters import Filter, PerformedEvent, PerformingEvent
from jobkit_core.model.handler import running_job
from jobkit_core.model.job import ENQUEUED, SUCCEEDED
from jobkit_core.model.retries import LONGEST_UNREADABLE, unserved_delay
from jobkit_core.model.times import SECOND
from jobkit_core.model.transitions import Outcome
from jobkit_core.pipeline.activation import NeedsLoop
from jobkit_core.pipeline.hooks import with_instances
from jobkit_core.pipeline.threads import blocking, run_now
from jobkit_core.worker import job_logs, outcomes
from jobkit_core.worker.admission import admit
from jobkit_core.worker.attempt import Attempt, Stop
from jobkit_core.worker.children import exit_forked_child, was_stopped_by_signal
from jobkit_core.worker.context import AttemptContext
from jobkit_core.worker.deadlines import Deadlines
from jobkit_core.worker.supervision import ProcessDied, Supervision

log = logging.getLogger("jobkit")

_TIME_TO_NOTICE_A_STOP = 3.0


class Performer:
    def __init__(
        self,
        backend: Backend,
        on_overdue: Callable[[], None],
        *,
        ignore_rates: bool = False,
        is_stopping: Callable[[], bool] = bool,
        supervision: Supervision | None = None,
    ) -> None:
        self._backend = backend
        self._deadlines = Deadlines(backend.threads, on_overdue, supervision.deadlines if supervision else None)
        self._ignore_rates = ignore_rates
        self._is_stopping = is_stopping
        self._supervision = supervision
        self._now = backend.store.known_now
        self._pid = os.getpid()
        self._unreadable: set[str] = set()  # the names that were logged
        job_logs.install()

    async def perform(self, attempt: Attempt, on_loop: bool) -> None:
        """Leaves an outcome on the attempt, or marks it to be put back. Call it in fresh context variables.

        Raises only `NeedsLoop`, and can then be called again on a loop.
        """
        ctx = AttemptContext(attempt, self._backend)
        if attempt.started_at is None and not await self._start(ctx, on_loop):
            return
        running_job.set(ctx)
        plan = attempt.plan
        try:
            if attempt.error is None and plan.isolated:
                self._run_isolated(attempt)
            elif attempt.error is None:
                if on_loop and plan.handler_is_async:
                    attempt.task = attempt.lane or asyncio.current_task()
                await plan.activation.run(partial(self._in_scope, ctx, on_loop), on_loop)
        except NeedsLoop:
            raise
        except BaseException as error:
            if attempt.shown_to_scope is None:  # not the handler's own, so building or teardown failed
                if attempt.committed:
                    log.exception("The teardown of job %s failed after its commit", attempt.job.id)
                else:
                    self._end_of_work(attempt, error)
                    attempt.outcome = None
        if attempt.session:
            await self._end_session(ctx, on_loop)
        if attempt.outcome is None:
            if attempt.error and not attempt.stop_reason and await self._stop_explains(attempt.error, on_loop):
                attempt.stop_reason = Stop.SHUTDOWN
                attempt.error = outcomes.interruption(attempt, Stop.SHUTDOWN, attempt.error)
            attempt.outcome = outcomes.outcome_of(attempt, self._now())
            if plan.decides_state:
                await self._let_filters_decide(ctx, attempt.outcome, on_loop)
        if attempt.allowances:
            self._backend.limits.release(attempt.allowances)
        if attempt.error or log.isEnabledFor(logging.DEBUG):
            outcomes.log_outcome(attempt, attempt.outcome)

    def perform_now(self, attempt: Attempt) -> None:
        """As `perform`, but it blocks, and moves to the event loop if the attempt needs one."""
        if not attempt.plan.needs_loop:
            with suppress(NeedsLoop):
                return contextvars.Context().run(run_now, self.perform(attempt, False))
        return contextvars.Context().run(self._backend.loops.run, self.perform(attempt, True))

    def postpone(self, attempt: Attempt) -> None:
        """For an attempt that this process lacks the means to run. The delay keeps it from coming straight back."""
        self._deadlines.forget(attempt)
        attempt.put_back = (self._now(), SECOND, None)

    def recover(self, attempt: Attempt) -> None:
        """For a fault of JobKit's own in `perform`. It uses a retry, or the job might run again for ever.

        One that has not started is left with no outcome, so the heartbeat finds it unheld and puts it back.
        """
        log.exception("JobKit failed while it ran job %s", attempt.job.id)
        if attempt.started_at and not attempt.outcome:
            attempt.error = JobKitError("JobKit itself failed during this attempt. The worker's log has the cause.")
            with suppress(BaseException):
                attempt.outcome = outcomes.outcome_of(attempt, self._now())

    async def _start(self, ctx: AttemptContext, on_loop: bool) -> bool:
        attempt, backend = ctx.current, self._backend
        job, options = attempt.job, attempt.plan.definition.options
        if time.monotonic() > attempt.start_by or attempt.stop_reason or self._is_stopping():
            attempt.hand_back()
            return False
        if attempt.record is None and attempt.error is None:
            self.decode(attempt)
        if isinstance(attempt.error, UnknownField) and self._leave_for_newer_code(attempt):
            return False
        needs_admission = options.limits or job.unique_key or job.notes
        if needs_admission and not await admit(attempt, backend, on_loop, ignore_rates=self._ignore_rates):
            return False
        attempt.started_at = self._now()
        if backend.observers.watch_start_of(attempt.plan.definition):
            running_job.set(ctx)
            await backend.observers.moved(ENQUEUED, attempt.job, on_loop)
        if options.timeout and not (attempt.error or attempt.plan.isolated):
            try:
                self._deadlines.watch(attempt, options.timeout)
            except RuntimeError:
                log.exception("Job %s goes back to its queue, as no thread could watch its timeout", job.id)
                self.postpone(attempt)
                return False
        if options.log_events and log.isEnabledFor(logging.DEBUG):
            running_job.set(ctx)
            log.debug("Job %s %s started attempt %d", job.name, job.id, job.attempts + 1)
        return True

    def decode(self, attempt: Attempt) -> None:
        try:
            attempt.record = attempt.plan.definition.decode(attempt.job)
        except BaseException as error:
            attempt.error = error

    def _leave_for_newer_code(self, attempt: Attempt) -> bool:
        job, now = attempt.job, self._now()
        since = job.read_notes().get("unreadable_since") or now
        if now - since >= LONGEST_UNREADABLE:
            return False
        if job.name not in self._unreadable:
            self._unreadable.add(job.name)
            log.warning("Job %s waits up to an hour for a worker that can read it: %s", job.id, attempt.error)
        attempt.report({"unreadable_since": since})
        attempt.put_back = (now, unserved_delay(since, now), None)
        return True

    def _run_isolated(self, attempt: Attempt) -> None:
        assert self._supervision
        options = attempt.plan.definition.options

        def start_timeout() -> None:  # not earlier, as a new process takes a while to import the app
            if options.timeout:
                self._deadlines.watch(attempt, options.timeout)

        try:
            self._supervision.run_isolated(attempt, start_timeout)
        except ProcessDied as death:
            if attempt.stop_reason:
                raise JobCancelled(attempt.stop_reason.value) from None
            if options.isolate or self._is_stopping():
                raise
            attempt.outcome = transitions.after_crashing_alone(attempt.job, self._now(), str(death))
            outcomes.log_crash(attempt.job, attempt.outcome)
        finally:
            self._deadlines.forget(attempt)

    async def _stop_explains(self, error: BaseException, on_loop: bool) -> bool:
        """Whether a failure is put down to a stop. systemd, for one, signals a handler's subprocesses too."""
        if isinstance(error, Abort | Snooze):
            return False
        if was_stopped_by_signal(error):  # this process may not have noticed its own signal yet
            deadline = time.monotonic() + _TIME_TO_NOTICE_A_STOP
            while not self._is_stopping() and time.monotonic() < deadline:
                await blocking(on_loop, time.sleep, 0.02)
        return self._is_stopping()

    async def _in_scope(self, ctx: AttemptContext, on_loop: bool, built: list[Any]) -> None:
        attempt = ctx.current
        entered: list[Filter] = []
        error = None
        try:
            if attempt.stop_reason:
                ctx.raise_if_cancelled()
            if not attempt.plan.filters or await self._enter_filters(ctx, built, entered):
                handle = built[-1].handle
                if attempt.plan.handler_is_async:
                    result = handle(attempt.record, ctx)
                    attempt.result = await result if type(result) is CoroutineType else result
                elif on_loop:
                    attempt.result = await self._in_thread(handle, attempt.record, ctx)
                else:
                    attempt.result = handle(attempt.record, ctx)
                if attempt.result is not None and inspect.isawaitable(attempt.result):
                    attempt.result = await self._finish(attempt.result, on_loop)
        except BaseException as raised:
            error = raised
        self._end_of_work(attempt, error)
        if attempt.session:
            await self._end_session(ctx, on_loop)
        # The scope must see a failure even if a filter handles it, or it would commit half the work.
        failure = attempt.error
        if entered:
            await self._leave_filters(ctx, entered)
        if failure := attempt.error or failure:
            attempt.shown_to_scope = failure
            raise failure

    def _end_of_work(self, attempt: Attempt, error: BaseException | None) -> None:
        """From here on nothing interrupts the attempt, and a request to stop that comes later is too late."""
        if os.getpid() != self._pid:
            exit_forked_child(error)
        if attempt.plan.definition.options.timeout:
            self._deadlines.forget(attempt)
        task, attempt.task = attempt.task, None
        if reason := attempt.stop_reason:
            if task:
                task.uncancel()
            if note := outcomes.overran(attempt, error):
                attempt.note = note
            else:
                error = outcomes.interruption(attempt, reason, error)
        attempt.error = error

    async def _enter_filters(self, ctx: AttemptContext, built: list[Any], entered: list[Filter]) -> bool:
        attempt = ctx.current
        attempt.filters = with_instances(attempt.plan.filters, built)
        event = PerformingEvent(ctx.id, attempt.record, ctx.headers, ctx)
        for each in attempt.filters:
            entered.append(each)
            if inspect.isawaitable(answer := each.on_performing(event)):
                await answer
            if event.skipped:
                attempt.note = f"Skipped by {type(each).__name__}."
                return False
        return True

    async def _leave_filters(self, ctx: AttemptContext, entered: list[Filter]) -> None:
        attempt = ctx.current
        event = PerformedEvent(ctx.id, attempt.record, ctx.headers, ctx, attempt.result, attempt.error)
        for each in reversed(entered):
            try:
                if inspect.isawaitable(answer := each.on_performed(event)):
                    await answer
            except BaseException as error:
                if attempt.committed:
                    log.exception("%s.on_performed failed after job %s had committed", type(each).__name__, ctx.id)
                else:
                    event.error, event.handled, attempt.outcome = error, False, None
        # Work that was cut short by a shutdown or a cancel is not done, whatever a filter says.
        cut_short = isinstance(event.error, JobCancelled) and attempt.stop_reason
        if event.handled and event.error and not cut_short:
            attempt.note, attempt.error = f"A filter handled {type(event.error).__name__}.", None
        elif not attempt.committed:
            attempt.error = event.error or attempt.error

    async def _end_session(self, ctx: AttemptContext, on_loop: bool) -> None:
        from jobkit_core.worker import exactly_once  # SQLAlchemy's ORM loads only where it is used

        attempt = ctx.current
        session, attempt.session = attempt.session, None
        if session is None:
            return
        if attempt.error is None:
            attempt.outcome = outcomes.outcome_of(attempt, self._now())
            outcomes.let_filters_decide(ctx, attempt.outcome, attempt.filters or ())
            try:
                if attempt.outcome.state == SUCCEEDED:
                    await exactly_once.commit(attempt, session, self._backend, on_loop)
            except BaseException as error:
                # If the commit landed all the same, this failure will find itself fenced.
                attempt.error, attempt.outcome = error, None
        if not attempt.committed:
            await exactly_once.roll_back(session, self._backend, on_loop)

    async def _let_filters_decide(self, ctx: AttemptContext, outcome: Outcome, on_loop: bool) -> None:
        decide = partial(outcomes.let_filters_decide, ctx, outcome)
        if ctx.current.filters is not None:
            return decide(ctx.current.filters)
        try:  # the attempt failed before its own filters were built
            return await self._backend.hooks.call(ctx.current.plan.definition, "on_state_changing", decide, on_loop)
        except Exception:
            log.exception("The filters for on_state_changing of job %s could not be built", ctx.id)

    async def _in_thread(self, handle: Callable[..., object], *arguments: object) -> object:
        """Runs a sync handler beside the loop. What it sets in its context variables is carried back."""
        context = contextvars.copy_context()
        done: Future[tuple[object, BaseException | None]] = Future()

        def call() -> None:
            outcome: tuple[object, BaseException | None]
            try:
                outcome = context.run(handle, *arguments), None
            except BaseException as error:
                outcome = None, error
            if os.getpid() != self._pid:
                exit_forked_child(outcome[1])
            done.set_result(outcome)

        done.set_running_or_notify_cancel()
        self._backend.threads.submit(call)
        result, error = await asyncio.wrap_future(done)
        for variable, value in context.items():
            variable.set(value)
        if error:
            raise error
        return result

    async def _finish(self, awaitable: Any, on_loop: bool) -> object:
        """A plain `def` returned something to await, as one behind a careless decorator does."""

        async def finish() -> object:
            return await awaitable

        return await finish() if on_loop else self._backend.loops.run(finish())
