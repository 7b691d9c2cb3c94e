"""Takes the next jobs in as few round trips as it can. The plain way is one for the heads, and one for each queue."""

import sys
import time
from collections.abc import Mapping, Sequence

from jobkit_core.model.job import MIN_PRIORITY, Job
from jobkit_core.stores.contract import Claim, Head, Store, may_be_full
from jobkit_core.worker.queue_order import QueueOrder

_RUSHED_CLAIM = 100
_HEADS_HOLD_IN_A_RUSH = 0.1  # no longer than prefetched jobs wait anyway


class Picker:
    def __init__(self, store: Store, queues: Sequence[str] | Mapping[str, float] | None) -> None:
        self._store = store
        self._order = QueueOrder(queues)
        self._heads: list[Head] = []
        self._heads_hold_until = 0.0
        self._lone_queue: str | None = None  # the last time that there were jobs, they were all here
        self._most = sys.maxsize
        self.took_the_last = False  # `False` if that is not known

    def pick(self, claim: Claim) -> list[Job]:
        """Chooses the claim's queue and lowest priority."""
        limit = min(claim.limit, self._most)
        jobs = self._pick(claim._replace(limit=limit))
        # A server may read and lock every job that it measures, so it is not asked for many more than will fit.
        if len(jobs) < limit and may_be_full(jobs):
            self._most, self.took_the_last = 2 * len(jobs), False
        else:
            self._most = max(self._most, 2 * len(jobs))
        return jobs

    def _pick(self, claim: Claim) -> list[Job]:
        self.took_the_last = False
        if self._lone_queue and (jobs := self._store.claim_lone_queue(claim._replace(queue=self._lone_queue))):
            self.took_the_last = len(jobs) < claim.limit
            return jobs
        # Asking for the heads waits behind the completer's write, which would keep claims and writes in lockstep.
        if time.monotonic() < self._heads_hold_until and (jobs := self._from_heads(claim)):
            return jobs
        self._heads = self._store.heads()
        self._heads_hold_until = time.monotonic() + _HEADS_HOLD_IN_A_RUSH
        jobs = self._from_heads(claim)
        if self._heads:
            self._lone_queue = jobs[0].queue if jobs and len(self._heads) == 1 else None
        return jobs

    def _from_heads(self, claim: Claim) -> list[Job]:
        def take(queue: str, limit: int, floor: int) -> list[Job]:
            return self._store.claim(claim._replace(queue=queue, limit=limit, min_priority=floor))

        jobs = self._order.claim(self._heads, claim.limit, take)
        if not jobs and claim.skip_names:  # a head that is skipped must not hold other queues to its priority
            jobs = self._order.claim(self._heads, claim.limit, lambda queue, limit, _: take(queue, limit, MIN_PRIORITY))
        if len(jobs) < max(claim.limit, _RUSHED_CLAIM):
            self._heads_hold_until = 0.0
        return jobs
