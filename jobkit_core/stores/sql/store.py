"""What all SQL stores share: opening, reading, keys, and joining a user's transaction."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import URL, Connection, Dialect, Engine, Select, Table, inspect, make_url
from sqlalchemy.exc import ArgumentError

from jobkit_core.model.job import ENQUEUED, Job
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE, Entry, Head, Joined
from jobkit_core.stores.durable import DurableStore
from jobkit_core.stores.query import Order, Query
from jobkit_core.stores.sql.layout import schema_sql
from jobkit_core.stores.sql.selects import Selects
from jobkit_core.stores.sql.tables import Tables
from jobkit_core.stores.urls import unreadable_url

T = TypeVar("T")

_GLANCE = 0.2
_MOST_SORTED = 50_000


def parse_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise unreadable_url()
    return url


def chunks(items: Sequence[T], size: int = PAGE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def links_of(jobs: Sequence[Job]) -> list[tuple[str, str]]:
    return [(parent, job.id) for job in jobs if job.parents for parent in job.parent_ids]


class SqlStore(DurableStore):
    _dialect: Dialect

    def __init__(self, settings: Settings, description: str, dialect: str, schema: str | None) -> None:
        super().__init__(settings, description)
        self._dialect_name = dialect
        self._schema = schema
        self._same_database: WeakSet[Engine] = WeakSet()
        self._use_schema(schema)

    def _use_schema(self, schema: str | None) -> None:
        self._tables = Tables(self._settings.namespace, schema, self._dialect_name)
        self._selects = Selects(self._tables, self._for_rows)
        self._sorting_selects = Selects(self._tables, self._for_rows, hides_id=True)

    def _for_rows(self, statement: Select[Any]) -> Select[Any]:
        return statement

    @abstractmethod
    def _on_reader(self, work: Callable[[Connection], T]) -> T: ...

    @abstractmethod
    def _is_own_database(self, connection: Connection) -> bool: ...

    @abstractmethod
    def insert_in(self, connection: Connection, jobs: Sequence[Job]) -> str | None:
        """`insert` in a user's transaction. A matched job stays locked until that ends."""

    @abstractmethod
    def update_in(self, connection: Connection, jobs: Sequence[Job]) -> set[str]: ...

    def listen(self, wake: Callable[[], None], stop: Event) -> None:
        """For a server that tells of nothing: a glance at the heads of the queues."""
        seen: list[Head] = []
        while not stop.wait(_GLANCE):
            if (heads := self.heads()) and heads != seen:
                wake()
            seen = heads

    def schema_sql(self) -> str:
        return schema_sql(Tables(self._settings.namespace, self._schema, self._dialect_name), self._dialect)

    def table_names(self) -> list[str]:
        return self._read(lambda connection: inspect(connection).get_table_names(self._tables.metadata.schema))

    def get_in(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        return [job for some in chunks(list(ids)) for job in self._jobs(connection, self._selects.by_ids, ids=some)]

    def get_joined(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        """`get` in a user's transaction."""
        return self.get_in(connection, ids)

    def find_joined(self, connection: Connection, query: Query, limit: int) -> list[Job]:
        """`find` for a user's transaction. It reads beside it, since its snapshot may be old."""
        return self.find(query, limit)

    def join(self, connection: Connection) -> Joined | None:
        if connection.engine not in self._same_database:
            if not self._is_own_database(connection):
                return None
            self._same_database.add(connection.engine)
        return _Joined(self, connection, self._tables.entries)

    def get(self, ids: Collection[str]) -> list[Job]:
        return self._read(lambda connection: self.get_in(connection, ids)) if ids else []

    def sizes(self, ids: Collection[str]) -> dict[str, int]:
        def sizes(connection: Connection) -> dict[str, int]:
            found = (self._rows(connection, self._selects.sizes_by_ids, {"ids": some}) for some in chunks(list(ids)))
            return {job_id: size for rows in found for job_id, size in rows}

        return self._read(sizes)

    def find(self, query: Query, limit: int) -> list[Job]:
        return [Job(*row) for row in self._find(query, limit, sizes=False)]

    def find_sizes(self, query: Query, limit: int) -> list[tuple[str, int]]:
        return [(job_id, size) for job_id, size in self._find(query, limit, sizes=True)]

    def _find(self, query: Query, limit: int, *, sizes: bool) -> Sequence[Sequence[Any]]:
        def find(connection: Connection) -> Sequence[Sequence[Any]]:
            selects = self._selects_for(connection, query, ordered_by_id=query.order is not Order.DUE)
            return self._rows(connection, *selects.find(query, limit, sizes=sizes))

        return self._read(find)

    def count(self, query: Query, cap: int | None = None) -> int:
        def count(connection: Connection) -> int:
            selects = self._selects_for(connection, query, ordered_by_id=False)
            return int(connection.execute(*selects.count(query, cap)).scalar_one())

        return self._read(count)

    def _selects_for(self, connection: Connection, query: Query, *, ordered_by_id: bool) -> Selects:
        """No index has enqueued jobs by id. While they are few, sorting them beats passing all other jobs."""
        narrowed = query.parent_id or query.batch_id or query.tenant or query.correlation_id or query.key
        by_id = ordered_by_id or query.before or query.after
        if query.states == (ENQUEUED,) and by_id and not narrowed and self._tables.has_partial_indexes:
            enqueued = connection.execute(*self._selects.count(Query(states=(ENQUEUED,)), _MOST_SORTED)).scalar_one()
            if enqueued < _MOST_SORTED:
                return self._sorting_selects
        return self._selects

    def read(self, kind: str, keys: Collection[str] | None = None) -> list[Entry]:
        def read(connection: Connection) -> list[Entry]:
            if keys is None:
                return self._entries(connection, self._selects.of_kind, kind=kind)
            found = (
                self._entries(connection, self._selects.by_keys, kind=kind, keys=some) for some in chunks(list(keys))
            )
            return [entry for entries in found for entry in entries]

        return self._read(read)

    def read_due(self, kind: str, due_by: int, limit: int) -> list[Entry]:
        return self._read(
            lambda connection: self._entries(connection, self._selects.due, kind=kind, due_by=due_by, limit=limit)
        )

    def _jobs(self, connection: Connection, statement: Select[Any], **parameters: object) -> list[Job]:
        return [Job(*row) for row in self._rows(connection, statement, parameters)]

    def _entries(self, connection: Connection, statement: Select[Any], **parameters: object) -> list[Entry]:
        return [Entry(*row) for row in self._rows(connection, statement, parameters)]

    def _rows(
        self, connection: Connection, statement: Select[Any], parameters: dict[str, object]
    ) -> Sequence[Sequence[Any]]:
        return connection.execute(statement, parameters).all()

    def _read(self, work: Callable[[Connection], T]) -> T:
        return self._call(lambda: self._on_reader(work))


@dataclass(slots=True)
class _Joined:
    store: SqlStore
    connection: Connection
    entries: Table

    def insert(self, jobs: Sequence[Job]) -> str | None:
        return self.store.insert_in(self.connection, jobs)

    def get(self, ids: Collection[str]) -> list[Job]:
        return self.store.get_joined(self.connection, ids)

    def find(self, query: Query, limit: int) -> list[Job]:
        return self.store.find_joined(self.connection, query, limit)

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self.store.update_in(self.connection, jobs)

    def add(self, entry: Entry) -> None:
        row = (entry.kind, entry.key, entry.value, entry.due_at, entry.next_version())
        self.connection.execute(self.entries.insert().values(row))
