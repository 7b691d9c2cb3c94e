"""The statements of MySQL and MariaDB.

PyMySQL is pure Python and pays for every value, so a batch goes in as one JSON parameter and each row
comes back as one JSON array.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Connection, Index, Select, Table, TextClause, func, select, text
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import IntegrityError, OperationalError

from jobkit_core.model.job import FIELDS, Job
from jobkit_core.stores.contract import PAGE_BYTES, Claim, first_page, in_pages
from jobkit_core.stores.formats import still_locked
from jobkit_core.stores.sql.generic.dialect import Dialect
from jobkit_core.stores.sql.mysql import sessions
from jobkit_core.stores.sql.mysql.connections import MySqlConnections
from jobkit_core.stores.sql.packing import NULL, SAME, VARIES, batches, pack
from jobkit_core.stores.sql.rows import WRITTEN_COLUMNS, Row, whole_rows
from jobkit_core.stores.sql.store import SqlStore
from jobkit_core.stores.sql.tables import Indexes
from jobkit_core.stores.wait_keys import Range

_IDENTITY = text("SELECT CAST(CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir) AS CHAR), DATABASE()")
_SNAPSHOT_OLDER_THAN_TABLE = 1412
_LONGEST_LIST = 999  # MariaDB turns a longer one into a join
_MOST_BRANCHES = 200  # of one UNION
_BY_KEY = "FORCE INDEX (PRIMARY)"  # a scan would wait for every locked row


class MySqlDialect(Dialect):
    indexes = Indexes.COMPUTED
    batch_characters = 1_000_000  # escaped twice, that stays below MariaDB's default max_allowed_packet
    borrow = staticmethod(sessions.borrow)

    def insert_ignoring(self, connection: Connection, table: Table, rows: Iterable[Row]) -> None:
        shape, parameters = pack(rows)
        connection.execute(self._cached(self._insert_sql, table, shape), parameters)

    def _insert_sql(self, table: Table, shape: str, is_strict: bool = False) -> TextClause:
        """Whole rows are inserted unless they exist. Rows of `WRITTEN_COLUMNS` change jobs that are locked."""
        columns = [column for column in table.c if column.computed is None]
        written = WRITTEN_COLUMNS[: len(shape)] if len(shape) < len(columns) else ()
        columns = [*(table.c[name] for name in written), *(each for each in columns if each.name not in written)]
        values: list[str] = []
        unpacked: list[str] = []
        for position, (mark, column) in enumerate(zip(shape, columns, strict=False)):
            values.append({NULL: "NULL", SAME: f":p{position}", VARIES: f"e.c{position}"}[mark])
            if mark == VARIES:
                kind = "LONGTEXT CHARACTER SET utf8mb4" if column.type.python_type is str else "BIGINT"
                unpacked.append(f"c{position} {kind} PATH '$[{len(unpacked)}]'")
        source = f"JSON_TABLE(:rows, '$[*]' COLUMNS ({', '.join(unpacked)})) AS e" if unpacked else "DUAL"
        name, key = self.name_of(table), table.c[0].name
        changes = [f"{key} = {name}.{key}"]
        if unwritten := columns[len(shape) :]:
            # As an insert that always collides. An UPDATE with a join would go through a temporary table on disk.
            changes = [f"version = {name}.version + 1", *(f"{each} = VALUES({each})" for each in written[2:])]
            values += ["NULL" if column.nullable else "0" for column in unwritten]
        names = ", ".join(column.name for column in columns)
        insert = f"INSERT INTO {name} ({names}) SELECT {', '.join(values)} FROM {source}"
        return text(insert if is_strict else f"{insert} ON DUPLICATE KEY UPDATE {', '.join(changes)}")

    @staticmethod
    def commits_each_statement(connection: Connection) -> bool:
        """Where autocommit is off for the whole server, MySQL still tells the driver that it is on."""
        return Dialect.commits_each_statement(connection) and bool(connection.scalar(text("SELECT @@autocommit")))

    def insert_one(self, job: Job) -> None:
        """One statement commits by itself, so it needs no transaction."""
        self.connections.read(lambda connection: self.insert_ignoring(connection, self.tables.jobs, whole_rows([job])))

    def insert_keyed(self, connection: Connection, job: Job) -> bool:
        row = dict(zip(self.tables.jobs.c.keys(), whole_rows([job])[0], strict=False))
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

    def _union(self, connection: Connection, branch: str, parameters: Iterable[Row]) -> Iterator[list[Any]]:
        """Runs the branch for each row of parameters, in few statements. MariaDB has no lateral join."""
        for some in in_pages(parameters, _MOST_BRANCHES):
            statement = " UNION ALL ".join([f"({branch})"] * len(some))
            found = connection.exec_driver_sql(statement, tuple(value for row in some for value in row))
            yield from from_json(f"[{','.join(found.scalars())}]")

    def _from_index(self, index: Index) -> str:
        table = self.connections.engine.dialect.identifier_preparer.format_table(self.tables.jobs)
        return f"FROM {table} FORCE INDEX (`{index.name}`)"

    def _oldest_by_key(self, connection: Connection, ranges: Sequence[Range], limit: int) -> Iterable[Row]:
        """The server skips from key to key for this form of query."""
        keys = f"{self._from_index(self.tables.waiting)} WHERE wait_key >= %s AND wait_key < %s GROUP BY wait_key"
        branch = f"SELECT JSON_ARRAY(%s, wait_key, MIN(run_at)) {keys} ORDER BY wait_key LIMIT {limit}"
        found = self._union(connection, branch, ((place, *each) for place, each in enumerate(ranges)))
        return [row[1:] for row in sorted(found)]

    def ends(
        self, reader: Connection, index: Index, keys: Collection[str], count: int, last: bool
    ) -> dict[str, list[Row]]:
        column, number, *_ = index.columns.keys()
        order = f"{number} DESC, id DESC" if last else f"{number}, id"
        rows = f"{self._from_index(index)} WHERE {column} = %s AND {number} IS NOT NULL ORDER BY {order} LIMIT {count}"
        found = self._union(reader, f"SELECT JSON_ARRAY({column}, {number}, id) {rows}", zip(set(keys), strict=True))
        ends: dict[str, list[Row]] = {}
        for key, *row in sorted(found, reverse=last):
            ends.setdefault(key, []).append(row)
        return ends

    def depths(self, reader: Connection, keys: Collection[str], cap: int) -> Iterable[Row]:
        ones = f"SELECT 1 {self._from_index(self.tables.waiting)} WHERE wait_key = %s LIMIT {cap}"
        branch = f"SELECT JSON_ARRAY(%s, COUNT(*)) FROM ({ones}) AS ones"
        return list(self._union(reader, branch, ((key, key) for key in keys)))

    def _claim(self, connection: Connection, claim: Claim) -> list[Job]:
        rows = islice(self._lock_claimable(connection, claim), claim.limit)
        page, _ = first_page((Job(*each) if len(each) == len(FIELDS) else each for each in rows), _size)
        jobs = [each for each in page if isinstance(each, Job)]
        jobs += self.get_on(connection, [each[0] for each in page if not isinstance(each, Job)])
        if jobs:
            connection.execute(self._take(claim, [job.id for job in jobs]).with_hint(_BY_KEY))
        for job in jobs:
            job.version += 1
        return jobs

    def _lock_claimable(self, connection: Connection, claim: Claim) -> Iterator[Row]:
        """It first reads as many keys as could fill the claim, and twice as many each time that they do not."""
        # A job within its share of the page comes whole, so most claims read once. A larger one only tells its size.
        size, each = self._size_sql, min(claim.each, claim.limit)
        whole, only_size = f"JSON_ARRAY({', '.join(FIELDS)})", f"JSON_ARRAY(id, {size})"
        names = [tuple(claim.skip_names)] if claim.skip_names else []
        branch = (
            f"SELECT CASE WHEN ({size}) * {claim.limit} <= {PAGE_BYTES} THEN {whole} ELSE {only_size} END "
            f"{self._from_index(self.tables.waiting)} WHERE wait_key = %s {'AND name NOT IN %s' if names else ''} "
            f"ORDER BY run_at, id LIMIT {each} FOR UPDATE SKIP LOCKED"
        )
        keys, step = iter(claim.keys), -(-claim.limit // each)
        while some := list(islice(keys, step)):
            yield from self._union(connection, branch, ((key, *names) for key in some))
            step *= 2

    def update_unchanged(self, connection: Connection, rows: list[Row]) -> set[str]:
        lost = self._lock_unchanged(connection, {row[0]: row[1] for row in rows})
        for batch in batches([row for row in rows if row[0] not in lost], self.batch_characters, _row_size):
            self.insert_ignoring(connection, self.tables.jobs, batch)
        return lost

    def delete_unchanged(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        lost = self._lock_unchanged(connection, {job.id: job.version for job in jobs})
        for some in in_pages((job.id for job in jobs if job.id not in lost), _LONGEST_LIST):
            # Only this form of DELETE takes a hint.
            connection.execute(text(f"DELETE j FROM {self._jobs_name} AS j {_BY_KEY} WHERE id IN ({_listed(some)})"))
        return lost

    def _lock_unchanged(self, connection: Connection, expected: dict[str, int]) -> set[str]:
        """Takes each id with its version. Returns the ids of the jobs that are not locked now."""
        versions: dict[str, int] = {}
        for some in in_pages(expected, _LONGEST_LIST):
            rows = f"{self._jobs_name} {_BY_KEY} WHERE id IN ({_listed(some)}) FOR UPDATE SKIP LOCKED"
            versions |= from_json(connection.scalar(text(f"SELECT JSON_OBJECTAGG(id, version) FROM {rows}")) or "{}")
        return {job_id for job_id, version in expected.items() if versions.get(job_id) != version}

    def _lock_tokens(self, connection: Connection, ids: list[str]) -> Iterable[tuple[str, str | None]]:
        jobs = self.tables.jobs
        tokens = select(jobs.c.id, jobs.c.token).with_hint(jobs, _BY_KEY).with_for_update(read=True)
        pages = in_pages(ids, _LONGEST_LIST)
        return [row for some in pages for row in connection.execute(tokens.where(jobs.c.id.in_(some)))]

    def _add_to_journal(self, connection: Connection, rows: Sequence[Row]) -> Sequence[Row]:
        """Only a write sees past a snapshot. A statement that fails is undone, and the transaction goes on."""

        def add(some: Sequence[Row]) -> list[Row]:
            shape, parameters = pack(some)
            try:
                connection.execute(self._cached(self._insert_sql, self.tables.journal, shape, True), parameters)
            except IntegrityError:
                return [added for row in some for added in add([row])] if len(some) > 1 else []
            return list(some)

        return [row for batch in batches(rows, self.batch_characters, _row_size) for row in add(batch)]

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
            keys = (
                select(c.unique_key, c.idempotency_key)
                .where(c.id == holder)
                .with_for_update(read=not first.is_debounced)
            )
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
    def schema_lock(self, connection: Connection) -> Iterator[Callable[[], object]]:
        if not connection.scalar(select(func.get_lock(self._lock_name, self.connections.retrier.remaining * 0.9))):
            raise still_locked()
        try:
            # A migration's statements commit by themselves, but for those of `retiring_kinds`.
            yield lambda: None
        finally:
            connection.invalidate()  # the lock goes with its connection

    @contextmanager
    def retiring_kinds(self, connection: Connection, kinds: Sequence[str]) -> Iterator[None]:
        """A new constraint must hold for the rows that exist, so other writers wait until these are gone."""
        connection.exec_driver_sql("SET autocommit = 0")
        connection.execute(text(f"LOCK TABLES {self._entries_name} WRITE"))
        yield
        self._forbid_kinds(connection, kinds)
        connection.exec_driver_sql("UNLOCK TABLES")
        connection.exec_driver_sql("SET autocommit = 1")


def _listed(ids: Sequence[str]) -> str:
    """Ids are hex digits, and as parameters they would cost more than the statement does."""
    if not "".join(ids).isalnum():
        raise ValueError("A job's id must be hex digits.")
    return "'" + "','".join(ids) + "'"


def _size(job_or_row: Job | Row) -> int:
    return job_or_row.characters if isinstance(job_or_row, Job) else int(job_or_row[1])


def _row_size(row: Row) -> int:
    return sum(len(value) for value in row if type(value) is str)


mysql_store = partial(SqlStore, connections=MySqlConnections, dialect=MySqlDialect)
