"""SQLite, in WAL mode with full sync.

Python's driver gives up the interpreter lock for every row, and may wait milliseconds to get it back from a
busy handler. So statements return many rows as one JSON value.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, Select, bindparam, event, func, select
from sqlalchemy.exc import DataError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import FIELDS, Job, all_values, update_values
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE_BYTES, Joined
from jobkit_core.stores.formats import missing_schema, prepare
from jobkit_core.stores.query import Query
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.sql.json_store import JsonSqlStore, Rows, Run, versions
from jobkit_core.stores.sql.layout import SqlLayout
from jobkit_core.stores.sql.packing import NULL, pack_one
from jobkit_core.stores.sql.selects import shareable
from jobkit_core.stores.sql.sqlite_connections import SqliteConnections, diagnose
from jobkit_core.stores.sql.store import parse_url
from jobkit_core.stores.sql.tables import NOT_ENQUEUED

T = TypeVar("T")

# How often to look for other processes' commits: the longer ago the last job was, the more seldom.
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.05
_POLLS_PER_WAIT = 25


class SqliteStore(JsonSqlStore):
    _ELEMENTS = "json_each(:rows) AS e"
    _LENGTH = "length(CAST({} AS BLOB))"

    def __init__(self, settings: Settings, folder: Path) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigurationError(f"JobKit needs SQLite 3.35 or later, and Python has {sqlite3.sqlite_version}.")
        url = parse_url(settings.url)
        if (
            url.host
            or url.password
            or not url.database
            or ":memory:" in url.database
            or url.database.startswith("file:")
        ):
            raise ConfigurationError(
                "A SQLite url needs a file's path, as in sqlite:///jobs.db or sqlite:////var/lib/app/jobs.db. "
                "For a store without a file, use memory://."
            )
        self._folder = folder
        self._path = folder / Path(url.database).expanduser()
        super().__init__(settings, f"sqlite:///{self._path}", "sqlite", schema=None)
        self._connections = SqliteConnections(self._path, self._retrier)
        self._dialect = self._connections.reads.dialect
        self._claimed_at = 0.0

    def now(self) -> int:
        return time.time_ns() // 1000

    known_now = _read_clock = now

    def get(self, ids: Collection[str]) -> list[Job]:
        """One statement for any number of ids, as each statement waits for its turn at the interpreter."""
        listed = to_json(list(ids)).decode()
        return self._read(lambda connection: self._jobs(connection, self._by_listed_ids, ids=listed)) if ids else []

    def update(self, jobs: Sequence[Job]) -> set[str]:
        if len(jobs) == 1:
            return self._write(lambda run: self._update(run, jobs))
        # Losers are rare, and finding out who they are takes a pass of its own.
        try:
            written = self._write(lambda run: self._run(run, SqliteStore._all_or_none_sql, map(update_values, jobs)))
        except sqlite3.IntegrityError:
            return self._write(lambda run: self._update(run, jobs), atomic=True)
        if written.rowcount == len(jobs):
            return set()
        ids = {job.id for job in jobs}
        return ids.difference(job.id for job in self.get(ids))

    def listen(self, wake: Callable[[], None], stop: Event) -> None:
        self._call(lambda: None)
        seen = None
        while not stop.is_set():
            if (version := self._connections.data_version()) not in (seen, None):
                seen = version
                wake()
            pause = (time.monotonic() - self._claimed_at) / _POLLS_PER_WAIT
            time.sleep(min(max(pause, _SHORTEST_POLL), _LONGEST_POLL))

    def join(self, connection: Connection) -> Joined | None:
        if (joined := super().join(connection)) is None:
            return None
        if not self._opened:
            # The user's transaction may hold the file's only write lock, so the tables go in through it.
            prepare(SqlLayout(connection, self._tables, _lock_for_user), self._settings, self._retrier)
        if connection.in_nested_transaction():
            event.listen(connection, "release_savepoint", _stay_open)
        return joined

    def find_joined(self, connection: Connection, query: Query, limit: int) -> list[Job]:
        if self._opened:
            return self.find(query, limit)
        # Opening the store could wait for the user's own write lock.
        statement, parameters = self._selects.find(query, limit)
        return self._jobs(connection, statement, **parameters)

    def close(self) -> None:
        self._connections.close()

    def _diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        return diagnose(error)

    def _open(self, settings: Settings) -> str:
        if not settings.create_schema and not self._path.exists():
            raise missing_schema(settings)
        if self._path.parent == self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)

        def open_file(connection: Connection) -> str:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            done = prepare(SqlLayout(connection, self._tables, _lock), settings, self._retrier)
            connection.commit()
            return done

        return self._on_reader(open_file)

    def _is_own_database(self, connection: Connection) -> bool:
        if connection.dialect.name != "sqlite":
            return False
        theirs = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        return bool(theirs) and self._path.exists() and os.path.samefile(theirs, self._path)

    def _on_reader(self, work: Callable[[Connection], T]) -> T:
        return self._connections.read(work)

    def _write(self, work: Callable[[Run], T], *, atomic: bool = False, announcing: Sequence[Job] = ()) -> T:
        return self._call(partial(self._connections.write, work, atomic))

    def _insert_one(self, job: Job) -> None:
        shape, _, values = pack_one(all_values(job))
        self._call(partial(self._connections.run, self._statement(SqliteStore._insert_one_sql, shape), (*values,)))

    def _for_rows(self, statement: Select[Any]) -> Select[Any]:
        return select(func.json_group_array(func.json_array(*statement.subquery().c)))

    def _rows(
        self, connection: Connection, statement: Select[Any], parameters: dict[str, object]
    ) -> Sequence[Sequence[Any]]:
        try:
            return list(from_json(connection.execute(statement, parameters).scalar_one()))
        except DataError:  # one value holds 1 GB at most
            (rows,) = statement.get_final_froms()
            return connection.execute(select(rows), parameters).all()

    def _element(self, position: int) -> str:
        return f"json_extract(e.value, '$[{position}]')"

    def _claim(self, run: Run, claimable: str, parameters: dict[str, Any]) -> Sequence[Sequence[Any]]:
        due = f"FROM {self._ready} {claimable}"
        # A running sum costs 4% of a drain, so it is taken only if some job is over its share of the page.
        any_large = f"EXISTS (SELECT 1 FROM (SELECT {self._size} AS size {due}) WHERE size * :limit > {PAGE_BYTES})"
        fitting = f"(SELECT count(*) FROM ({self._first_page('rowid', due)}))"
        rows = f"SELECT rowid {due.removesuffix(':limit')} CASE WHEN {any_large} THEN {fitting} ELSE :limit END"
        if not run(f"UPDATE {self._jobs_name} AS j SET {self._CLAIMED} WHERE rowid IN ({rows})", parameters).rowcount:
            return []
        self._claimed_at = time.monotonic()
        return _json_value(run(self._claimed_sql, parameters))

    def _update(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        lost = self._changed(run, jobs) if len(jobs) > 1 else {jobs[0].id}
        written = self._run(run, SqliteStore._update_sql, map(update_values, jobs)).rowcount
        return set() if written == len(jobs) else lost

    def _delete(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        lost = self._changed(run, jobs)
        self._run(run, SqliteStore._delete_sql, versions(jobs))
        return lost

    def _changed(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        return set(_json_value(self._run(run, SqliteStore._changed_sql, versions(jobs))))

    @cached_property
    def _by_listed_ids(self) -> Select[Any]:
        listed = func.json_each(bindparam("ids")).table_valued("value")
        return shareable(self._for_rows(self._tables.whole_jobs.where(self._tables.jobs.c.id.in_(select(listed)))))

    @cached_property
    def _ready(self) -> str:
        return f'{self._jobs_name} INDEXED BY "{self._tables.ready.name}"'

    @cached_property
    def _claimed_sql(self) -> str:
        return (
            f"SELECT json_group_array(json_array({self._claimed_columns})) FROM {self._jobs_name} AS j "
            f"WHERE state = 'processing' AND {NOT_ENQUEUED} AND token = :token AND queue = :queue"
        )

    def _insert_one_sql(self, shape: str) -> str:
        """The driver binds by position in less time than by name."""
        marks = ", ".join("NULL" if mark == NULL else "?" for mark in shape)
        return f"INSERT INTO {self._jobs_name} ({', '.join(FIELDS)}) VALUES ({marks}) ON CONFLICT DO NOTHING"

    def _changed_sql(self, shape: str) -> str:
        rows, unchanged = self._job_rows(shape)
        return (
            f"SELECT json_group_array({rows.values[0]}) {rows.from_clause} "
            f"WHERE NOT EXISTS (SELECT 1 FROM {self._jobs_name} AS j WHERE {unchanged})"
        )

    def _update_sql(self, shape: str) -> str:
        rows, unchanged = self._job_rows(shape)
        return f"UPDATE {self._jobs_name} AS j SET {self._assignments(rows)} {rows.from_clause} WHERE {unchanged}"

    def _all_or_none_sql(self, shape: str) -> str:
        """A job that has changed gets a NULL version, which undoes the statement. A deleted one is passed over."""
        rows, _ = self._job_rows(shape)
        assignments = self._assignments(rows, f"CASE j.version WHEN {rows.values[1]} THEN j.version + 1 END")
        return f"UPDATE {self._jobs_name} AS j SET {assignments} {rows.from_clause} WHERE j.id = {rows.values[0]}"

    def _delete_sql(self, shape: str) -> str:
        rows, unchanged = self._job_rows(shape)
        joined = " CROSS JOIN ".join([*rows.sources, f"{self._jobs_name} AS j"])
        return f"DELETE FROM {self._jobs_name} WHERE rowid IN (SELECT j.rowid FROM {joined} WHERE {unchanged})"

    @cached_property
    def _heads_sql(self) -> str:
        def head_after(queue: str) -> str:
            return (
                f"(SELECT rowid FROM {self._ready} WHERE state = 'enqueued' AND queue > {queue} "
                "ORDER BY queue, priority DESC, run_at LIMIT 1)"
            )

        heads = f"heads CROSS JOIN {self._jobs_name} AS j ON j.rowid = heads.head"
        return (
            f"WITH RECURSIVE heads(head) AS (SELECT {head_after(repr(''))} "
            f"UNION ALL SELECT {head_after('j.queue')} FROM {heads}) "
            f"SELECT queue, priority, run_at FROM {heads} WHERE {self._not_paused}"
        )


def _json_value(rows: Rows) -> list[Any]:
    """The JSON array that a statement returned as its only value."""
    return list(from_json(rows.fetchall()[0][0]))


@contextmanager
def _lock(connection: Connection) -> Iterator[None]:
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    yield


@contextmanager
def _lock_for_user(connection: Connection) -> Iterator[None]:
    """Python's driver begins a transaction at the first write, so one that has begun holds the lock already."""
    if getattr(connection.connection.driver_connection, "in_transaction", True):
        yield
        return
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    try:
        yield
    except BaseException:
        connection.exec_driver_sql("ROLLBACK")
        raise
    connection.exec_driver_sql("COMMIT")


def _stay_open(connection: Connection, name: str, context: None) -> None:
    """Python's driver begins no transaction for a SAVEPOINT, so releasing the first one would commit.

    A second savepoint of the same name takes the release, and the first holds the transaction open.
    """
    connection.exec_driver_sql(f"SAVEPOINT {name}")
