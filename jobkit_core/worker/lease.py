"""A worker's hold on its jobs: the heartbeat, and what it carries each way."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from pydantic_core import to_json

from jobkit_core.client.backend import Backend
from jobkit_core.model import transitions
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.ids import new_token
from jobkit_core.model.job import PROCESSING, Job
from jobkit_core.model.text import storable
from jobkit_core.model.times import SECOND, micros
from jobkit_core.scheduling.roster import HEARTBEAT, PROFILE, Heartbeat, Member, Profile, heartbeat_interval
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import Entry, pages, pages_by_id, without_contents
from jobkit_core.stores.query import Query
from jobkit_core.worker.attempt import Attempt, Stop
from jobkit_core.worker.rescue import dismiss
from jobkit_core.worker.routines import Routine
from jobkit_core.worker.silence import Witness

_CHECK_INTERVAL, _IDLE_CHECK_INTERVAL = 0.4, 2.0
_CHECK_AFTER = SECOND // 2  # younger claims are mostly prefetched, and too many to read
_PARTING_LEASE = 3.0


def time_to_obey(settings: Settings) -> float:
    """How long an attempt may run on after it was told to stop."""
    return min(5.0, max(1.0, settings.shutdown_timeout))


class Lease:
    def __init__(
        self,
        backend: Backend,
        name: str,
        queues: list[str] | None,
        concurrency: int,
        schedules: list[str],
        refused_names: Collection[str] = (),
    ) -> None:
        self._backend = backend
        self._length = backend.settings.lease
        self._stopping = False
        self._profile = partial(
            Profile,
            name,
            storable(socket.gethostname()),
            os.getpid(),
            queues,
            concurrency,
            [each for each in backend.catalog.handled_names if each not in refused_names],
            schedules,
        )
        self._beating = threading.Lock()
        self._beaten_at = self._checked_at = -float("inf")
        self._healthy_since = 0.0
        self._last_check = self._stepped_back_from = 0  # on the store's clock
        self._told_to_stop: dict[Attempt, float] = {}
        self.owner = f"{name}:{new_token()}"
        self.member: Member | None = None
        self.valid_until = 0.0
        self.held: set[Attempt] = set()
        self.claiming: str | None = None  # the token of a claim whose jobs are not in `held` yet
        self.on_joining: Callable[[], None] = lambda: None
        self.witness = Witness(backend.store)
        self.routine = Routine("heartbeat", self._step)

    @property
    def healthy_for(self) -> float:
        """How long the heartbeats have succeeded without a break, in seconds."""
        now = time.monotonic()
        return 0.0 if self._is_broken(now) else now - self._healthy_since

    @property
    def stuck(self) -> list[Attempt]:
        """The attempts that were told to stop a while ago, and still run."""
        long_ago = time.monotonic() - time_to_obey(self._backend.settings)
        return [attempt for attempt, at in self._told_to_stop.items() if at < long_ago and not attempt.outcome]

    def valid_for(self, claim_began: float, then_valid_until: float) -> float:
        """Until when that claim's jobs may start. Heartbeats since then count, unless there was a break among them."""
        valid_until = self.valid_until  # read first, as a beat writes it last
        return valid_until if self._healthy_since <= claim_began else then_valid_until

    def beat(self) -> None:
        store = self._backend.store
        with self._beating:
            began = time.monotonic()
            now = store.now()
            heartbeat = Heartbeat(now, micros(self._length), self._stopping)
            profile = self.member.profile if self.member else self._profile(now)
            while True:
                known = store.read(HEARTBEAT, [self.owner])
                entry = Entry(
                    HEARTBEAT, self.owner, to_json(heartbeat).decode(), None, known[0].version if known else 0
                )
                if not store.swap([entry]):
                    break
            if not known or not self.member or began > self.valid_until:
                store.swap([Entry(PROFILE, self.owner, to_json(profile).decode())])
            ended = time.monotonic()
            if not known or self._is_broken(ended):
                self._healthy_since = ended
            joined, self.member = not self.member, Member(self.owner, profile, heartbeat)
            lapsed, self._beaten_at, self.valid_until = began > self.valid_until, began, began + self._length
        if joined:
            self.on_joining()
        if lapsed:
            self._backend.wakeups.jobs_are_due()

    def check_soon(self) -> None:
        self._checked_at = -float("inf")
        self.routine.wake()

    def announce_stop(self) -> None:
        """From now on the death of this process is not blamed on its jobs."""
        self._stopping = True
        self.routine.wake()

    def shorten(self) -> None:
        """The process may end at any moment now, and its jobs should not wait a whole lease after that."""
        self._stopping, self._length = True, min(self._length, _PARTING_LEASE)
        with suppress(JobKitError):  # the routine reports an outage, and keeps trying
            self.beat()
        self.routine.wake()

    def end(self) -> None:
        """Puts back whatever the store still thinks that this worker holds, and leaves the roster."""
        if self.member:
            with self._beating:
                dismiss(self._backend, self.owner, crashed=False)

    @property
    def _interval(self) -> float:
        return heartbeat_interval(self._length)

    def _is_broken(self, now: float) -> bool:
        return now - self._beaten_at > self._length / 2 + self._interval

    def _step(self) -> float:
        has_news = self.member and self.member.heartbeat.stopping != self._stopping
        if has_news or time.monotonic() - self._beaten_at >= self._interval * 0.9:
            self.beat()
        since_check = time.monotonic() - self._checked_at
        if since_check >= (_CHECK_INTERVAL * 0.9 if self.held else _IDLE_CHECK_INTERVAL):
            self._checked_at = time.monotonic()
            self._check_holdings()
        return min(_CHECK_INTERVAL, self._interval)

    def _check_holdings(self) -> None:
        """Compares what the store says that this worker holds with what it does hold."""
        store = self._backend.store
        now = store.now()
        running = [attempt for attempt in self.held.copy() if attempt.started_at and not attempt.outcome]
        self._store_notes(running)
        told = self._told_to_stop
        self._told_to_stop = {each: told.get(each, time.monotonic()) for each in running if each.stop_reason}
        if now < self._last_check:  # the claims from before this step of the clock now seem to lie ahead
            self._stepped_back_from = max(self._stepped_back_from, self._last_check + micros(self._length))
        self._last_check, older = now, max(now - _CHECK_AFTER, self._stepped_back_from)
        mine = Query(states=(PROCESSING,), owner=self.owner, started_before=older)
        owned = [without_contents(job) for page in pages(store, mine) for job in page]
        claiming = self.claiming  # read before `held`, as a claim moves from the one to the other
        held = {(attempt.job.id, attempt.job.token): attempt for attempt in self.held.copy()} if owned else {}
        unheld = []
        for job in owned:
            attempt = held.get((job.id, job.token))
            if attempt and job.read_notes().get("cancel"):
                attempt.stop(Stop.CANCEL)
            elif not attempt and job.token != claiming:
                unheld.append(job)
        tokens = {job.id: job.token for job in owned}
        for attempt in running:
            if (attempt.job.started_at or now) < older and tokens.get(attempt.job.id) != attempt.job.token:
                attempt.stop(Stop.LOST)
        # The reply to their claim was lost.
        claimed = {job.id: job.token for job in unheld}
        for page in pages_by_id(store, claimed):
            self._backend.recorder.apply(
                page,
                lambda job: transitions.put_back(job, now) if job.token == claimed[job.id] else None,
                wait=False,
            )

    def _store_notes(self, running: list[Attempt]) -> None:
        reported = {
            attempt.job.id: (attempt, attempt.notes)
            for attempt in running
            if attempt.notes is not attempt.notes_stored
            and attempt.stop_reason is not Stop.LOST
            and not attempt.row_is_frozen
        }

        def note(job: Job) -> Job | None:
            attempt, notes = reported[job.id]
            return job.noted(**notes) if notes and attempt.owns(job) else None

        for job in self._backend.recorder.apply([attempt.job for attempt, _ in reported.values()], note, wait=False):
            attempt, notes = reported[job.id]
            attempt.notes_stored = notes
