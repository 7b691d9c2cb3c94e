"""Looks after a worker process that cannot run Python, because native code holds its interpreter lock."""

import time
from contextlib import suppress
from functools import partial

import psutil

from jobkit_core.concurrency.background_loop import BackgroundLoop
from jobkit_core.hooks.injection import Host
from jobkit_core.logs import log
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.model.job import PROCESSING
from jobkit_core.model.transitions import after_stall
from jobkit_core.registry import Registry
from jobkit_core.runtime import Runtime
from jobkit_core.settings import ProvidedUrl
from jobkit_core.stores import Query
from jobkit_core.supervisor.messages import Rescue, Started, Vitals
from jobkit_core.supervisor.processes import ask_for_stacks
from jobkit_core.worker.lease import time_to_obey
from jobkit_core.worker_registry import heartbeat_interval

_SHORTEST_STALL = 0.5
_TIME_TO_RECOVER = 1.0  # the supervisor may have been paused too, together with its container
_REPORT_AFTER = 5.0
_MOST_BLOCKED_RENEWALS = 2
_LONGEST_STORE_TIMEOUT = 5.0
_SHORTEST_SUSPENSION = 10.0


class StallWatch:
    """Renews the lease of a stalled process, and says when it must be killed. It connects only during a stall."""

    def __init__(self, started: Started, vitals: Vitals) -> None:
        self.url = started.settings.url
        # The supervisor only renews leases, so it never changes the schema.
        limited = {"create_schema": False, "on_old_format": "error", "url": ProvidedUrl("", lambda: self.url)}
        timeout = min(started.settings.store_timeout, _LONGEST_STORE_TIMEOUT)
        settings = self._settings = started.settings.model_copy(update={**limited, "store_timeout": timeout})
        self._worker, self._pid = started.worker, started.pid
        self._vitals = vitals
        self._runtime = Runtime(self, settings, started.folder, Registry((), {}, None), Host(None), ())
        self._interval = heartbeat_interval(settings.lease)
        self._renewal: BackgroundLoop | None = None
        self._noticed_at = 0.0
        self._blocked_renewals = 0
        self._cancelled_at: float | None = None
        self._reported = self._stopping = False
        self._overdue: list[str] = []

    def reason_to_kill(self, grace_ends_at: float | None) -> str | None:
        """Call it several times a second. `grace_ends_at` is set once the process was told to stop."""
        now, self._stopping = time.monotonic(), grace_ends_at is not None
        stalled_for = now - self._vitals.last_beat
        if stalled_for < max(_SHORTEST_STALL, self._interval / 2):
            self.end_stall()
            return None
        if not self._renewal:
            self._noticed_at, self._renewal = now, BackgroundLoop("stand-in", self._renew)
            self._renewal.start()
        if now - self._noticed_at < _TIME_TO_RECOVER:
            return None
        deadlines = self._vitals.deadlines()
        reason = self._reason(now, stalled_for, min(deadlines.values(), default=now), grace_ends_at)
        if not self._reported and (reason or stalled_for > min(_REPORT_AFTER, self._settings.lease)):
            self._report(stalled_for)
            return None  # which leaves it a moment to print its stacks
        if reason:
            self._overdue = [job_id for job_id, deadline in deadlines.items() if deadline < now]
        return reason

    def end_stall(self) -> None:
        if self._renewal:
            self._renewal.stop()
            self._renewal, self._cancelled_at, self._reported = None, None, False
            self._blocked_renewals = 0

    def record_kill(self) -> None:
        """Stores why its jobs were cut short, since any worker may be the one that rescues them."""
        runtime = self._runtime
        try:
            runtime.workers.renew_stalled(self._worker, stopping=True)
            for jobs in runtime.store.pages(Query(states=(PROCESSING,), owner=self._worker)):
                runtime.updater.apply(jobs, partial(after_stall, owner=self._worker, overdue=self._overdue))
        except StoreUnavailable as error:
            log.warning("The jobs of worker %s will run again, also those past their timeout: %s", self._worker, error)

    def rescue(self, rescue: Rescue) -> None:
        """For when no worker process is left to do it."""
        if self._runtime.store.durable:
            rescue_as_told(self._runtime, rescue)

    def _reason(self, now: float, stalled_for: float, first_deadline: float, grace_ends_at: float | None) -> str | None:
        if grace_ends_at and now > grace_ends_at:
            return "its grace has ended"
        if now > first_deadline + time_to_obey(self._settings):
            return "a job is past its timeout"
        if self._cancelled_at and now > self._cancelled_at + time_to_obey(self._settings):
            return "a job was cancelled"
        if self._blocked_renewals >= _MOST_BLOCKED_RENEWALS:  # on SQLite, every writer of the machine is waiting
            return "it seems to hold a lock in the store"
        if stalled_for > max(_SHORTEST_SUSPENSION, 2 * self._settings.lease) and self._is_suspended():
            return "it is suspended, and other workers have taken its jobs"
        return None

    def _report(self, stalled_for: float) -> None:
        self._reported = True
        log.warning(
            "Worker %s has been stalled for %.0f s, most likely by native code that holds the interpreter lock. "
            "Its lease is renewed. Give such a job isolate=True, so that it holds up no other",
            self._worker,
            stalled_for,
        )
        ask_for_stacks(self._pid)

    def _renew(self) -> float:
        runtime = self._runtime
        if runtime.store.durable and not self._is_suspended():
            renewed = False
            with suppress(StoreUnavailable):
                renewed = runtime.workers.renew_stalled(self._worker, self._stopping)
            held = runtime.store.pages(Query(states=(PROCESSING,), owner=self._worker))  # raises in an outage
            if any(job.read_notes().get("cancel") for page in held for job in page):
                self._cancelled_at = self._cancelled_at or time.monotonic()
            self._blocked_renewals = 0 if renewed else self._blocked_renewals + 1
        return self._interval

    def _is_suspended(self) -> bool:
        try:
            return psutil.Process(self._pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.Error:
            return True


def rescue_as_told(runtime: Runtime, rescue: Rescue) -> None:
    try:
        runtime.build_rescuer().dismiss(rescue.worker, crashed=rescue.crashed)
    except StoreUnavailable as error:
        log.warning("The jobs of worker %s wait until its lease has run out: %s", rescue.worker, error)
