"""The in-process store, for tests and trials. Nothing outlives the kit."""

import heapq
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

from jobkit_core.concurrency.forks import reset_after_fork
from jobkit_core.model.job import ENQUEUED, PROCESSING, Job
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE_BYTES, PAUSED_QUEUE, Claim, Entry, Head, Page, Store, claim_order, page_of
from jobkit_core.stores.query import Order, Query

_Label = tuple[str | None, ...]
_Place = tuple[int, int, str, int]  # claim order, then the version that it was true for


class MemoryStore(Store):
    description = "memory://"
    durable = False

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._jobs: dict[str, Job] = {}
        self._labelled: dict[_Label, set[str]] = {}
        self._queues: defaultdict[str, list[_Place]] = defaultdict(list)
        self._entries: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def now(self) -> int:
        return time.time_ns() // 1000

    def insert(self, jobs: Sequence[Job]) -> str | None:
        with self._lock:
            for key in (jobs[0].idempotency_key, jobs[0].unique_key):
                for holder in self._labelled.get(("key", key), ()):
                    if holder != jobs[0].id:
                        return holder
            for job in jobs:
                if job.id not in self._jobs:
                    self._put(job.copy())
        return None

    def heads(self) -> list[Head]:
        with self._lock:
            served = [queue for queue in self._queues if queue not in self._entries[PAUSED_QUEUE]]
            return [Head(job.queue, job.priority, job.run_at) for job in map(self._head, served) if job]

    def claim(self, claim: Claim) -> list[Job]:
        claimed: list[Job] = []
        skipped, size = [], 0
        with self._lock:
            while len(claimed) < claim.limit and size < PAGE_BYTES:
                job = self._head(claim.queue)
                if job is None or job.priority < claim.min_priority:
                    break
                place = heapq.heappop(self._queues[claim.queue])
                if job.name in claim.skip_names:
                    skipped.append(place)
                    continue
                self._remove(job.id)
                job.state, job.owner, job.token = PROCESSING, claim.owner, claim.token
                job.started_at = claim.now
                job.version += 1
                self._put(job)
                claimed.append(job.copy())
                size += job.characters
            for place in skipped:
                heapq.heappush(self._queues[claim.queue], place)
        return claimed

    def update(self, jobs: Sequence[Job]) -> set[str]:
        with self._lock:
            lost = self._remove_unchanged(jobs)
            for job in jobs:
                if job.id not in lost:
                    stored = job.copy()
                    stored.version += 1
                    self._put(stored)
        return lost

    def delete(self, jobs: Sequence[Job]) -> set[str]:
        with self._lock:
            return self._remove_unchanged(jobs)

    def get(self, ids: Collection[str]) -> list[Job]:
        with self._lock:
            return [self._jobs[job_id].copy() for job_id in set(ids) if job_id in self._jobs]

    def find(self, query: Query, limit: int) -> list[Job]:
        first = heapq.nlargest if query.order is Order.NEWEST else heapq.nsmallest
        key = attrgetter("run_at", "id") if query.order is Order.DUE else attrgetter("id")
        with self._lock:
            return [job.copy() for job in first(limit, self._matching(query), key=key)]

    def sizes(self, ids: Collection[str]) -> dict[str, int]:
        with self._lock:
            return {job_id: self._jobs[job_id].characters for job_id in ids if job_id in self._jobs}

    def page(self, query: Query, limit: int, expected: int = 0) -> Page:
        return page_of(self.find(query, limit), limit)  # copies share their text, so they take little memory

    def count(self, query: Query, cap: int | None = None) -> int:
        with self._lock:
            return sum(1 for _ in islice(self._matching(query), cap))

    def read(self, kind: str, keys: Collection[str] | None = None) -> list[Entry]:
        with self._lock:
            entries = self._entries[kind]
            return [entries[key] for key in (entries if keys is None else set(keys)) if key in entries]

    def read_due(self, kind: str, due_by: int, limit: int) -> list[Entry]:
        due = [entry for entry in self.read(kind) if entry.due_at is not None and entry.due_at <= due_by]
        return heapq.nsmallest(limit, due, key=attrgetter("due_at", "key"))

    def swap(self, entries: Sequence[Entry]) -> set[str]:
        lost = set()
        with self._lock:
            for entry in entries:
                stored = self._entries[entry.kind]
                if entry.version != (stored[entry.key].version if entry.key in stored else 0):
                    lost.add(entry.key)
                elif entry.value is None:
                    stored.pop(entry.key, None)
                else:
                    stored[entry.key] = replace(entry, version=entry.next_version())
        return lost

    def close(self) -> None:
        """There is nothing to close, and the jobs stay."""

    def _head(self, queue: str) -> Job | None:
        places = self._queues[queue]
        while places:
            *_, job_id, version = places[0]
            if (job := self._jobs.get(job_id)) and job.version == version:
                return job
            heapq.heappop(places)
        del self._queues[queue]
        return None

    def _put(self, job: Job) -> None:
        self._jobs[job.id] = job
        for label in _labels(job):
            self._labelled.setdefault(label, set()).add(job.id)
        if job.state == ENQUEUED:
            heapq.heappush(self._queues[job.queue], (*claim_order(job), job.version))

    def _remove(self, job_id: str) -> None:
        for label in _labels(self._jobs.pop(job_id)):
            self._labelled[label].remove(job_id)
            if not self._labelled[label]:
                del self._labelled[label]

    def _remove_unchanged(self, jobs: Sequence[Job]) -> set[str]:
        lost = set()
        for job in jobs:
            if (stored := self._jobs.get(job.id)) and stored.version == job.version:
                self._remove(job.id)
            else:
                lost.add(job.id)
        return lost

    def _matching(self, query: Query) -> Iterator[Job]:
        ids = chain.from_iterable(self._labelled.get(label, ()) for label in _narrowest_labels(query))
        return filter(query.matches, map(self._jobs.__getitem__, ids))


def _labels(job: Job) -> list[_Label]:
    labels: list[_Label] = [("state", job.state), *(("parent", parent) for parent in job.parent_ids)]
    labels += [("key", key) for key in (job.unique_key, job.idempotency_key) if key]
    if job.batch_id:
        labels.append(("batch", job.batch_id, job.state))
    if job.parked_on:
        labels.append(("parked", job.parked_on))
    if job.unsettled:
        labels.append(("unsettled",))
    return labels


def _narrowest_labels(query: Query) -> Iterable[_Label]:
    states = query.every_state
    if query.key:
        return [("key", query.key)]
    if query.parent_id:
        return [("parent", query.parent_id)]
    if query.parked_on:
        return [("parked", query.parked_on)]
    if query.unsettled:
        return [("unsettled",)]
    if query.batch_id:
        return [("batch", query.batch_id, state) for state in states]
    return [("state", state) for state in states]
