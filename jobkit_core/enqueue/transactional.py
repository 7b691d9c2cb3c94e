"""`session=`: the jobs exist if and only if the user's transaction commits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection
from sqlalchemy.exc import StatementError

from jobkit_core.concurrency.threads import blocking, run_now
from jobkit_core.enqueue.commits import Pending, after_commit, after_commit_attempt
from jobkit_core.enqueue.creator import insert
from jobkit_core.enqueue.drafts import Draft
from jobkit_core.enqueue.enqueuer import Enqueuer
from jobkit_core.enqueue.outbox import Outbox, parcel
from jobkit_core.enqueue.sessions import SyncSide, UserSession, bind_of, connection_of, elsewhere, join, off_the_loop
from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.job import Job
from jobkit_core.stores.contract import Joined, NewJobs, Store
from jobkit_core.stores.query import Query


async def store_in_session(
    enqueuer: Enqueuer, drafts: Sequence[Draft], given: object, seen_by: str | None, on_loop: bool
) -> str | None:
    session = UserSession(given)
    if session.is_async and not on_loop:
        raise InvalidJob("An async session needs the async manager: await jobs.enqueue(..., session=session).")
    # With an outbox, enqueueing needs only the app's database, and so works while the store is away.
    now = await blocking(on_loop, (enqueuer.outbox.store if enqueuer.outbox else enqueuer.store).now)
    return await session.run(partial(_store, enqueuer, drafts, seen_by, now), on_loop, enqueuer.loops)


def _store(enqueuer: Enqueuer, drafts: Sequence[Draft], seen_by: str | None, now: int, session: SyncSide) -> str | None:
    store = enqueuer.store
    try:
        jobs = insert(_destination(enqueuer, session), drafts, seen_by, now)
    except StatementError as error:
        error.hide_parameters = True  # they hold the jobs' secrets
        raise
    if isinstance(jobs, str):
        return jobs
    if store.durable and enqueuer.observers.watch_creation(jobs):
        # A session that is bound to a connection may be only a part of that connection's transaction.
        if isinstance(bind := bind_of(session), Connection):
            announce = partial(_announce_if_stored, enqueuer, jobs)
            after_commit_attempt(bind).add(partial(off_the_loop, bind.connection.dbapi_connection, announce))
        else:
            after_commit(session).add(partial(_announce, enqueuer, jobs))
    return None


def _destination(enqueuer: Enqueuer, session: SyncSide) -> NewJobs:
    store, outbox = enqueuer.store, enqueuer.outbox
    if not store.durable:
        return _AfterCommit(enqueuer, after_commit(session))
    connection = connection_of(session)
    # The outbox is asked first, as the store may be away.
    if outbox and outbox.store.description != store.description and (joined := join(outbox.store, connection)):
        if bind_of(session) is connection:
            outbox.relays_late, pending = True, after_commit_attempt(connection)
        else:
            pending = after_commit(session)
        return _ThroughOutbox(store, outbox, joined, pending, connection.connection.dbapi_connection)
    if joined := join(store, connection):
        return joined
    now_at = f" (it is {outbox.store.description})" if outbox else ""
    raise elsewhere(store, "session=", f"set JOBKIT_OUTBOX_URL to it{now_at}")


def _announce(enqueuer: Enqueuer, jobs: Sequence[Job]) -> None:
    run_now(enqueuer.creator.announce(jobs, False))


def _announce_if_stored(enqueuer: Enqueuer, jobs: Sequence[Job]) -> None:
    first = [jobs[0].id]  # the others share its fate
    if (enqueuer.outbox and enqueuer.outbox.waiting(first)) or enqueuer.store.get(first):
        _announce(enqueuer, jobs)


@dataclass(frozen=True)
class _Relay:
    outbox: Outbox
    jobs: Sequence[Job]
    unrelayed: list[Sequence[Job]]  # shared by a transaction's enqueues, so that the first relays them all
    dbapi_connection: object

    def __call__(self) -> None:
        parcels, self.unrelayed[:] = self.unrelayed[:], ()
        if parcels:
            off_the_loop(self.dbapi_connection, partial(self.outbox.relay_after_commit, parcels))


@dataclass(frozen=True)
class _ThroughOutbox:
    store: Store
    outbox: Outbox
    joined: Joined
    pending: Pending
    dbapi_connection: object

    def insert(self, jobs: Sequence[Job]) -> None:
        if jobs[0].has_key:
            raise InvalidJob(
                "unique_key and idempotency_key cannot go through the outbox, as only the store knows who holds a "
                "key. Enqueue this job without session=, or keep the jobs in the session's database."
            )
        self.joined.add(parcel(jobs))
        unrelayed = next((each.unrelayed for each in self._relays()), [])
        unrelayed.append(jobs)
        self.pending.add(_Relay(self.outbox, jobs, unrelayed, self.dbapi_connection))

    def find(self, query: Query, limit: int) -> list[Job]:
        return []  # only keys are looked for, and `insert` refuses those

    def _relays(self) -> Iterator[_Relay]:
        return (each for each in self.pending.callbacks if isinstance(each, _Relay) and each.outbox is self.outbox)

    def get(self, ids: Collection[str]) -> list[Job]:
        uncommitted = [job for each in self._relays() for job in each.jobs if job.id in ids]
        others = set(ids).difference(job.id for job in uncommitted)

        def committed() -> list[Job]:
            # Read, not relayed: on SQLite the session may hold the write lock. Jobs move from here to the store.
            return self.outbox.waiting(others) + self.store.get(others)

        return uncommitted + (off_the_loop(self.dbapi_connection, committed) if others else [])


@dataclass(frozen=True)
class _DeferredInsert:
    enqueuer: Enqueuer
    jobs: Sequence[Job]

    def __call__(self) -> None:
        if self.enqueuer.store.insert(self.jobs) is None:
            _announce(self.enqueuer, self.jobs)
            self.enqueuer.workflows.settle(self.jobs)


@dataclass(frozen=True)
class _AfterCommit:
    """The memory store as it will be once the session has committed."""

    enqueuer: Enqueuer
    pending: Pending

    def insert(self, jobs: Sequence[Job]) -> str | None:
        keys = filter(None, (jobs[0].idempotency_key, jobs[0].unique_key))
        holders = [job for key in keys for job in self.find(Query(key=key), 1)]
        # Also on a match: if that job starts before the commit, this one must still run after it.
        self.pending.add(_DeferredInsert(self.enqueuer, jobs))
        return holders[0].id if holders else None

    def get(self, ids: Collection[str]) -> list[Job]:
        return [*self.enqueuer.store.get(ids), *(job for job in self._uncommitted() if job.id in ids)]

    def find(self, query: Query, limit: int) -> list[Job]:
        return [*self.enqueuer.store.find(query, limit), *filter(query.matches, self._uncommitted())][:limit]

    def _uncommitted(self) -> list[Job]:
        inserts = (each for each in self.pending.callbacks if isinstance(each, _DeferredInsert))
        return [job for each in inserts if each.enqueuer is self.enqueuer for job in each.jobs]
