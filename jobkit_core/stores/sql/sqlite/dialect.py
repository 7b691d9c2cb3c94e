"""SQLite's statements.

Python's driver gives up the interpreter lock for every row, and may wait milliseconds to get it back from a
busy handler. So statements return many rows as one JSON value.
"""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Connection, LargeBinary, Select, bindparam, event, func, literal_column, select
from sqlalchemy.exc import DataError

from jobkit_core.model.job import Job, update_values
from jobkit_core.stores.contract import PAGE_BYTES, Claim, Head
from jobkit_core.stores.query import Query
from jobkit_core.stores.sql.generic.dialect import Row
from jobkit_core.stores.sql.json_dialect import CLAIMED, CLAIMED_COLUMNS, NEW_ENTRY, JsonDialect, Result, Run
from jobkit_core.stores.sql.packing import VARIES, id_and_version
from jobkit_core.stores.sql.sqlite import sessions
from jobkit_core.stores.sql.sqlite.connections import SqliteConnections
from jobkit_core.stores.sql.store import SqlStore
from jobkit_core.stores.sql.tables import NOT_ENQUEUED

_RUSHED_CLAIM = 100  # a worker that takes this many asks again at once, and quick polling would only slow it


class SqliteDialect(JsonDialect):
    connections: SqliteConnections
    _ELEMENTS = "json_each(:rows) AS e"
    _ELEMENT = "json_extract(e.value, '$[{}]')"
    commits_each_statement = staticmethod(sessions.commits_each_statement)
    begins_without_the_write_lock = staticmethod(sessions.begins_without_the_write_lock)

    def heads(self) -> list[Head]:
        return [Head(*row) for row in self.connections.write(lambda run: run(self._heads_sql, {}).fetchall())]

    @cached_property
    def _heads_sql(self) -> str:
        def head_after(queue: str) -> str:
            return (
                f"(SELECT rowid {self._from_ready_index} WHERE state = 'enqueued' AND queue > {queue} "
                "ORDER BY queue, priority DESC, run_at LIMIT 1)"
            )

        heads = f"heads CROSS JOIN {self._jobs_name} AS j ON j.rowid = heads.head"
        return (
            f"WITH RECURSIVE heads(head) AS (SELECT {head_after(repr(''))} "
            f"UNION ALL SELECT {head_after('j.queue')} FROM {heads}) "
            f"SELECT queue, priority, run_at FROM {heads} WHERE {self._not_paused}"
        )

    def claim(self, claim: Claim) -> list[Job]:
        def take(run: Run) -> list[Any]:
            try:
                taken = run(self._claim_if_small_sql, parameters).rowcount
            except sqlite3.IntegrityError:
                taken = run(self._claim_first_page_sql, parameters).rowcount
            if not taken:
                return []
            if taken < _RUSHED_CLAIM:
                self.connections.claimed_at = time.monotonic()
            mine = f"state = 'processing' AND {NOT_ENQUEUED} AND token = :token AND queue = :queue"
            claimed = f"SELECT json_group_array(json_array({CLAIMED_COLUMNS})) FROM {self._jobs_name} AS j WHERE {mine}"
            return _json_value(run(claimed, parameters))

        parameters = self._claim_parameters(claim)
        return [Job(*row) for row in self.connections.write(take)]

    @cached_property
    def _claim_if_small_sql(self) -> str:
        """It spares the running sum. A job over its share of the page gets a NULL version, which undoes it all."""
        undo_if_large = f"CASE WHEN ({self._size_sql}) * :limit <= {PAGE_BYTES} THEN 0 END"
        rows = f"SELECT rowid {self._from_ready_index} {self._where_claimable()}"
        return f"UPDATE {self._jobs_name} AS j SET {CLAIMED} + {undo_if_large} WHERE rowid IN ({rows})"

    @cached_property
    def _claim_first_page_sql(self) -> str:
        rows = self._first_page("rowid", f"{self._from_ready_index} {self._where_claimable()}")
        return f"UPDATE {self._jobs_name} AS j SET {CLAIMED} WHERE rowid IN ({rows})"

    @property
    def _from_ready_index(self) -> str:
        return f'FROM {self._jobs_name} INDEXED BY "{self.tables.ready.name}"'

    def update(self, jobs: Sequence[Job]) -> set[str]:
        if len(jobs) == 1:
            return super().update(jobs)
        # Conflicts are rare, and finding out which jobs have one takes a statement of its own.
        try:
            done = self.connections.write(lambda run: self._run(run, self._all_or_none_sql, map(update_values, jobs)))
        except sqlite3.IntegrityError:
            return self.connections.write(lambda run: self.update_unchanged(run, jobs), atomic=True)
        if done.rowcount == len(jobs):
            return set()
        ids = {job.id for job in jobs}
        return ids.difference(job.id for job in self.get(ids))

    def _all_or_none_sql(self, shape: str) -> str:
        """A job that has changed gets a NULL version, which undoes the statement. A deleted one is skipped."""
        job_id, version, *_ = self._job_values(shape)
        assignments = self._assignments(shape, f"CASE j.version WHEN {version} THEN j.version + 1 END")
        return f"UPDATE {self._jobs_name} AS j SET {assignments} {self._from(shape)} WHERE j.id = {job_id}"

    def update_unchanged(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        lost = self._changed(run, jobs) if len(jobs) > 1 else {jobs[0].id}
        return set() if self._run(run, self._update_sql, map(update_values, jobs)).rowcount == len(jobs) else lost

    def _update_sql(self, shape: str) -> str:
        assignments, unchanged = self._assignments(shape), self._is_unchanged(shape)
        return f"UPDATE {self._jobs_name} AS j SET {assignments} {self._from(shape)} WHERE {unchanged}"

    def delete_unchanged(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        lost = self._changed(run, jobs)
        self._run(run, self._delete_sql, map(id_and_version, jobs))
        return lost

    def _delete_sql(self, shape: str) -> str:
        given = f"{self._ELEMENTS} CROSS JOIN " if VARIES in shape else ""
        rows = f"SELECT j.rowid FROM {given}{self._jobs_name} AS j WHERE {self._is_unchanged(shape)}"
        return f"DELETE FROM {self._jobs_name} WHERE rowid IN ({rows})"

    def _changed(self, run: Run, jobs: Sequence[Job]) -> set[str]:
        return set(_json_value(self._run(run, self._changed_sql, map(id_and_version, jobs))))

    def _changed_sql(self, shape: str) -> str:
        return (
            f"SELECT json_group_array({self._job_values(shape)[0]}) {self._from(shape)} "
            f"WHERE NOT EXISTS (SELECT 1 FROM {self._jobs_name} AS j WHERE {self._is_unchanged(shape)})"
        )

    def _change_entries_sql(self, shape: str) -> str:
        return (
            f"UPDATE {self._entries_name} SET {NEW_ENTRY} FROM {self._given_entries(shape)} "
            # The coalesce ties the kind to the given row. With a constant, SQLite would scan the whole kind for each.
            "WHERE kind = coalesce(of_kind, of_name) AND name = of_name AND version = old_version RETURNING name"
        )

    def _drop_entries_sql(self, shape: str) -> str:
        return (
            f"DELETE FROM {self._entries_name} WHERE (kind, name, version) IN "
            f"(SELECT of_kind, of_name, old_version FROM {self._given_entries(shape)}) RETURNING name"
        )

    def for_rows(self, statement: Select[Any]) -> Select[Any]:
        return select(func.json_group_array(func.json_array(*statement.subquery().c)))

    def rows(self, connection: Connection, statement: Select[Any], **parameters: object) -> Sequence[Row]:
        try:
            return list(from_json(connection.execute(statement, parameters).scalar_one()))
        except DataError:  # one value holds 1 GB at most
            (rows,) = statement.get_final_froms()
            return connection.execute(select(rows), parameters).all()

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        return func.length(column.cast(LargeBinary))

    def is_tenant(self, query: Query) -> ColumnElement[bool]:
        if query.correlation_id or query.batch_id:  # keeps the planner on these few jobs, and off the tenant's many
            return self.tables.jobs.c.tenant.concat(literal_column("''")) == bindparam("tenant")
        return super().is_tenant(query)

    def search_pattern(self, text: str) -> str:
        either_case = (f"[{each}{each.upper()}]" if "a" <= each <= "z" or each in "*?[" else each for each in text)
        return f"*{''.join(either_case)}*"

    def contains(self, column: ColumnElement[str], pattern: ColumnElement[str]) -> ColumnElement[bool]:
        return column.bool_op("GLOB")(pattern)  # in a build with ICU, lower() and LIKE fold more than ASCII

    def is_own_database(self, connection: Connection) -> bool:
        if connection.dialect.name != "sqlite":
            return False
        theirs, ours = connection.exec_driver_sql("PRAGMA database_list").all()[0].file, self.connections.path
        return bool(theirs) and ours.exists() and os.path.samefile(theirs, ours)

    def on_join(self, connection: Connection) -> None:
        if connection.in_nested_transaction():
            event.listen(connection, "release_savepoint", _stay_open)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        driver: Any = connection.connection.driver_connection
        if driver.in_transaction:  # the driver begins one at the first write, so it holds the write lock already
            yield
            return
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            if driver.in_transaction:
                connection.exec_driver_sql("ROLLBACK")


def _json_value(result: Result) -> list[Any]:
    """The JSON array that a statement returned as its only value."""
    return list(from_json(result.fetchall()[0][0]))


def _stay_open(connection: Connection, name: str, context: None) -> None:
    """Python's driver begins no transaction for a SAVEPOINT, so releasing the first one would commit.

    A second savepoint of the same name takes the release, and the first holds the transaction open.
    """
    connection.exec_driver_sql(f"SAVEPOINT {name}")


sqlite_store = partial(SqlStore, connections=SqliteConnections, dialect=SqliteDialect)
