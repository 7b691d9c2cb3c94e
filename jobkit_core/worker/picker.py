"""Takes the next jobs, in as few round trips as it can. `QueueOrder` says from which queues, and how many from each."""

import heapq
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from operator import itemgetter

from jobkit_core.model.job import MIN_PRIORITY, Job
from jobkit_core.stores.contract import Claim, Head, Store, may_be_full

_RUSHED_CLAIM = 100
_HEADS_HOLD_IN_A_RUSH = 0.1  # no longer than prefetched jobs wait anyway
Take = Callable[[str, int, int], list[Job]]
"""Claims up to so many jobs of a queue, down to a priority."""
_MOST_SHARING = 4  # each queue costs a round trip, so with more they take turns from one claim to the next


class Picker:
    """The plain way costs one round trip for the heads, and one for each queue."""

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


class QueueOrder:
    def __init__(self, queues: Sequence[str] | Mapping[str, float] | None) -> None:
        self._queues = queues
        self._served: dict[str, float] = {}  # by weight: jobs taken, divided by the weight

    def claim(self, heads: Sequence[Head], wanted: int, take: Take) -> list[Job]:
        if self._queues is None:
            return self._by_priority_and_age(heads, wanted, take)
        filled = {head.queue for head in heads}
        queues = [queue for queue in self._queues if queue in filled]
        if isinstance(self._queues, Mapping):
            return self._by_weight({queue: self._queues[queue] for queue in queues}, wanted, take)
        jobs: list[Job] = []
        for queue in queues:
            if _has_room(jobs, wanted):
                jobs += take(queue, wanted - len(jobs), MIN_PRIORITY)
        return jobs

    def _by_priority_and_age(self, heads: Sequence[Head], wanted: int, take: Take) -> list[Job]:
        """All queues as one. A queue is served only down to the priority that waits in the next."""
        ranked = sorted(heads, key=lambda head: (-head.priority, head.run_at))
        jobs: list[Job] = []
        for position, head in enumerate(ranked, 1):
            floor = ranked[position].priority if position < len(ranked) else MIN_PRIORITY
            jobs += take(head.queue, wanted - len(jobs), floor)
            if not _has_room(jobs, wanted) or (jobs and floor < ranked[0].priority):
                break
        return jobs

    def _by_weight(self, weights: dict[str, float], wanted: int, take: Take) -> list[Job]:
        """The queue that is furthest behind its share goes next. An empty one saves up no credit."""
        if not weights:
            return []
        level = min((self._served[queue] for queue in weights if queue in self._served), default=0.0)
        served = self._served = {queue: self._served.get(queue, level) - level for queue in weights}
        behind = sorted(weights, key=lambda queue: (served[queue] + 1 / weights[queue], queue))
        jobs: list[Job] = []
        while behind and _has_room(jobs, wanted):
            sharing, behind = behind[:_MOST_SHARING], behind[_MOST_SHARING:]
            jobs += self._share({queue: weights[queue] for queue in sharing}, wanted - len(jobs), take)
        return jobs

    def _share(self, weights: dict[str, float], wanted: int, take: Take) -> list[Job]:
        def turns(queue: str) -> Iterator[tuple[float, str]]:
            return ((self._served[queue] + turn / weights[queue], queue) for turn in count(1))

        places: defaultdict[str, list[float]] = defaultdict(list)
        for place, queue in islice(heapq.merge(*map(turns, weights)), wanted):
            places[queue].append(place)
        ranked: list[tuple[float, Job]] = []
        for queue, own in places.items():
            jobs = take(queue, len(own), MIN_PRIORITY)
            ranked += zip(own, jobs, strict=False)
            # A queue that ran out forfeits its other turns. One whose jobs are large keeps them.
            self._served[queue] = own[-1] if _has_room(jobs, len(own)) else own[len(jobs) - 1]
        return [job for _, job in sorted(ranked, key=itemgetter(0))]


def _has_room(jobs: Sequence[Job], wanted: int) -> bool:
    """After a claim that stopped at its size, the next queue's jobs would overtake those that were left."""
    return len(jobs) < wanted and not may_be_full(jobs)
