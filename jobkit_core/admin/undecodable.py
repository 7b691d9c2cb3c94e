"""Finds the waiting jobs and the schedules whose stored arguments no longer fit this app's records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from jobkit_core.backend import Backend
from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.failure import describe
from jobkit_core.model.job import AWAITING, ENQUEUED, SCHEDULED, Job
from jobkit_core.model.text import shortened
from jobkit_core.recurring.ticks import KIND, Schedule
from jobkit_core.registry import Registry
from jobkit_core.stores.contract import PAGE, pages
from jobkit_core.stores.query import Query

_SAMPLE = 100
_MOST_JOBS = 100_000  # of each state
_ANY_TIME = 2**62


@dataclass(slots=True)
class Group:
    """Those of one job name. `example` is the id of the first, and `reason` says what is wrong with that one."""

    name: str
    example: str
    reason: str
    size: int = 0


def jobs(backend: Backend, tenant: str | None, at_hand: Sequence[Job], *, thorough: bool) -> list[Group]:
    """Looks at the jobs `at_hand`, and at the oldest of each waiting state, which the oldest code wrote."""
    most = _MOST_JOBS if thorough else _SAMPLE

    def oldest() -> Iterator[Job]:
        # No index keeps enqueued jobs by id, so a sample of those must be at hand.
        for state in (ENQUEUED, SCHEDULED, AWAITING) if thorough else (SCHEDULED, AWAITING):
            found = pages(backend.store, Query(states=(state,), tenant=tenant), min(most, PAGE))
            yield from islice(chain.from_iterable(found), most)

    return _grouped(backend.registry, chain(oldest(), at_hand))


def schedules(backend: Backend, tenant: str | None, *, thorough: bool) -> list[Group]:
    """Leaves out declared schedules, since a worker stores its own again when it starts."""

    def added() -> Iterator[Schedule]:
        entries = backend.store.read(KIND) if thorough else backend.store.read_due(KIND, _ANY_TIME, PAGE)
        yield from (each for each in map(Schedule.of, entries) if not each.declared and tenant in (None, each.tenant))

    return _grouped(backend.registry, added())


def _grouped(registry: Registry, stored: Iterable[Job | Schedule]) -> list[Group]:
    if registry.job_types == [registry.batch]:  # a tool that has only the store
        return []
    groups: dict[str, Group] = {}
    counted: set[str] = set()  # a job may be in two samples
    for each in stored:
        try:
            if job_type := registry.by_name.get(each.name):
                job_type.codec.decode(each.args if each.payload is None else each.payload)
        except Exception as error:
            if (key := each.id if isinstance(each, Job) else each.key) not in counted:
                counted.add(key)
                if each.name not in groups:
                    groups[each.name] = Group(each.name, each.id, _reason(error))
                groups[each.name].size += 1
    return [groups[name] for name in sorted(groups)]


def _reason(error: Exception) -> str:
    """A custom serializer or a validator may raise anything."""
    failure = describe(error)
    return shortened(failure.message if isinstance(error, InvalidJob) else f"{failure.type}: {failure.message}", 300)
