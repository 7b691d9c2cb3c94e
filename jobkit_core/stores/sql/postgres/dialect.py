"""PostgreSQL's statements."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import starmap
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, MetaData, Table, TextClause, func, select, text

from jobkit_core.model.job import FIELDS, Job, update_values
from jobkit_core.stores.contract import PAGE, Claim, Entry, Head
from jobkit_core.stores.sql.generic.dialect import Row
from jobkit_core.stores.sql.json_dialect import CLAIMED, CLAIMED_COLUMNS, NEW_ENTRY, JsonDialect, Run
from jobkit_core.stores.sql.packing import VARIES, id_and_version
from jobkit_core.stores.sql.postgres.connections import CLOCK, PostgresConnections
from jobkit_core.stores.sql.postgres.floor import ALWAYS_SEEN, NO_FLOOR
from jobkit_core.stores.sql.store import SqlStore

_COLUMNS = ", ".join(FIELDS)
# Unlike an id kept in a table, this tells a database from its copy, and needs no privilege.
_IDENTITY = text(
    "SELECT CAST(extract(epoch FROM pg_postmaster_start_time()) AS text), CAST(current_database() AS text), "
    "CAST(CAST(to_regclass(quote_ident(:schema) || '.' || quote_ident(:jobs)) AS oid) AS bigint)"
)


class PostgresDialect(JsonDialect):
    connections: PostgresConnections
    longest_batch = 2 * PAGE
    hides_limits = orders_by_state = True
    _ELEMENTS = "jsonb_array_elements(CAST(CAST(:rows AS text) AS jsonb)) AS e"
    _ELEMENT = "(e.value ->> {})"
    _SHARE_LOCK = "FOR SHARE"
    _ENQUEUED = "state = 'enqueued' AND run_at >= :floor"

    def _typed(self, value: str, column: Column[Any]) -> str:
        kind = "text" if column.type.python_type is str else column.type.compile(self.connections.engine.dialect)
        return f"CAST({value} AS {kind})"

    def heads(self) -> list[Head]:
        return list(starmap(Head, self.connections.fetch(self._heads_sql, floor=self._floor())))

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

    def _floor(self) -> int:
        def highest_floor() -> int:
            claimable = f"{self._jobs_name} WHERE state = 'enqueued' AND {self._not_paused}"
            return int(fetch(f"SELECT least(min(run_at), {CLOCK} - {ALWAYS_SEEN}) FROM {claimable}")[0][0])

        fetch = self.connections.fetch
        return self.connections.floor.value(lambda: fetch(self._heads_sql, floor=NO_FLOOR), highest_floor)

    def claim(self, claim: Claim, condition: str = "") -> list[Job]:
        statement, parameters = self._cached(self._claim_sql, condition), self._claim_parameters(claim)
        return list(starmap(Job, self.connections.fetch(statement, **parameters, floor=self._floor())))

    def claim_lone_queue(self, claim: Claim) -> list[Job]:
        """It probes either side of the queue, as reading all heads would scan the queue's dead entries again."""
        other = f"(SELECT min(queue) FROM {self._jobs_name} WHERE {self._ENQUEUED} AND queue"
        is_open = f"(SELECT {self._not_paused} FROM (SELECT CAST(:queue AS text) AS queue) AS own)"
        return self.claim(claim, f"{other} < :queue) IS NULL AND {other} > :queue) IS NULL AND {is_open} AND ")

    def _claim_sql(self, condition: str) -> str:
        due = f"FROM {self._jobs_name} {self._where_claimable(condition)} FOR UPDATE SKIP LOCKED"
        rows = self._first_page("ctid", due)
        return f"UPDATE {self._jobs_name} j SET {CLAIMED} WHERE ctid = ANY(ARRAY({rows})) RETURNING {CLAIMED_COLUMNS}"

    def update_unchanged(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        return self._lost(run, self._update_sql, jobs, map(update_values, jobs))

    def delete_unchanged(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        return self._lost(run, self._delete_sql, jobs, map(id_and_version, jobs))

    def _lost(self, run: Run, build: Callable[[str], str], jobs: Sequence[Job], rows: Iterable[Row]) -> set[str]:
        """The statement lists the winners only if some job lost."""
        won = self._run(run, build, rows, given=len(jobs)).fetchall()[0][0]
        return set() if won is None else {job.id for job in jobs}.difference(won)

    def _update_sql(self, shape: str) -> str:
        return self._on_unlocked_jobs(f"UPDATE {self._jobs_name} j SET {self._assignments(shape)} FROM", shape)

    def _delete_sql(self, shape: str) -> str:
        return self._on_unlocked_jobs(f"DELETE FROM {self._jobs_name} j USING", shape)

    def _on_unlocked_jobs(self, write: str, shape: str) -> str:
        """The lateral join pins the plan to one index lookup per row, however stale the statistics."""
        given = f"{self._ELEMENTS}, " if VARIES in shape else ""
        held = f"SELECT ctid FROM {self._jobs_name} j WHERE {self._is_unchanged(shape)} FOR UPDATE SKIP LOCKED"
        return (
            f"WITH won AS ({write} {given}LATERAL ({held}) AS held WHERE j.ctid = held.ctid RETURNING j.id) "
            "SELECT CASE WHEN (SELECT count(*) FROM won) < :given THEN ARRAY(SELECT id FROM won) END"
        )

    def _change_entries_sql(self, shape: str) -> str:
        return self._on_entries(f"UPDATE {self._entries_name} t SET {NEW_ENTRY} FROM", shape)

    def _drop_entries_sql(self, shape: str) -> str:
        return self._on_entries(f"DELETE FROM {self._entries_name} t USING", shape)

    def _on_entries(self, write: str, shape: str) -> str:
        """Without the lateral join, the planner tests every given row against the whole kind."""
        unchanged = "kind = of_kind AND name = of_name AND version = old_version"
        held = f"LATERAL (SELECT ctid FROM {self._entries_name} WHERE {unchanged} FOR UPDATE) AS held"
        return f"{write} {self._given_entries(shape)}, {held} WHERE t.ctid = held.ctid RETURNING name"

    def get(self, ids: Collection[str]) -> list[Job]:
        """Lookups by key are frequent and have one good plan, so they use the connections that prepare statements."""
        statement = f"SELECT {_COLUMNS} FROM {self._jobs_name} WHERE id = ANY(CAST(:ids AS text[]))"
        return list(starmap(Job, self.connections.fetch(statement, ids=list(ids))))

    def entries_by_key(self, kind: str, keys: Collection[str]) -> list[Entry]:
        statement = f"SELECT * FROM {self._entries_name} WHERE kind = :kind AND name = ANY(CAST(:keys AS text[]))"
        return list(starmap(Entry, self.connections.fetch(statement, kind=kind, keys=list(keys))))

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        return func.octet_length(column)

    def contains(self, column: ColumnElement[str], pattern: ColumnElement[str]) -> ColumnElement[bool]:
        return func.lower(column).contains(pattern, escape="/")

    def is_own_database(self, connection: Connection) -> bool:
        def identity(of: Connection) -> Row:
            return of.execute(_IDENTITY, {"schema": self.connections.schema, "jobs": self.tables.jobs.name}).one()

        return connection.dialect.name == "postgresql" and self.connections.read(identity) == identity(connection)

    def insert_joined(self, connection: Connection, first: Job, insert: Callable[[], str | None]) -> str | None:
        holder = insert()
        self.connections.notify_at_commit(connection)
        return holder

    def get_joined(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        """Above READ COMMITTED, a user's transaction does not see jobs that are newer than its snapshot."""
        jobs = self._get_on(connection, ids)
        unseen = set(ids).difference(job.id for job in jobs)
        return jobs + self.get(unseen) if unseen else jobs

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        """Held until the commit, which also works behind a pooler."""
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(b"jobkit schema"))))
        connection.exec_driver_sql("SET LOCAL statement_timeout = 0")  # a migration takes as long as the data needs
        yield

    def tuning(self) -> list[TextClause]:
        # Claims scan past dead index entries, so vacuum by their number and not by their share.
        options = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000"
        # The first claims of a backlog would otherwise split every page of the primary key, as each adds an entry.
        key = self._name(Table(f"{self.tables.jobs.name}_pkey", MetaData(self.tables.metadata.schema)))
        return [
            text(f"ALTER TABLE {self._jobs_name} SET ({options})"),
            text(f"ALTER INDEX IF EXISTS {key} SET (fillfactor = 45)"),
        ]


class _PostgresStore(SqlStore):
    """Only PostgreSQL has this optional method of the contract."""

    dialect: PostgresDialect

    def claim_lone_queue(self, claim: Claim) -> list[Job]:
        return self._as_claimed(self.dialect.claim_lone_queue(claim), claim)


postgres_store = partial(_PostgresStore, connections=PostgresConnections, dialect=PostgresDialect)
