"""MySQL and MariaDB, on PyMySQL.

That driver is pure Python and pays for every value, so a batch goes in as one JSON parameter and each row
comes back as one JSON array.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from sqlalchemy import URL, Connection, Engine, Select, Table, TextClause, case, func, select, text
from sqlalchemy.dialects.mysql import insert
from sqlalchemy.exc import OperationalError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import FIELDS, PROCESSING, UPDATE_FIELDS, Job, all_values, update_values
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE_BYTES, Claim, Entry, Joined, first_page
from jobkit_core.stores.formats import prepare, still_locked
from jobkit_core.stores.query import Query
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.sql.layout import SqlLayout
from jobkit_core.stores.sql.mysql_connections import check_server, diagnose, mysql_engine, risks
from jobkit_core.stores.sql.mysql_sessions import MySqlSession
from jobkit_core.stores.sql.packing import NULL, SAME, VARIES, batches, pack
from jobkit_core.stores.sql.portable import PortableStore, entry_values
from jobkit_core.stores.sql.store import chunks, links_of
from jobkit_core.stores.sql.tables import name_in_text

_BATCH_CHARACTERS = 1_000_000  # escaped twice, that stays below MariaDB's default max_allowed_packet
_IDENTITY = text("SELECT CAST(CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir) AS CHAR), DATABASE()")
_SNAPSHOT_OLDER_THAN_TABLE = 1412
_LONGEST_LIST = 999  # MariaDB turns a longer one into a join
_BY_KEY = "FORCE INDEX (PRIMARY)"  # a scan would wait for every locked row


class MySqlStore(PortableStore):
    def __init__(self, settings: Settings, folder: Path) -> None:
        super().__init__(settings, folder)
        if not self._url.database:
            raise ConfigurationError("The setting url names no database. End it with one, as in mysql://host/app.")
        # Full names keep the statements right on a user's connection.
        self._use_schema(settings.sql_schema or self._url.database)
        self._lock_name = f"jobkit {zlib.crc32(self._tables.jobs.fullname.encode())}"  # names are server-wide
        self._statement = lru_cache(256)(self._write_rows_sql)

    def insert(self, jobs: Sequence[Job]) -> str | None:
        first = jobs[0]
        if len(jobs) == 1 and not (first.parents or first.has_key):
            return self._read(lambda connection: self._insert(connection, jobs))  # one statement commits by itself
        # A plain read first, since a holder may be locked by a user's transaction.
        if first.has_key and (holder := self._known_holder(first)) not in (None, first.id):
            return holder
        return super().insert(jobs)

    def join(self, connection: Connection) -> Joined | None:
        joined = super().join(connection)
        return joined and MySqlSession(joined, connection)

    def insert_in(self, connection: Connection, jobs: Sequence[Job]) -> str | None:
        """A holder is locked by its id. An insert that met its key would lock a gap, and hold up other enqueues."""
        first, c = jobs[0], self._tables.jobs.c
        if first.has_key and (holder := self._known_holder(first) or self._own_holder(connection, first)):
            keys = select(c.unique_key, c.idempotency_key).where(c.id == holder).with_for_update(read=True)
            if {*(connection.execute(keys).first() or ())} & ({first.unique_key, first.idempotency_key} - {None}):
                return holder
        return self._insert(connection, jobs)

    def update_in(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        won, lost = self._lock_unchanged(connection, jobs)
        for batch in batches(won, _BATCH_CHARACTERS, _update_size):
            self._write_rows(connection, self._tables.jobs, map(update_values, batch))
        return lost

    def get_joined(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        """A user's transaction reads an old snapshot by default. Only its own new jobs are read there."""
        jobs, table = self.get(ids), self._tables.jobs
        for own in chunks(list(set(ids).difference(job.id for job in jobs))):
            latest = self._tables.whole_jobs.where(table.c.id.in_(own)).with_for_update(skip_locked=True)
            jobs += self._jobs(connection, self._for_rows(latest))
        return jobs

    def _find(self, query: Query, limit: int, *, sizes: bool) -> Sequence[Sequence[Any]]:
        if not query.is_longest_waiting:
            return super()._find(query, limit, sizes=sizes)
        # The whole queue is sorted for this, so only its index is read.
        c = self._tables.jobs.c
        first = select(c.id).where(self._tables.ready_queue == query.queue).order_by(c.run_at).limit(limit)
        ids = self._read(lambda connection: connection.scalars(self._on_ready_index(first)).all())
        if sizes:
            found = self.sizes(ids)
            return [(job_id, found[job_id]) for job_id in ids if job_id in found]
        return list(map(all_values, sorted(filter(query.matches, self.get(ids)), key=lambda job: job.run_at)))

    def review(self) -> list[tuple[str, str]]:
        return self._read(risks)

    def _create_engine(self, url: URL, settings: Settings) -> Engine:
        return mysql_engine(url, lambda: self._retrier.remaining)

    def _diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        return diagnose(error)

    def _open(self, settings: Settings) -> str:
        with self._engine.connect() as connection:
            check_server(connection)
            return prepare(SqlLayout(connection, self._tables, self._lock), settings, self._retrier)

    @contextmanager
    def _lock(self, connection: Connection) -> Iterator[None]:
        if not connection.scalar(select(func.get_lock(self._lock_name, self._retrier.remaining * 0.9))):
            raise still_locked()
        try:
            yield
        finally:
            connection.invalidate()  # the lock goes with its connection

    def _read_clock(self) -> int:
        statement = text("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")
        return int(self._read(lambda connection: connection.execute(statement).scalar_one()))

    def _is_own_database(self, connection: Connection) -> bool:
        if connection.dialect.name not in ("mysql", "mariadb"):
            return False
        server, database = self._read(lambda own: own.execute(_IDENTITY).one())
        return tuple(connection.execute(_IDENTITY).one()) in ((server, database), (server, self._schema))

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._engine.connect() as connection:
            try:
                connection.exec_driver_sql("START TRANSACTION")
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                connection.invalidate()  # rolls back, even after a reply that was cut short
                raise

    def _for_rows(self, statement: Select[Any]) -> Select[Any]:
        return statement.with_only_columns(func.json_array(*statement.selected_columns), maintain_column_froms=True)

    def _rows(
        self, connection: Connection, statement: Select[Any], parameters: dict[str, object]
    ) -> Sequence[Sequence[Any]]:
        return list(from_json(f"[{','.join(connection.scalars(statement, parameters).all())}]"))

    def _on_ready_index(self, statement: Select[Any]) -> Select[Any]:
        return statement.with_hint(self._tables.jobs, f"FORCE INDEX (`{self._tables.ready.name}`)")

    def _known_holder(self, job: Job) -> str | None:
        return self._read(lambda connection: self._holder(connection, job))

    def _own_holder(self, connection: Connection, job: Job) -> str | None:
        """One that the user's transaction has itself inserted."""
        try:
            return self._holder(connection, job)
        except OperationalError as error:
            if error.orig and error.orig.args[0] == _SNAPSHOT_OLDER_THAN_TABLE:
                return None
            raise

    def _insert(self, connection: Connection, jobs: Sequence[Job]) -> str | None:
        table, first = self._tables.jobs, jobs[0]
        if first.has_key and (holder := self._insert_keyed(connection, first)) not in (None, first.id):
            return holder
        for batch in batches(jobs[first.has_key :], _BATCH_CHARACTERS):
            self._write_rows(connection, table, map(all_values, batch))
        for pairs in chunks(links_of(jobs), 10_000):
            self._write_rows(connection, self._tables.links, pairs)
        return None

    def _insert_keyed(self, connection: Connection, job: Job) -> str | None:
        insert, row = self._tables.jobs.insert().prefix_with("IGNORE"), dict(zip(FIELDS, all_values(job), strict=True))
        with self._in_turn(connection, job):
            while not connection.execute(insert, row).rowcount:
                # Only a locking read sees past a snapshot, to a holder that has just committed.
                if holder := self._holder(connection, job, lock=True):
                    return holder
        return None

    @contextmanager
    def _in_turn(self, connection: Connection, job: Job) -> Iterator[None]:
        """Two inserts that wait for one uncommitted key would both get its lock, and then deadlock.

        InnoDB cannot see a deadlock that runs through these named locks, so the wait for a turn is cut short.
        """
        names = [f"{self._lock_name} {key}" for key in (job.unique_key, job.idempotency_key) if key]
        connection.execute(select(*(func.get_lock(name, self._retrier.remaining / 2 / len(names)) for name in names)))
        try:
            yield
        finally:
            if not connection.invalidated:
                connection.execute(select(*map(func.release_lock, names)))

    def _claim(self, connection: Connection, claim: Claim) -> list[Job]:
        due = self._on_ready_index(self._claimable(claim)).with_for_update(skip_locked=True)
        # A job within its share of the page comes whole, so most claims read once. A larger one only tells its size.
        size, whole = self._tables.size, func.json_array(*due.selected_columns)
        row = case((size * claim.limit <= PAGE_BYTES, whole), else_=func.json_array(self._tables.jobs.c.id, size))
        rows = self._rows(connection, due.with_only_columns(row), {})
        page, _ = first_page((Job(*each) if len(each) == len(FIELDS) else each for each in rows), _size)
        jobs = [each for each in page if isinstance(each, Job)]
        jobs += self.get_in(connection, [each[0] for each in page if not isinstance(each, Job)])
        if jobs:
            connection.execute(self._take(claim, [job.id for job in jobs]).with_hint(_BY_KEY))
        for job in jobs:
            job.state, job.owner, job.token, job.started_at = PROCESSING, claim.owner, claim.token, claim.now
            job.version += 1
        return jobs

    def _delete(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        won, lost = self._lock_unchanged(connection, jobs)
        name = name_in_text(self._tables.jobs, self._dialect)
        for some in chunks(won, _LONGEST_LIST):
            # Only this form of DELETE takes a hint.
            connection.execute(text(f"DELETE j FROM {name} AS j {_BY_KEY} WHERE id IN ({_listed(some)})"))
        return lost

    def _change_entries(self, connection: Connection, entries: Sequence[Entry]) -> set[str]:
        table, kept = self._tables.entries, [entry for entry in entries if entry.value is not None]
        stored: set[tuple[Any, ...]] = set()
        for kind in {entry.kind for entry in kept}:
            for keys in chunks(sorted(entry.key for entry in kept if entry.kind == kind), _LONGEST_LIST):
                rows = select(table.c.name, table.c.version).where(table.c.kind == kind, table.c.name.in_(keys))
                stored.update(map(tuple, connection.execute(rows.with_hint(table, _BY_KEY).with_for_update())))
        lost = {entry.key for entry in kept if (entry.key, entry.version) not in stored}
        if won := [
            {"kind": each.kind, "name": each.key, **entry_values(each)} for each in kept if each.key not in lost
        ]:
            write = insert(table)
            changes = {name: write.inserted[name] for name in entry_values(kept[0])}
            connection.execute(write.on_duplicate_key_update(changes), won)
        return lost | super()._change_entries(connection, [entry for entry in entries if entry.value is None])

    def _lock_unchanged(self, connection: Connection, jobs: Sequence[Job]) -> tuple[list[Job], set[str]]:
        """Returns the jobs that are now locked, and the ids of the others."""
        versions: dict[str, int] = {}
        name = name_in_text(self._tables.jobs, self._dialect)
        for some in chunks(jobs, _LONGEST_LIST):
            rows = f"{name} {_BY_KEY} WHERE id IN ({_listed(some)}) FOR UPDATE SKIP LOCKED"
            versions |= from_json(connection.scalar(text(f"SELECT JSON_OBJECTAGG(id, version) FROM {rows}")) or "{}")
        lost = {job.id for job in jobs if versions.get(job.id) != job.version}
        return [job for job in jobs if job.id not in lost], lost

    def _write_rows(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        shape, parameters = pack(rows)
        connection.execute(self._statement(table, shape), parameters)

    def _write_rows_sql(self, table: Table, shape: str) -> TextClause:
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
        name, key = name_in_text(table, self._dialect), table.c[0].name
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


def _listed(jobs: Sequence[Job]) -> str:
    """Ids are hex digits, and as parameters they would cost more than the statement does."""
    ids = [job.id for job in jobs]
    if not "".join(ids).isalnum():
        raise ValueError("A job's id must be hex digits.")
    return "'" + "','".join(ids) + "'"


def _size(job_or_row: Job | Sequence[Any]) -> int:
    return job_or_row.characters if isinstance(job_or_row, Job) else int(job_or_row[1])


def _update_size(job: Job) -> int:
    return len(job.history) + len(job.result or "") + len(job.error or "") + len(job.notes or "")
