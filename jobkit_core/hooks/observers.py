"""Tells filters and signal receivers what was stored. Nothing that they do changes a job."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from blinker import Signal

from jobkit_core import signals
from jobkit_core.api.filters import CreatedEvent, Filter, JobEvent, StateChangedEvent
from jobkit_core.api.info import WorkerInfo
from jobkit_core.concurrency.threads import run_now
from jobkit_core.hooks.filters import FilterRunner
from jobkit_core.logs import log
from jobkit_core.model.job import CANCELLED, ENQUEUED, FAILED, PROCESSING, SCHEDULED, SUCCEEDED, Job, State
from jobkit_core.model.signatures import signature
from jobkit_core.registry import JobType, Registry
from jobkit_core.stores import Store

_ON_ENTERING = {
    PROCESSING: signals.job_started,
    SUCCEEDED: signals.job_succeeded,
    FAILED: signals.job_failed,
    CANCELLED: signals.job_cancelled,
}
_STATE_SIGNALS = (*_ON_ENTERING.values(), signals.job_retrying)

signalling_store: ContextVar[Store] = ContextVar("jobkit_signalling_store")
"""For a receiver: the store that its signal is about. The sender is a kit, which may have several."""

deliver_later: ContextVar[Callable[[Callable[[], None], int], None]] = ContextVar("jobkit_deliver_later")
"""Set on a worker's own threads, which must never wait for users' code. It takes a call, and its number of jobs."""


class Observers:
    def __init__(self, sender: object, store: Store, registry: Registry, filters: FilterRunner) -> None:
        self._sender = sender
        self._store = store
        self._registry = registry
        self._filters = filters

    def watch_creation(self, jobs: Iterable[Job]) -> bool:
        """Whether anyone listens for the creation of these jobs."""
        has_receivers = bool(signals.job_enqueued.receivers)
        return has_receivers or (self._registry.has_filters and self._any_filter_has("on_created", jobs))

    def watch_start_of(self, job_type: JobType) -> bool:
        has_filter = job_type.filters and self._filters.having(job_type, "on_state_changed")
        return bool(has_filter or signals.job_started.receivers)

    def watch_changes(self, jobs: Iterable[Job]) -> bool:
        has_receivers = any(signal.receivers for signal in _STATE_SIGNALS)
        return has_receivers or (self._registry.has_filters and self._any_filter_has("on_state_changed", jobs))

    async def created(self, jobs: Sequence[Job], on_loop: bool) -> None:
        def event(job: Job, record: Any) -> CreatedEvent:
            return CreatedEvent(job.id, record, job.read_headers(), job.queue, job.priority, job.tenant, job.name)

        async def deliver() -> None:
            for job in jobs:
                await self._tell_filters("on_created", job, event, on_loop)
                self._send_job(signals.job_enqueued, job)

        if on_loop:
            await deliver()
        else:
            _deliver(lambda: run_now(deliver()), len(jobs))

    def changed(self, changes: Sequence[tuple[Job, Job]]) -> None:
        def deliver() -> None:
            for old, new in changes:
                run_now(self.moved(old.state, new, False, failed_attempt=new.attempts > old.attempts))

        if changes and self.watch_changes(new for _, new in changes):
            _deliver(deliver, len(changes))

    async def moved(self, old_state: str, job: Job, on_loop: bool, *, failed_attempt: bool = False) -> None:
        def event(job: Job, record: Any) -> StateChangedEvent:
            return StateChangedEvent(job.id, record, job.read_headers(), State(old_state), State(job.state))

        if old_state == job.state:
            return
        await self._tell_filters("on_state_changed", job, event, on_loop)
        if signal := _ON_ENTERING.get(job.state):
            self._send_job(signal, job)
        elif failed_attempt and job.state in (SCHEDULED, ENQUEUED):
            self._send_job(signals.job_retrying, job)

    def send_worker(self, signal: Signal, worker: WorkerInfo) -> None:
        _deliver(lambda: self._send(signal, worker=worker), 1)

    def _send(self, signal: Signal, **keywords: object) -> None:
        # Not `signal.send`, which would stop at the first receiver that raises.
        for receiver in signal.receivers_for(self._sender) if not signal.is_muted else ():
            outer = signalling_store.set(self._store)
            try:
                wanted = keywords if "job" in keywords or _takes_worker(receiver) else {}
                if hasattr(answer := receiver(self._sender, **wanted), "__await__"):
                    answer.close()
                    raise TypeError("A receiver must be a plain def.")
            except BaseException:
                log.exception("The signal receiver %r failed", receiver)
            signalling_store.reset(outer)

    def _send_job(self, signal: Signal, job: Job) -> None:
        if signal.receivers:
            self._send(signal, job=self._registry.info(job))

    def _any_filter_has(self, hook: str, jobs: Iterable[Job]) -> bool:
        return any(self._filters.having(self._registry.by_name.get(name), hook) for name in {job.name for job in jobs})

    async def _tell_filters(self, hook: str, job: Job, event: Callable[[Job, Any], JobEvent], on_loop: bool) -> None:
        job_type = self._registry.by_name.get(job.name)
        if not self._filters.having(job_type, hook):
            return
        record = None
        with suppress(Exception):  # arguments that do not fit are reported by the attempt
            record = job_type and job_type.decode(job)

        def tell(filters: list[Filter]) -> None:
            for each in reversed(filters):
                try:
                    getattr(each, hook)(event(job, record))
                except BaseException:
                    log.exception("%s.%s failed for job %s", type(each).__name__, hook, job.id)

        try:
            await self._filters.call(job_type, hook, tell, on_loop)
        except Exception:
            log.exception("The filters for %s of job %s could not be built", hook, job.id)


def _deliver(delivery: Callable[[], None], jobs: int) -> None:
    if later := deliver_later.get(None):
        later(delivery, jobs)
    else:
        delivery()


def _takes_worker(receiver: Callable[..., Any]) -> bool:
    """A receiver of a worker's signal may take the sender alone."""
    parameters = signature(receiver).parameters
    return "worker" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
