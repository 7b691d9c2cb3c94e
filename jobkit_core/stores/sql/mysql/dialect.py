"""The statements of MySQL and MariaDB.

PyMySQL is pure Python and pays for every value, so a batch goes in as one JSON parameter and each row
comes back as one JSON array.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Connection, Select, Table, TextClause, case, func, select, text
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import OperationalError

from jobkit_core.model.job import FIELDS, UPDATE_FIELDS, Job, all_values, update_values
from jobkit_core.stores.contract import PAGE_BYTES, Claim, first_page, in_pages
from jobkit_core.stores.formats import still_locked
from jobkit_core.stores.query import Query
from jobkit_core.stores.sql.generic.dialect import Dialect, Row
from jobkit_core.stores.sql.mysql import sessions
from jobkit_core.stores.sql.mysql.connections import MySqlConnections
from jobkit_core.stores.sql.packing import NULL, SAME, VARIES, batches, pack
from jobkit_core.stores.sql.store import SqlStore
from jobkit_core.stores.sql.tables import Indexes

_IDENTITY = text("SELECT CAST(CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir) AS CHAR), DATABASE()")
_SNAPSHOT_OLDER_THAN_TABLE = 1412
_LONGEST_LIST = 999  # MariaDB turns a longer one into a join
_BY_KEY = "FORCE INDEX (PRIMARY)"  # a scan would wait for every locked row


class MySqlDialect(Dialect):
    indexes = Indexes.COMPUTED
    batch_characters = 1_000_000  # escaped twice, that stays below MariaDB's default max_allowed_packet
    borrow = staticmethod(sessions.borrow)

    def insert_ignoring(self, connection: Connection, table: Table, rows: Iterable[Row]) -> None:
        shape, parameters = pack(rows)
        connection.execute(self._cached(self._insert_sql, table, shape), parameters)

    def _insert_sql(self, table: Table, shape: str) -> TextClause:
        """Whole rows are inserted unless they exist. Rows of `UPDATE_FIELDS` change jobs that are locked."""
        columns = [column for column in table.c if column.computed is None]
        values: list[str] = []
        unpacked: list[str] = []
        for position, (mark, column) in enumerate(zip(shape, columns, strict=False)):
            values.append({NULL: "NULL", SAME: f":p{position}", VARIES: f"e.c{position}"}[mark])
            if mark == VARIES:
                kind = "LONGTEXT CHARACTER SET utf8mb4" if column.type.python_type is str else "BIGINT"
                unpacked.append(f"c{position} {kind} PATH '$[{len(unpacked)}]'")
        source = f"JSON_TABLE(:rows, '$[*]' COLUMNS ({', '.join(unpacked)})) AS e" if unpacked else "DUAL"
        name, key = self._name(table), table.c[0].name
        changes = [f"{key} = {name}.{key}"]
        if unwritten := columns[len(shape) :]:
            # As an insert that always collides. An UPDATE with a join would go through a temporary table on disk.
            changes = [f"version = {name}.version + 1", *(f"{each} = VALUES({each})" for each in UPDATE_FIELDS[2:])]
            values += ["NULL" if column.nullable else "0" for column in unwritten]
        names = ", ".join(column.name for column in columns)
        return text(
            f"INSERT INTO {name} ({names}) SELECT {', '.join(values)} FROM {source} "
            f"ON DUPLICATE KEY UPDATE {', '.join(changes)}"
        )

    def insert_one(self, job: Job) -> None:
        """One statement commits by itself, so it needs no transaction."""
        self.connections.read(lambda connection: self.insert_ignoring(connection, self.tables.jobs, [all_values(job)]))

    def insert_keyed(self, connection: Connection, job: Job) -> bool:
        row = dict(zip(FIELDS, all_values(job), strict=True))
        return bool(connection.execute(self.tables.jobs.insert().prefix_with("IGNORE"), row).rowcount)

    def key_holder(self, connection: Connection, job: Job) -> str | None:
        """Only a locking read sees past a snapshot, to a holder that has just committed."""
        return self._holder(connection, job, lock=True)

    def known_holder(self, job: Job) -> str | None:
        return self.connections.read(lambda connection: self._holder(connection, job))

    @contextmanager
    def key_lock(self, connection: Connection, job: Job) -> Iterator[None]:
        """Two inserts that wait for one uncommitted key would both get its row lock, and then deadlock.

        So they take turns. InnoDB cannot see a deadlock that runs through named locks, so that wait is cut short.
        """
        names = [f"{self._lock_name} {key}" for key in (job.unique_key, job.idempotency_key) if key]
        timeout = self.connections.retrier.remaining / 2 / len(names)
        connection.execute(select(*(func.get_lock(name, timeout) for name in names)))
        try:
            yield
        finally:
            if not connection.invalidated:
                connection.execute(select(*map(func.release_lock, names)))

    @property
    def _lock_name(self) -> str:
        return f"jobkit {zlib.crc32(self.tables.jobs.fullname.encode())}"  # names are server-wide

    def _on_ready_index(self, statement: Select[Any]) -> Select[Any]:
        return statement.with_hint(self.tables.jobs, f"FORCE INDEX (`{self.tables.ready.name}`)")

    def _claim(self, connection: Connection, claim: Claim) -> list[Job]:
        due = self._on_ready_index(self._claimable(claim)).with_for_update(skip_locked=True)
        # A job within its share of the page comes whole, so most claims read once. A larger one only tells its size.
        whole, only_size = func.json_array(*due.selected_columns), func.json_array(self.tables.jobs.c.id, self.size)
        row = case((self.size * claim.limit <= PAGE_BYTES, whole), else_=only_size)
        rows = self.rows(connection, due.with_only_columns(row))
        page, _ = first_page((Job(*each) if len(each) == len(FIELDS) else each for each in rows), _size)
        jobs = [each for each in page if isinstance(each, Job)]
        jobs += self._get_on(connection, [each[0] for each in page if not isinstance(each, Job)])
        if jobs:
            connection.execute(self._take(claim, [job.id for job in jobs]).with_hint(_BY_KEY))
        for job in jobs:
            job.version += 1
        return jobs

    def update_unchanged(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        won, lost = self._lock_unchanged(connection, jobs)
        for batch in batches(won, self.batch_characters, _update_size):
            self.insert_ignoring(connection, self.tables.jobs, map(update_values, batch))
        return lost

    def delete_unchanged(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        won, lost = self._lock_unchanged(connection, jobs)
        for some in in_pages(won, _LONGEST_LIST):
            # Only this form of DELETE takes a hint.
            connection.execute(text(f"DELETE j FROM {self._jobs_name} AS j {_BY_KEY} WHERE id IN ({_listed(some)})"))
        return lost

    def _lock_unchanged(self, connection: Connection, jobs: Sequence[Job]) -> tuple[list[Job], set[str]]:
        """Returns the jobs that are now locked, and the ids of the others."""
        versions: dict[str, int] = {}
        for some in in_pages(jobs, _LONGEST_LIST):
            rows = f"{self._jobs_name} {_BY_KEY} WHERE id IN ({_listed(some)}) FOR UPDATE SKIP LOCKED"
            versions |= from_json(connection.scalar(text(f"SELECT JSON_OBJECTAGG(id, version) FROM {rows}")) or "{}")
        lost = {job.id for job in jobs if versions.get(job.id) != job.version}
        return [job for job in jobs if job.id not in lost], lost

    def swap(self, connection: Connection, added: list[Row], changed: list[Row], dropped: list[Row]) -> set[str]:
        """The changed entries are locked, compared, and then written by one statement."""
        table, c = self.tables.entries, self.tables.entries.c
        versions: dict[str, int] = {}
        for kind in {row[0] for row in changed}:
            for keys in in_pages([row[1] for row in changed if row[0] == kind], _LONGEST_LIST):
                stored = select(c.name, c.version).where(c.kind == kind, c.name.in_(keys)).with_hint(table, _BY_KEY)
                versions |= {row.name: row.version for row in connection.execute(stored.with_for_update())}
        if won := [dict(zip(c.keys(), row, strict=False)) for row in changed if versions.get(row[1]) == row[-1]]:
            write = mysql.insert(table)
            changes = {name: write.inserted[name] for name in ("value", "due_at", "version")}
            connection.execute(write.on_duplicate_key_update(changes), won)
        return {entry["name"] for entry in won} | super().swap(connection, added, [], dropped)

    def for_rows(self, statement: Select[Any]) -> Select[Any]:
        return statement.with_only_columns(func.json_array(*statement.selected_columns), maintain_column_froms=True)

    def rows(self, connection: Connection, statement: Select[Any], **parameters: object) -> Sequence[Row]:
        return list(from_json(f"[{','.join(connection.scalars(statement, parameters).all())}]"))

    def find_ids(self, query: Query, limit: int) -> Sequence[str] | None:
        if not query.is_longest_waiting:
            return None
        c = self.tables.jobs.c  # the whole queue is sorted for this, so only its index is read
        first = select(c.id).where(self.tables.ready_queue == query.queue).order_by(c.run_at).limit(limit)
        return self.connections.read(lambda connection: connection.scalars(self._on_ready_index(first)).all())

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        return func.octet_length(column)

    def is_own_database(self, connection: Connection) -> bool:
        if connection.dialect.name not in ("mysql", "mariadb"):
            return False
        server, database = self.connections.read(lambda own: own.execute(_IDENTITY).one())
        return tuple(connection.execute(_IDENTITY).one()) in ((server, database), (server, self.connections.schema))

    def insert_joined(self, connection: Connection, first: Job, insert: Callable[[], str | None]) -> str | None:
        """A holder is locked by its id. An insert that met its key would lock a gap, and hold up other enqueues."""
        c = self.tables.jobs.c
        if first.has_key and (holder := self.known_holder(first) or self._own_holder(connection, first)):
            keys = select(c.unique_key, c.idempotency_key).where(c.id == holder).with_for_update(read=True)
            if {*(connection.execute(keys).first() or ())} & ({first.unique_key, first.idempotency_key} - {None}):
                return holder
        return insert()

    def _own_holder(self, connection: Connection, job: Job) -> str | None:
        """One that the user's transaction has itself inserted."""
        try:
            return self._holder(connection, job)
        except OperationalError as error:
            if error.orig and error.orig.args[0] == _SNAPSHOT_OLDER_THAN_TABLE:
                return None
            raise

    def get_joined(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        """A user's transaction reads an old snapshot by default. Only its own new jobs are read there."""
        jobs = self.get(ids) if ids else []
        for own in in_pages(set(ids).difference(job.id for job in jobs)):
            latest = self.tables.whole_jobs.where(self.tables.jobs.c.id.in_(own)).with_for_update(skip_locked=True)
            jobs += [Job(*row) for row in self.rows(connection, self.for_rows(latest))]
        return jobs

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        if not connection.scalar(select(func.get_lock(self._lock_name, self.connections.retrier.remaining * 0.9))):
            raise still_locked()
        try:
            yield
        finally:
            connection.invalidate()  # the lock goes with its connection


def _listed(jobs: Sequence[Job]) -> str:
    """Ids are hex digits, and as parameters they would cost more than the statement does."""
    ids = [job.id for job in jobs]
    if not "".join(ids).isalnum():
        raise ValueError("A job's id must be hex digits.")
    return "'" + "','".join(ids) + "'"


def _size(job_or_row: Job | Row) -> int:
    return job_or_row.characters if isinstance(job_or_row, Job) else int(job_or_row[1])


def _update_size(job: Job) -> int:
    return len(job.history) + len(job.result or "") + len(job.error or "") + len(job.notes or "")


mysql_store = partial(SqlStore, connections=MySqlConnections, dialect=MySqlDialect)
