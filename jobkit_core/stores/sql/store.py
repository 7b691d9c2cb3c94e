"""The store for every SQL database. What differs between them is in its `Connections` and its `Dialect`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from threading import Event
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, inspect, make_url
from sqlalchemy.exc import ArgumentError

from jobkit_core.model.job import ENQUEUED, PROCESSING, Job, all_values
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import Claim, Entry, Head, Joined, Store, in_pages
from jobkit_core.stores.durable import DurableStore
from jobkit_core.stores.formats import prepare
from jobkit_core.stores.query import Order, Query
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.sql.generic.connections import Connections, Writer
from jobkit_core.stores.sql.generic.dialect import Dialect, Row
from jobkit_core.stores.sql.layout import SqlLayout, schema_sql
from jobkit_core.stores.sql.packing import batches
from jobkit_core.stores.sql.selects import Selects, is_narrowed
from jobkit_core.stores.urls import unreadable_url

_POLL_INTERVAL = 0.2
_MOST_SORTED = 50_000
_MOST_LINKS = 10_000  # in one statement


class SqlStore(DurableStore):
    def __init__(
        self,
        settings: Settings,
        folder: Path,
        connections: type[Connections] = Connections,
        dialect: type[Dialect] = Dialect,
    ) -> None:
        url = _parse_url(settings.url)
        super().__init__(settings, connections.describe(url, folder))
        self._connections = connections(url, folder, settings, self._retrier, self._call)
        self._dialect_for = partial(dialect, self._connections, settings.namespace)
        self._use_schema()
        self._same_database: WeakSet[Engine] = WeakSet()
        self.longest_batch = dialect.longest_batch
        if connections.is_local:  # the clock is this machine's, so there is no reading to cache
            self.now = self.known_now = self._connections.read_clock  # type: ignore[method-assign]

    def insert(self, jobs: Sequence[Job]) -> str | None:
        first = jobs[0]
        if len(jobs) == 1 and not (first.parents or first.has_key):  # the commonest call needs none of the steps below
            self.dialect.insert_one(first)
            return None
        if first.has_key and (holder := self.dialect.known_holder(first)) not in (None, first.id):
            return holder
        insertion = _Insertion(self.dialect, jobs)
        return self._connections.write(insertion.run, atomic=insertion.statements > 1, written=jobs)

    def heads(self) -> list[Head]:
        return self.dialect.heads()

    def claim(self, claim: Claim) -> list[Job]:
        return self._as_claimed(self.dialect.claim(claim), claim)

    def _as_claimed(self, jobs: list[Job], claim: Claim) -> list[Job]:
        for job in jobs:
            job.state, job.queue = PROCESSING, claim.queue
            job.started_at, job.owner, job.token = claim.now, claim.owner, claim.token
        jobs.sort(key=attrgetter("run_at", "id"))  # as `claim_order`, without a Python call for each job
        return sorted(jobs, key=attrgetter("priority"), reverse=True)

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self.dialect.update(jobs)

    def delete(self, jobs: Sequence[Job]) -> set[str]:
        def delete(writer: Writer) -> set[str]:
            lost = self.dialect.delete_unchanged(writer, jobs)
            if links := _links_of([job for job in jobs if job.id not in lost]):
                self.dialect.delete_links(writer, links)
            return lost

        return self._connections.write(delete, atomic=True)

    def get(self, ids: Collection[str]) -> list[Job]:
        return self.dialect.get(ids) if ids else []

    def sizes(self, ids: Collection[str]) -> dict[str, int]:
        def sizes(connection: Connection) -> dict[str, int]:
            found = (self.dialect.rows(connection, self.dialect.sizes_by_ids, ids=some) for some in in_pages(ids))
            return {job_id: size for rows in found for job_id, size in rows}

        return self._connections.read(sizes)

    def find(self, query: Query, limit: int) -> list[Job]:
        if (ids := self.dialect.find_ids(query, limit)) is not None:
            return sorted(filter(query.matches, self.get(ids)), key=attrgetter("run_at"))
        return [Job(*row) for row in self._connections.read(partial(self._find, query, limit))]

    def find_sizes(self, query: Query, limit: int) -> list[tuple[str, int]]:
        if (ids := self.dialect.find_ids(query, limit)) is not None:
            sizes = self.sizes(ids)
            return [(job_id, sizes[job_id]) for job_id in ids if job_id in sizes]
        rows = self._connections.read(partial(self._find, query, limit, sizes=True))
        return [(job_id, size) for job_id, size in rows]

    def count(self, query: Query, cap: int | None = None) -> int:
        def count(connection: Connection) -> int:
            selects = self._selects_for(connection, query, ordered_by_id=False)
            return int(connection.execute(*selects.count(query, cap)).scalar_one())

        return self._connections.read(count)

    def read(self, kind: str, keys: Collection[str] | None = None) -> list[Entry]:
        dialect = self.dialect
        return dialect.entries(dialect.of_kind, kind=kind) if keys is None else dialect.entries_by_key(kind, keys)

    def read_due(self, kind: str, due_by: int, limit: int) -> list[Entry]:
        return self.dialect.entries(self.dialect.due, kind=kind, due_by=due_by, limit=limit)

    def swap(self, entries: Sequence[Entry]) -> set[str]:
        if not entries:
            return set()
        added: list[Row] = []
        changed: list[Row] = []
        dropped: list[Row] = []
        for entry in sorted(entries, key=attrgetter("key")):  # one order of locks for all writers
            if entry.version or entry.value is None:
                (dropped if entry.value is None else changed).append((*_row_of(entry), entry.version))
            else:
                added.append(_row_of(entry))
        won = self._connections.write(lambda writer: self.dialect.swap(writer, added, changed, dropped))
        return {entry.key for entry in entries} - won

    def listen(self, wake: Callable[[], None], stop: Event) -> None:
        if self._connections.listen(wake, stop):
            return
        seen: list[Head] = []
        while not stop.wait(_POLL_INTERVAL):
            if (heads := self.heads()) and heads != seen:
                wake()
            seen = heads

    def join(self, connection: Connection) -> Joined | None:
        if connection.engine not in self._same_database:
            if not self.dialect.is_own_database(connection):
                return None
            self._same_database.add(connection.engine)
        # Only SQLite gets here unopened. The user may hold its one write lock, so their transaction makes the tables.
        if not self._opened:
            prepare(SqlLayout(connection, self.dialect), self._settings, self._retrier)
        self.dialect.on_join(connection)
        return _Joined(self.dialect, connection, partial(self._find_joined, connection))

    def schema_sql(self) -> str:
        """It names a schema only if the settings do, and the database has schemas."""
        return schema_sql(self._dialect_for(self._connections.schema and self._settings.sql_schema))

    def table_names(self) -> list[str]:
        return self._connections.read(lambda connection: inspect(connection).get_table_names(self._connections.schema))

    def review(self) -> list[tuple[str, str]]:
        return self._connections.review()

    def close(self) -> None:
        self._connections.close()

    def _open(self, settings: Settings) -> str:
        with self._connections.connect_to_open(settings) as connection:
            if self._connections.schema != self.dialect.tables.metadata.schema:
                self._use_schema()
            return prepare(SqlLayout(connection, self.dialect), settings, self._retrier)

    def _use_schema(self) -> None:
        self.dialect = self._dialect_for(self._connections.schema)
        self._selects, self._sorting_selects = Selects(self.dialect), Selects(self.dialect, hides_id=True)

    def _diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        return self._connections.diagnose(error)

    def _read_clock(self) -> int:
        return self._connections.read_clock()

    def _find(self, query: Query, limit: int, connection: Connection, *, sizes: bool = False) -> Sequence[Row]:
        selects = self._selects_for(connection, query, ordered_by_id=query.order is not Order.DUE)
        statement, parameters = selects.find(query, limit, sizes=sizes)
        return self.dialect.rows(connection, statement, **parameters)

    def _find_joined(self, connection: Connection, query: Query, limit: int) -> list[Job]:
        """The user's snapshot may be old, so it is used only if opening the store could wait for the user's lock."""
        return self.find(query, limit) if self._opened else [Job(*row) for row in self._find(query, limit, connection)]

    def _selects_for(self, connection: Connection, query: Query, *, ordered_by_id: bool) -> Selects:
        """No index has enqueued jobs by id. While they are few, sorting them beats scanning past all other jobs."""
        narrowed = is_narrowed(query) or query.key
        by_id = ordered_by_id or query.before or query.after
        if query.states == (ENQUEUED,) and by_id and not narrowed and self.dialect.tables.has_partial_indexes:
            enqueued = connection.execute(*self._selects.count(Query(states=(ENQUEUED,)), _MOST_SORTED)).scalar_one()
            if enqueued < _MOST_SORTED:
                return self._sorting_selects
        return self._selects


class _Insertion:
    """The statements of one `insert`: the first job alone if it has a key, then the others, then the links."""

    def __init__(self, dialect: Dialect, jobs: Sequence[Job]) -> None:
        self._dialect, self._first = dialect, jobs[0]
        self._batches = list(batches(jobs[1:] if jobs[0].has_key else jobs, dialect.batch_characters))
        self._links = list(in_pages(_links_of(jobs), _MOST_LINKS))
        self.statements = jobs[0].has_key + len(self._batches) + len(self._links)

    def run(self, writer: Writer) -> str | None:
        dialect, first, holder = self._dialect, self._first, None
        if first.has_key:
            with dialect.key_lock(writer, first):
                # The holder may finish between the two statements, and then the next insert goes through.
                while not holder and not dialect.insert_keyed(writer, first):
                    holder = dialect.key_holder(writer, first)
        if holder not in (None, first.id):
            return holder
        for batch in self._batches:
            dialect.insert_ignoring(writer, dialect.tables.jobs, map(all_values, batch))
        for links in self._links:
            dialect.insert_ignoring(writer, dialect.tables.links, links)
        return None


@dataclass(slots=True)
class _Joined:
    """The store inside a user's transaction."""

    dialect: Dialect
    connection: Connection
    _find: Callable[[Query, int], list[Job]]

    def insert(self, jobs: Sequence[Job]) -> str | None:
        insert = partial(_Insertion(self.dialect, jobs).run, self.dialect.writer_on(self.connection))
        with self.dialect.borrow(self.connection, locks_rows=jobs[0].has_key):
            return self.dialect.insert_joined(self.connection, jobs[0], insert)

    def get(self, ids: Collection[str]) -> list[Job]:
        with self.dialect.borrow(self.connection, locks_rows=True):
            return self.dialect.get_joined(self.connection, ids)

    def find(self, query: Query, limit: int) -> list[Job]:
        return self._find(query, limit)

    def update(self, jobs: Sequence[Job]) -> set[str]:
        with self.dialect.borrow(self.connection, locks_rows=True):
            return self.dialect.update_unchanged(self.dialect.writer_on(self.connection), jobs)

    def add(self, entry: Entry) -> None:
        with self.dialect.borrow(self.connection, locks_rows=False):
            self.connection.execute(self.dialect.tables.entries.insert().values(_row_of(entry)))


def dialect_of(store: Store) -> type[Dialect]:
    """A store from another package gets the generic answers about a user's connection."""
    return type(store.dialect) if isinstance(store, SqlStore) else Dialect


def _parse_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise unreadable_url()
    return url.set(drivername=url.drivername.lower())


def _links_of(jobs: Sequence[Job]) -> list[tuple[str, str]]:
    return [(parent, job.id) for job in jobs if job.parents for parent in job.parent_ids]


def _row_of(entry: Entry) -> tuple[object, ...]:
    return entry.kind, entry.key, entry.value, entry.due_at, entry.next_version()
