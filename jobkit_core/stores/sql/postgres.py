"""PostgreSQL, on psycopg 3."""

import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from threading import Event
from typing import Any, TypeVar

import psycopg
from sqlalchemy import Column, Connection, event, func, select, text

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import ENQUEUED, FIELDS, Job, update_values
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE, Claim, Entry, Head
from jobkit_core.stores.formats import prepare
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.sql.json_store import JsonSqlStore, Run, versions
from jobkit_core.stores.sql.layout import SqlLayout
from jobkit_core.stores.sql.postgres_connections import PostgresConnections, describe, diagnose
from jobkit_core.stores.sql.postgres_floor import NO_FLOOR, Floor
from jobkit_core.stores.sql.store import parse_url

T = TypeVar("T")

# NOTIFY takes a server-wide lock at commit, so a process sends one per interval at most. A listener makes
# up for those that were left out by looking again after each of these pauses.
_NOTIFY_INTERVAL = 0.005
_LOOK_AGAIN = (0.006, 0.02, 0.1)
_COLUMNS = ", ".join(FIELDS)
_state = attrgetter("state")
_ANNOUNCES = "jobkit_announces"
_RISKS = {
    "fsync": "a power cut can corrupt the database",
    "full_page_writes": "a power cut can corrupt the database",
    "synchronous_commit": "a crash can lose the newest jobs",
}
_IDENTITY = text(
    "SELECT CAST(extract(epoch FROM pg_postmaster_start_time()) AS text), CAST(current_database() AS text), "
    "CAST(CAST(to_regclass(:jobs) AS oid) AS bigint)"
)


