"""Listens to a kit's signals, and adds what it heard to each store's totals every few seconds."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from blinker import Signal

from jobkit_core import signals
from jobkit_core.api.info import JobInfo
from jobkit_core.concurrency.forks import notice_fork, reset_after_fork
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.hooks.observers import signalling_store
from jobkit_core.kit import JobKit
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.job import State
from jobkit_core.prometheus.totals import Totals, add_to_store
from jobkit_core.stores.contract import Store

log = logging.getLogger("jobkit")

_FLUSH_AFTER = 2.0


class Meter:
    """This process's counts for one store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._counting, self._flushing = threading.Lock(), threading.Lock()
        self._pending = Totals()
        self._unsent = Totals()  # a write that failed, and may have landed
        self._flush_is_planned = False

    def flush(self) -> None:
        notice_fork()
        with self._flushing:
            self._send()
            with self._counting:
                self._unsent, self._pending = self._pending, Totals()
            self._send()

    def _send(self) -> None:
        if self._unsent:
            add_to_store(self._store, self._unsent)
            self._unsent = Totals()

    def note(self, change: Callable[[Totals], None]) -> None:
        notice_fork()
        with self._counting:
            change(self._pending)
            if not self._flush_is_planned:
                start_thread("metrics", self._flush_until_quiet)
                self._flush_is_planned = True

    def _flush_until_quiet(self) -> None:
        while True:
            time.sleep(_FLUSH_AFTER)
            self.flush_or_log()
            with self._counting:
                if not (self._pending or self._unsent):
                    self._flush_is_planned = False
                    return

    def flush_or_log(self) -> None:
        try:
            self.flush()
        except JobKitError as error:
            log.warning("The metrics could not be stored yet: %s", error)


_meters: dict[Store, Meter] = {}


def meter_for(store: Store) -> Meter:
    return _meters.get(store) or _meters.setdefault(store, Meter(store))


def listen_to(kit: JobKit) -> None:
    """Blinker connects a receiver to a sender only once, so a second call makes no job count twice."""
    for signal, receiver in _RECEIVERS.items():
        signal.connect(receiver, kit.sender)


def _started(_: object, job: JobInfo) -> None:
    waited = (job.history[-1].at - job.run_at).total_seconds()
    meter_for(signalling_store.get()).note(lambda totals: totals.waited(job.queue, waited))


def _heard(event: str, _: object, job: JobInfo) -> None:
    def count(totals: Totals) -> None:
        totals.count(job.name, event)
        if len(job.history) > 1 and (start := job.history[-2]).state is State.PROCESSING:
            totals.ran(job.name, (job.history[-1].at - start.at).total_seconds())

    meter_for(signalling_store.get()).note(count)


def _worker_stopped(_: object, **__: object) -> None:
    meter_for(signalling_store.get()).flush_or_log()


@atexit.register
def _flush_all() -> None:
    for meter in list(_meters.values()):
        meter.flush_or_log()


_RECEIVERS: dict[Signal, Callable[..., None]] = {
    signals.job_enqueued: partial(_heard, "enqueued"),
    signals.job_started: _started,
    signals.job_succeeded: partial(_heard, "succeeded"),
    signals.job_retrying: partial(_heard, "retried"),
    signals.job_failed: partial(_heard, "failed"),
    signals.job_cancelled: partial(_heard, "cancelled"),
    signals.worker_stopped: _worker_stopped,
}
