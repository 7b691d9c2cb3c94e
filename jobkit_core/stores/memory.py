"""The in-process store, for tests and trials. Nothing outlives the kit."""

import heapq
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.model.job import ENQUEUED, PROCESSING, Job
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE_BYTES, PAUSED_QUEUE, Claim, Entry, Head, Page, Store, claim_order, page_of
from jobkit_core.stores.query import Order, Query

_IndexKey = tuple[object, ...]  # a field of `Query`, and the values that it looks up
_HeapItem = tuple[int, int, str, int]  # claim order, then the job's version: a later version makes the item stale


class MemoryStore(Store, ForkAware):
    description = "memory://"
    durable = False

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._jobs: dict[str, Job] = {}
        self._index: dict[_IndexKey, set[str]] = {}
        self._queues: defaultdict[str, list[_HeapItem]] = defaultdict(list)
        self._entries: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        super().__init__()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def now(self) -> int:
        return time.time_ns() // 1000

    def insert(self, jobs: Sequence[Job]) -> str | None:
        with self._lock:
            for key in (jobs[0].idempotency_key, jobs[0].unique_key):
                for holder in self._index.get(("key", key), ()):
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
                item = heapq.heappop(self._queues[claim.queue])
                if job.name in claim.skip_names:
                    skipped.append(item)
                    continue
                self._remove(job.id)
                job.state, job.owner, job.token = PROCESSING, claim.owner, claim.token
                job.started_at = claim.now
                job.version += 1
                self._put(job)
                claimed.append(job.copy())
                size += job.characters
            for item in skipped:
                heapq.heappush(self._queues[claim.queue], item)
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
        heap = self._queues[queue]
        while heap:
            *_, job_id, version = heap[0]
            if (job := self._jobs.get(job_id)) and job.version == version:
                return job
            heapq.heappop(heap)
        del self._queues[queue]
        return None

    def _put(self, job: Job) -> None:
        self._jobs[job.id] = job
        for key in _index_keys(job):
            self._index.setdefault(key, set()).add(job.id)
        if job.state == ENQUEUED:
            heapq.heappush(self._queues[job.queue], (*claim_order(job), job.version))

    def _remove(self, job_id: str) -> None:
        for key in _index_keys(self._jobs.pop(job_id)):
            self._index[key].remove(job_id)
            if not self._index[key]:
                del self._index[key]

    def _remove_unchanged(self, jobs: Sequence[Job]) -> set[str]:
        lost = set()
        for job in jobs:
            if (stored := self._jobs.get(job.id)) and stored.version == job.version:
                self._remove(job.id)
            else:
                lost.add(job.id)
        return lost

    def _matching(self, query: Query) -> Iterator[Job]:
        keys: list[_IndexKey] = [("state", state) for state in query.every_state]
        if (field := query.narrowest_field) == "batch_id":
            keys = [(field, query.batch_id, state) for state in query.every_state]
        elif field in ("key", "parent_id", "parked_on", "unsettled"):
            keys = [(field, getattr(query, field))]
        ids = chain.from_iterable(self._index.get(key, ()) for key in keys)
        return filter(query.matches, map(self._jobs.__getitem__, ids))


def _index_keys(job: Job) -> list[_IndexKey]:
    keys: list[_IndexKey] = [("state", job.state), *(("parent_id", parent) for parent in job.parent_ids)]
    keys += [("key", key) for key in (job.unique_key, job.idempotency_key) if key]
    if job.batch_id:
        keys.append(("batch_id", job.batch_id, job.state))
    if job.parked_on:
        keys.append(("parked_on", job.parked_on))
    if job.unsettled:
        keys.append(("unsettled", True))
    return keys