class PostgresStore(JsonSqlStore):
    longest_batch = 2 * PAGE
    _ELEMENTS = "jsonb_array_elements(CAST(CAST(:rows AS text) AS jsonb)) AS e"
    _LENGTH = "octet_length({})"
    _SHARE_LOCK = "FOR SHARE"
    _ENQUEUED = "state = 'enqueued' AND run_at >= :floor"

    def __init__(self, settings: Settings, folder: Path) -> None:
        url = parse_url(settings.url)
        super().__init__(settings, describe(url), "postgresql", settings.sql_schema)
        self._connections = PostgresConnections(url, self._retrier)
        self._dialect = self._connections.reads.dialect
        self._channel = f"jobkit_{zlib.crc32(settings.namespace.encode()):08x}"
        self._announced_at = 0.0
        self._identity: tuple[Any, ...] = ()
        self._floor = Floor(partial(self._heads, {"floor": NO_FLOOR}), self._oldest_claimable, self.now)

    def heads(self) -> list[Head]:
        return self._heads({"floor": self._floor.value()})

    def claim(self, claim: Claim) -> list[Job]:
        return self._claim_where(self._claimable, claim, floor=self._floor.value())

    def claim_lone_queue(self, claim: Claim) -> list[Job]:
        return self._claim_where(self._claimable_alone, claim, floor=self._floor.value())

    def get(self, ids: Collection[str]) -> list[Job]:
        """Lookups by key are frequent and have one good plan, so they use the prepared connections."""

        def get(run: Run) -> Sequence[Any]:
            statement = f"SELECT {_COLUMNS} FROM {self._jobs_name} WHERE id = ANY(CAST(:ids AS text[]))"
            return run(statement, {"ids": list(ids)}).fetchall()

        return list(starmap(Job, self._write(get))) if ids else []

    def read(self, kind: str, keys: Collection[str] | None = None) -> list[Entry]:
        def read(run: Run) -> Sequence[Any]:
            entries = self._name(self._tables.entries)
            statement = f"SELECT * FROM {entries} WHERE kind = :kind AND name = ANY(CAST(:keys AS text[]))"
            return run(statement, {"kind": kind, "keys": list(keys or ())}).fetchall()

        return super().read(kind) if keys is None else list(starmap(Entry, self._write(read)))

    def listen(self, wake: Callable[[], None], stop: Event) -> None:
        with self._call(self._connections.listener) as connection, suppress(psycopg.OperationalError):
            if connection.pooled:  # a pooler would pass the LISTEN on to its other clients
                connection.close()
                super().listen(wake, stop)
                return
            connection.execute(f"LISTEN {self._channel}".encode())
            wake()
            pauses: list[float] = []
            with DefaultSelector() as selector:  # waiting in `notifies` would take half of an idle worker's time
                selector.register(connection, EVENT_READ)
                while not stop.is_set():
                    is_readable = selector.select(pauses[0] if pauses else 0.25)
                    heard = list(connection.notifies(timeout=0)) if is_readable else []
                    if heard or pauses:
                        wake()
                    pauses = list(_LOOK_AGAIN) if heard else pauses[1:]

    def get_joined(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        """Above READ COMMITTED, a user's transaction does not see jobs that are newer than its snapshot."""
        jobs = self.get_in(connection, ids)
        return jobs + self.get(set(ids).difference(job.id for job in jobs))

    def review(self) -> list[tuple[str, str]]:
        def setting(name: str) -> object:
            return self._read(lambda connection: connection.scalar(select(func.current_setting(name))))

        return [
            (f"PostgreSQL runs with {name} off, so {risk}.", f"Set {name} = on.")
            for name, risk in _RISKS.items()
            if setting(name) == "off"
        ]

    def close(self) -> None:
        self._connections.close()

    def _diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        return diagnose(error)

    def _open(self, settings: Settings) -> str:
        with self._connections.reads.connect() as connection:
            connection.execution_options(isolation_level="READ COMMITTED")
            # Full names keep the statements right on a user's connection, whatever its search path.
            if not (schema := self._settings.sql_schema or connection.scalar(select(func.current_schema()))):
                raise ConfigurationError("The user's search_path names no schema that exists. Set the setting schema.")
            self._use_schema(schema)
            done = prepare(SqlLayout(connection, self._tables, _lock), settings, self._retrier)
            self._identity = self._identify(connection)
            connection.commit()
        return done

    def _identify(self, connection: Connection) -> tuple[Any, ...]:
        """Unlike an id kept in a table, this tells a database from its copy, and needs no privilege."""
        name = self._dialect.identifier_preparer.format_table(self._tables.jobs)
        return tuple(connection.execute(_IDENTITY, {"jobs": name}).one())

    def _is_own_database(self, connection: Connection) -> bool:
        if connection.dialect.name != "postgresql":
            return False
        self._call(lambda: None)
        theirs = self._identify(connection)
        if theirs != self._identity:  # the server may have restarted since
            self._identity = self._read(self._identify)
        return theirs == self._identity

    def _read_clock(self) -> int:
        statement = "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"
        return int(self._write(lambda run: run(statement, {}).fetchall()[0][0]))

    def _oldest_claimable(self) -> int | None:
        def oldest(run: Run) -> int | None:
            where = f"state = 'enqueued' AND {self._not_paused}"
            found: int | None = run(f"SELECT min(run_at) FROM {self._jobs_name} WHERE {where}", {}).fetchall()[0][0]
            return found

        return self._write(oldest)

    def _on_reader(self, work: Callable[[Connection], T]) -> T:
        with self._connections.reads.connect() as connection:
            return work(connection)

    def _write(self, work: Callable[[Run], T], *, atomic: bool = False, announcing: Sequence[Job] = ()) -> T:
        is_due = ENQUEUED in map(_state, announcing)
        answer = self._call(partial(self._connections.write, work, atomic, self._notification if is_due else None))
        if is_due:
            self._floor.lower_for(announcing)
        return answer

    def _notification(self) -> str | None:
        now = time.monotonic()
        if not self._settings.notify or now - self._announced_at < _NOTIFY_INTERVAL:
            return None
        self._announced_at = now
        return f"NOTIFY {self._channel}"

    def _announce_at_commit(self, connection: Connection) -> None:
        event.listen(connection, "commit", self._before_commit)
        connection.info[_ANNOUNCES] = True

    def _before_commit(self, connection: Connection) -> None:
        if connection.info.pop(_ANNOUNCES, False) and (notification := self._notification()):
            connection.exec_driver_sql(notification)

    def _element(self, position: int) -> str:
        return f"(e.value ->> {position})"

    def _typed(self, value: str, column: Column[Any]) -> str:
        kind = "text" if column.type.python_type is str else column.type.compile(self._dialect)
        return f"CAST({value} AS {kind})"

    def _claim(self, run: Run, claimable: str, parameters: dict[str, Any]) -> Sequence[Sequence[Any]]:
        rows = self._first_page("ctid", f"FROM {self._jobs_name} {claimable} FOR UPDATE SKIP LOCKED")
        statement = (
            f"UPDATE {self._jobs_name} j SET {self._CLAIMED} WHERE ctid = ANY(ARRAY({rows})) "
            f"RETURNING {self._claimed_columns}"
        )
        return run(statement, parameters).fetchall()

    def _update(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        return _lost(run, jobs, *self._packed(PostgresStore._update_sql, map(update_values, jobs)))

    def _delete(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        return _lost(run, jobs, *self._packed(PostgresStore._delete_sql, versions(jobs)))

    @cached_property
    def _claimable_alone(self) -> str:
        """It probes either side of the queue, as a look at all heads would pass the queue's dead entries again."""
        other = f"(SELECT min(queue) FROM {self._jobs_name} WHERE {self._ENQUEUED} AND queue"
        is_open = f"(SELECT {self._not_paused} FROM (SELECT CAST(:queue AS text) AS queue) AS own)"
        is_alone = f"{other} < :queue) IS NULL AND {other} > :queue) IS NULL AND {is_open}"
        return self._claimable.replace("WHERE ", f"WHERE {is_alone} AND ", 1)

    def _on_unlocked_rows(self, write: str, shape: str) -> str:
        """The lateral join pins the plan to one index lookup per row, however stale the statistics."""
        rows, unchanged = self._job_rows(shape)
        held = f"LATERAL (SELECT ctid FROM {self._jobs_name} j WHERE {unchanged} FOR UPDATE SKIP LOCKED) AS held"
        return (
            f"WITH won AS ({write} {', '.join([*rows.sources, held])} WHERE j.ctid = held.ctid RETURNING j.id) "
            "SELECT CASE WHEN (SELECT count(*) FROM won) < :given THEN ARRAY(SELECT id FROM won) END"
        )

    def _update_sql(self, shape: str) -> str:
        assignments = self._assignments(self._job_rows(shape)[0])
        return self._on_unlocked_rows(f"UPDATE {self._jobs_name} j SET {assignments} FROM", shape)

    def _delete_sql(self, shape: str) -> str:
        return self._on_unlocked_rows(f"DELETE FROM {self._jobs_name} j USING", shape)

    def _on_entries(self, write: str, shape: str) -> str:
        """Pinned as `_on_unlocked_rows` is. Left alone, the planner tests every given row against the whole kind."""
        entries = self._name(self._tables.entries)
        unchanged = "kind = of_kind AND name = of_name AND version = old_version"
        return (
            f"{write} {self._entry_rows(shape)}, LATERAL (SELECT ctid FROM {entries} WHERE {unchanged} FOR UPDATE) "
            "AS held WHERE t.ctid = held.ctid RETURNING name"
        )

    def _change_entries_sql(self, shape: str) -> str:
        return self._on_entries(f"UPDATE {self._name(self._tables.entries)} t SET {self._NEW_ENTRY} FROM", shape)

    def _drop_entries_sql(self, shape: str) -> str:
        return self._on_entries(f"DELETE FROM {self._name(self._tables.entries)} t USING", shape)

    @cached_property
    def _heads_sql(self) -> str:
        def head_after(queue: str) -> str:
            return (
                f"(SELECT queue, priority, run_at FROM {self._jobs_name} WHERE {self._ENQUEUED} "
                f"AND queue > {queue} ORDER BY queue, priority DESC, run_at LIMIT 1)"
            )

        return (
            f"WITH RECURSIVE heads AS ({head_after(repr(''))} UNION ALL SELECT following.* FROM heads, "
            f"LATERAL {head_after('heads.queue')} AS following) SELECT * FROM heads WHERE {self._not_paused}"
        )


@contextmanager
def _lock(connection: Connection) -> Iterator[None]:
    """Held until the commit, which also works behind a pooler."""
    connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(b"jobkit schema"))))
    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")  # a migration takes as long as the data needs
    yield


def _lost(run: Run, jobs: Sequence[Job], statement: str, parameters: dict[str, Any]) -> set[str]:
    """The statement lists the winners only if some job lost."""
    won = run(statement, {**parameters, "given": len(jobs)}).fetchall()[0][0]
    return set() if won is None else {job.id for job in jobs}.difference(won)
