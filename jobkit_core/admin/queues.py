"""Pausing queues, and reporting on them."""

from jobkit_core.api.info import QueueInfo
from jobkit_core.backend import Backend
from jobkit_core.model.job import ENQUEUED
from jobkit_core.model.times import to_datetime
from jobkit_core.stores.contract import PAUSED_QUEUE, Entry
from jobkit_core.stores.query import Order, Query


def set_paused(backend: Backend, queue: str, paused: bool) -> None:
    store = backend.store
    while bool(entries := store.read(PAUSED_QUEUE, [queue])) != paused:
        version = entries[0].version if entries else 0
        store.swap([Entry(PAUSED_QUEUE, queue, "true" if paused else None, version=version)])
    backend.wakeups.jobs_are_due()


def list_queues(backend: Backend, tenant: str | None, cap: int | None = None) -> list[QueueInfo]:
    """A tenant sees only the queues that hold its jobs, since a queue's name may tell of another's.

    Depths are counted up to `cap`. Finding the oldest job reads a whole queue, so one that deep reports
    the job that is next in line instead, or none if it is paused or seen by a tenant.
    """
    store = backend.store
    paused = {entry.key for entry in store.read(PAUSED_QUEUE)}
    heads = {head.queue: head.run_at for head in store.heads()}
    workers = backend.workers.live()
    queues = []
    for name in sorted(paused.union(heads, *(each.profile.queues or () for each in workers))):
        due = due_in(name, tenant)
        depth = store.count(due, cap) if name in heads or name in paused else 0
        if depth == cap:
            oldest = heads.get(name) if tenant is None else None
        else:
            oldest = next((job.run_at for job in store.find(due, 1)), None) if depth else None
        if depth or tenant is None:
            serving = [each.id for each in workers if each.profile.serves(name)]
            queues.append(QueueInfo(name, depth, to_datetime(oldest) if oldest else None, name in paused, serving))
    return queues


def due_in(queue: str, tenant: str | None) -> Query:
    return Query(states=(ENQUEUED,), queue=queue, tenant=tenant, order=Order.DUE)
