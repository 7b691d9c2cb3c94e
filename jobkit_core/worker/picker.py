"""Takes the next jobs, in as few round trips as it can. `QueueOrder` says from which queues, and how many from each."""

import heapq
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from operator import attrgetter, itemgetter

from jobkit_core.fairness import Level, QueueHeads, Turns, in_turns, queues_in
from jobkit_core.model.job import MIN_PRIORITY, Job, wait_key
from jobkit_core.stores.contract import Claim, Store, may_be_full
from jobkit_core.stores.wait_keys import ALL_READY

Take = Callable[[str, int, int], list[Job]]
"""Claims up to so many jobs of a queue, down to a priority."""
_MOST_SHARING = 4  # each queue costs a round trip, so with more they take turns from one claim to the next


class Picker:
    """The plain way costs one round trip for the heads, and one for each queue."""

    def __init__(self, store: Store, queues: Sequence[str] | Mapping[str, float] | None) -> None:
        self._store = store
        self._order = QueueOrder(queues)
        self._turns = Turns(store)
        self._lone_queue: str | None = None  # the last time that there were jobs, they all had one wait key here
        self._most = sys.maxsize
        self.took_the_last = False  # `False` if that is not known

    def pick(self, claim: Claim) -> list[Job]:
        """Chooses the claim's queue and keys. Returns the jobs in the order in which they should start."""
        limit = min(claim.limit, self._most)
        jobs = self._pick(claim._replace(each=limit, limit=limit))
        # A server may read and lock every job that it measures, so it is not asked for many more than will fit.
        if len(jobs) < limit and may_be_full(jobs):
            self._most, self.took_the_last = 2 * len(jobs), False
        else:
            self._most = max(self._most, 2 * len(jobs))
        return jobs

    def _pick(self, claim: Claim) -> list[Job]:
        if self._lone_queue and (jobs := self._store.claim_alone(claim._replace(queue=self._lone_queue))) is not None:
            self.took_the_last = len(jobs) < claim.limit
            return _oldest_first(jobs)
        found = queues_in(self._store, [ALL_READY])
        queues = {each.queue: each for each in found if not each.heads[0].paused}

        def take(queue: str, limit: int, floor: int) -> list[Job]:
            return self._take(queues[queue], claim._replace(queue=queue, limit=limit), floor)

        jobs = self._order.claim(queues, claim.limit, take)
        if not jobs and claim.skip_names:  # a head that is skipped must not hold other queues to its priority
            jobs = self._order.claim(queues, claim.limit, lambda queue, limit, _: take(queue, limit, MIN_PRIORITY))
        is_alone = bool(jobs) and len(found) == len(found[0].heads) == 1
        if found:
            self._lone_queue = jobs[0].queue if is_alone else None
        self.took_the_last = bool(jobs) and len(found) == 1 and _is_emptied(found[0], jobs, claim.limit)
        return jobs

    def _take(self, queue: QueueHeads, claim: Claim, floor: int) -> list[Job]:
        """Levels with one tenant each share a claim. One with several ends it, as any of them may have more jobs."""
        jobs: list[Job] = []
        unshared: list[str] = []

        def rest() -> Claim:
            return claim._replace(each=claim.limit - len(jobs), limit=claim.limit - len(jobs))

        for level in queue.levels(self._store):
            if level.heads[0].priority < floor:
                break
            if len(level.heads) == 1 and not level.is_cut:
                unshared.append(level.heads[0].key)
                continue
            jobs += self._take_by_priority(rest(), unshared)
            unshared = []
            if not _has_room(jobs, claim.limit):
                return jobs
            if shared := self._take_in_turns(rest(), level):
                return jobs + shared
        return jobs + self._take_by_priority(rest(), unshared)

    def _take_by_priority(self, claim: Claim, keys: list[str]) -> list[Job]:
        jobs = _oldest_first(self._store.claim(claim._replace(keys=keys))) if keys else []
        self._turns.have_served(keys[:1])  # so that a tenant that comes later goes first
        return sorted(jobs, key=attrgetter("priority"), reverse=True) if len(keys) > 1 else jobs

    def _take_in_turns(self, claim: Claim, level: Level) -> list[Job]:
        if not (keys := self._turns.next_keys(level, claim.limit)):
            return []
        by_tenant: defaultdict[str | None, list[Job]] = defaultdict(list)
        for job in _oldest_first(self._store.claim(claim._replace(keys=keys, each=max(1, claim.limit // len(keys))))):
            by_tenant[job.tenant].append(job)
        self._turns.found(sum(map(len, by_tenant.values())), claim.limit)
        priority = level.heads[0].priority
        shares = {wait_key(None, claim.queue, priority, tenant): jobs for tenant, jobs in by_tenant.items()}
        served = [key for key in keys if key in shares]
        self._turns.have_served(keys[: keys.index(served[-1]) + 1] if served else keys, level)
        return in_turns(shares[key] for key in served)


def _is_emptied(queue: QueueHeads, claimed: list[Job], limit: int) -> bool:
    """It is known only where one claim asked all of the queue's tenants, and each had less than its share."""
    heads = queue.heads
    if queue.is_cut or heads[0].level != heads[-1].level:
        return False
    return max(Counter(map(attrgetter("tenant"), claimed)).values()) < limit // len(heads)


def _oldest_first(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=attrgetter("run_at", "id"))


class QueueOrder:
    def __init__(self, queues: Sequence[str] | Mapping[str, float] | None) -> None:
        self._queues = queues
        self._served: dict[str, float] = {}  # by weight: jobs taken, divided by the weight

    def claim(self, filled: Mapping[str, QueueHeads], wanted: int, take: Take) -> list[Job]:
        if self._queues is None:
            return self._by_priority_and_age(filled, wanted, take)
        queues = [queue for queue in self._queues if queue in filled]
        if isinstance(self._queues, Mapping):
            return self._by_weight({queue: self._queues[queue] for queue in queues}, wanted, take)
        jobs: list[Job] = []
        for queue in queues:
            if _has_room(jobs, wanted):
                jobs += take(queue, wanted - len(jobs), MIN_PRIORITY)
        return jobs

    def _by_priority_and_age(self, filled: Mapping[str, QueueHeads], wanted: int, take: Take) -> list[Job]:
        """All queues as one. A queue is served only down to the priority that waits in the next."""
        ranked = sorted(filled.values(), key=attrgetter("rank"))
        priorities = [*(each.heads[0].priority for each in ranked), MIN_PRIORITY]
        jobs: list[Job] = []
        for each, floor in zip(ranked, priorities[1:], strict=True):
            jobs += take(each.queue, wanted - len(jobs), floor)
            if not _has_room(jobs, wanted) or (jobs and floor < priorities[0]):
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
