"""The statements of the SQL store, in plain SQL. A dialect for one database overrides what that can do better.

These ask for no row lock. Each write names the version or state that it expects, so it is right at any isolation level.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache, partial, reduce
from operator import add, call, itemgetter
from string import ascii_uppercase
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection, Select, Table, bindparam, func, literal_column, or_, select
from sqlalchemy.exc import IntegrityError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.ids import new_id
from jobkit_core.model.job import ENQUEUED, PROCESSING, UPDATE_FIELDS, Job, all_values
from jobkit_core.stores.contract import LONG_FIELDS, PAGE, PAUSED_QUEUE, Claim, Entry, Head, first_page, in_pages
from jobkit_core.stores.query import Query
from jobkit_core.stores.sql.generic.connections import Connections, Writer
from jobkit_core.stores.sql.tables import FORMAT_ENTRY, Indexes, Tables, exists, shareable

Row = Sequence[Any]

_IDENTITY = "identity"


class Dialect:
    """A method that is given no writer or connection takes one from `connections`."""

    indexes = Indexes.WHOLE
    longest_batch = PAGE
    batch_characters = 8_000_000  # far below the largest JSON value a database takes (256 MB on PostgreSQL)
    # Quirks of planners and parsers. `Selects` explains each one where it is used.
    hides_limits = orders_by_state = orders_before_limit = False

    def __init__(self, connections: Connections, namespace: str, schema: str | None) -> None:
        self.connections = connections
        self.tables = Tables(namespace, schema, self.indexes)
        jobs, entries = self.tables.jobs, self.tables.entries
        lengths = (func.coalesce(self._length(jobs.c[field]), literal_column("0")) for field in LONG_FIELDS)
        self.size: ColumnElement[int] = sa.type_coerce(reduce(add, lengths), sa.Integer)
        by_ids = self.tables.whole_jobs.where(jobs.c.id.in_(bindparam("ids", expanding=True)))
        of_kind = select(entries).where(entries.c.kind == bindparam("kind"))
        by_keys = of_kind.where(entries.c.name.in_(bindparam("keys", expanding=True)))
        due = of_kind.where(entries.c.due_at <= bindparam("due_by")).order_by(entries.c.due_at, entries.c.name)
        due = due.limit(bindparam("limit", type_=sa.Integer))
        self.by_ids, self.sizes_by_ids, self.of_kind, self.by_keys, self.due = (
            shareable(self.for_rows(statement))
            for statement in (by_ids, self.only_sizes(by_ids), of_kind, by_keys, due)
        )
        self._jobs_name, self._entries_name = self._name(jobs), self._name(entries)
        self._cached: Callable[..., Any] = lru_cache(256)(call)  # calls a method that builds a statement

    # Inserting

    def insert_ignoring(self, writer: Writer, table: Table, rows: Iterable[Row]) -> object:
        """Inserts the rows whose primary keys are new."""
        return _insert_new(writer, table, rows)

    def insert_one(self, job: Job) -> None:
        """For a job without keys or parents."""
        rows = [all_values(job)]
        self.connections.write(lambda writer: self.insert_ignoring(writer, self.tables.jobs, rows), written=[job])

    def insert_keyed(self, writer: Writer, job: Job) -> bool:
        """Returns False if the job's id, or one of its keys, is taken."""
        return not self.key_holder(writer, job) and bool(_insert_new(writer, self.tables.jobs, [all_values(job)]))

    def key_holder(self, writer: Writer, job: Job) -> str | None:
        """The job's own id if it is stored, else that of a job with one of its keys."""
        return self._holder(writer, job)

    def known_holder(self, job: Job) -> str | None:
        """A look for `key_holder` before the insert, for a database where that insert would wait for a lock."""
        return None

    def key_lock(self, writer: Writer, job: Job) -> AbstractContextManager[object]:
        return nullcontext()

    def _holder(self, connection: Connection, job: Job, *, lock: bool = False) -> str | None:
        c = self.tables.jobs.c
        statement = select(c.id).where(or_(c.id == job.id, self._holds_key(job)))
        ids = sorted(connection.scalars(statement.with_for_update() if lock else statement))
        return job.id if job.id in ids else next(iter(ids), None)

    def _holds_key(self, job: Job) -> ColumnElement[bool]:
        c = self.tables.jobs.c
        return or_(*(c[field] == key for field in ("unique_key", "idempotency_key") if (key := getattr(job, field))))

    # Claiming and changing

    def heads(self) -> list[Head]:
        def heads(connection: Connection) -> list[Head]:
            found: list[Head] = []
            while row := connection.execute(self._head_after, {"queue": found[-1].queue if found else ""}).first():
                found.append(Head._make(row))
            paused = {row[1] for row in self.rows(connection, self.of_kind, kind=PAUSED_QUEUE)} if found else ()
            return [head for head in found if head.queue not in paused]

        return self.connections.read(heads)

    @cached_property
    def _head_after(self) -> Select[Any]:
        c, queue = self.tables.jobs.c, self.tables.ready_queue
        due = select(queue, c.priority, c.run_at).where(c.state == ENQUEUED, queue > bindparam("queue"))
        return shareable(self._on_ready_index(due.order_by(queue, c.priority.desc(), c.run_at).limit(1)))

    def _on_ready_index(self, statement: Select[Any]) -> Select[Any]:
        return statement

    def claim(self, claim: Claim) -> list[Job]:
        """The jobs in any order, with their new versions. The store fills in the fields that `claim` gives."""
        return self.connections.write(lambda connection: self._claim(connection, claim), atomic=True)

    def _claim(self, connection: Connection, claim: Claim) -> list[Job]:
        page, _ = first_page(self.rows(connection, self.only_sizes(self._claimable(claim))), itemgetter(1))
        ids = [job_id for job_id, _ in page]
        for some in in_pages(ids):
            connection.execute(self._take(claim, some))
        return [job for job in self._get_on(connection, ids) if (job.state, job.token) == (PROCESSING, claim.token)]

    def _claimable(self, claim: Claim) -> Select[Any]:
        c, queue = self.tables.jobs.c, self.tables.ready_queue
        due = self.tables.whole_jobs.where(c.state == ENQUEUED, queue == claim.queue, c.priority >= claim.min_priority)
        if claim.skip_names:
            due = due.where(c.name.not_in(list(claim.skip_names)))
        return due.order_by(c.priority.desc(), c.run_at, c.id).limit(claim.limit)

    def _take(self, claim: Claim, ids: Sequence[str]) -> sa.Update:
        table = self.tables.jobs
        stamp = {"state": PROCESSING, "owner": claim.owner, "token": claim.token, "started_at": claim.now}
        still_due = table.update().where(table.c.id.in_(ids), table.c.state == ENQUEUED)
        return still_due.values(**stamp, version=table.c.version + 1)

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self.connections.write(lambda writer: self.update_unchanged(writer, jobs), written=jobs)

    def update_unchanged(self, writer: Writer, jobs: Sequence[Job]) -> set[str]:
        """Returns the ids that lost, as `delete_unchanged` does."""
        statement = self.tables.jobs.update().where(*_expects(self.tables.jobs, "id", "version"))

        def write(job: Job) -> bool:
            changes = {field: getattr(job, field) for field in UPDATE_FIELDS[2:]} | {"version": job.version + 1}
            return _matches(writer, statement, **changes, was_id=job.id, was_version=job.version)

        return {job.id for job in _in_lock_order(jobs) if not write(job)}

    def delete_unchanged(self, writer: Writer, jobs: Sequence[Job]) -> set[str]:
        table = self.tables.jobs
        delete = partial(_matches, writer, table.delete().where(*_expects(table, "id", "version")))
        return {job.id for job in _in_lock_order(jobs) if not delete(was_id=job.id, was_version=job.version)}

    def delete_links(self, writer: Writer, links: Sequence[Row]) -> None:
        unlink = self.tables.links.delete().where(*_expects(self.tables.links, "parent_id", "child_id"))
        writer.execute(unlink, [{"was_parent_id": parent, "was_child_id": child} for parent, child in links])

    def swap(self, writer: Writer, added: list[Row], changed: list[Row], dropped: list[Row]) -> set[str]:
        """Returns the keys that won. A changed or dropped row ends with the version that it expects."""
        table = self.tables.entries
        unchanged = _expects(table, "kind", "name", "version")
        change, drop = table.update().where(*unchanged), table.delete().where(*unchanged)
        won = {row[1] for row in _insert_new(writer, table, added)}
        for kind, key, value, due_at, version, expected in (*changed, *dropped):
            new = {} if value is None else {"value": value, "due_at": due_at, "version": version}
            if _matches(writer, change if new else drop, **new, was_kind=kind, was_name=key, was_version=expected):
                won.add(key)
        return won

    # Reading

    def for_rows(self, statement: Select[Any]) -> Select[Any]:
        """Wraps a statement whose result `rows` will unwrap."""
        return statement

    def rows(self, connection: Connection, statement: Select[Any], **parameters: object) -> Sequence[Row]:
        return connection.execute(statement, parameters).all()

    def get(self, ids: Collection[str]) -> list[Job]:
        return self.connections.read(lambda connection: self._get_on(connection, ids))

    def _get_on(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        return [Job(*row) for some in in_pages(ids) for row in self.rows(connection, self.by_ids, ids=some)]

    def entries(self, statement: Select[Any], **parameters: object) -> list[Entry]:
        return [Entry(*row) for row in self.connections.read(lambda own: self.rows(own, statement, **parameters))]

    def entries_by_key(self, kind: str, keys: Collection[str]) -> list[Entry]:
        return [entry for some in in_pages(keys) for entry in self.entries(self.by_keys, kind=kind, keys=some)]

    def find_ids(self, query: Query, limit: int) -> Sequence[str] | None:
        """A shortcut for a query in order of `run_at` that is best answered from an index alone."""
        return None

    def only_sizes(self, jobs: Select[Any]) -> Select[Any]:
        columns: list[ColumnElement[Any]] = [self.tables.jobs.c.id, self.size.label("size")]
        return jobs.with_only_columns(*columns)

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        """A dialect counts bytes if it can, as counting characters means decoding the text."""
        return func.char_length(column)

    def is_tenant(self, query: Query) -> ColumnElement[bool]:
        return self.tables.jobs.c.tenant == bindparam("tenant")

    def search_pattern(self, text: str) -> str:
        return "".join(f"/{each}" if each in "/%_[" else each for each in text)

    def contains(self, column: ColumnElement[str], pattern: ColumnElement[str]) -> ColumnElement[bool]:
        """Ignores the case of ASCII letters only. lower() folds more, so it just spares most rows the exact test."""
        folded = column
        for letter in ascii_uppercase:
            folded = func.replace(folded, literal_column(f"'{letter}'"), literal_column(f"'{letter.lower()}'"))
        return func.lower(column).contains(func.lower(pattern), escape="/") & folded.contains(pattern, escape="/")

    # A user's transaction

    def is_own_database(self, connection: Connection) -> bool:
        """It compares an id that is kept in a table. A copy of the database has that too, so the names must agree."""
        ours, theirs, entries = self.connections.engine, connection.engine, self.tables.entries
        if theirs.name != ours.name or str(theirs.url.database).lower() != str(ours.url.database).lower():
            return False
        self.connections.write(lambda own: _insert_new(own, entries, [(_IDENTITY, _IDENTITY, new_id(), None, 1)]))
        identity = partial(self.rows, statement=self.of_kind, kind=_IDENTITY)
        return exists(connection, entries) and self.connections.read(identity) == identity(connection)

    @staticmethod
    def commits_each_statement(connection: Connection) -> bool:
        pooled = connection.connection
        try:
            return connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)  # type: ignore[arg-type]
        except NotImplementedError:  # pymssql has the second name, and most other drivers the first
            names = ("autocommit", "autocommit_state")
            return any(getattr(pooled.driver_connection, name, None) is True for name in names)

    @staticmethod
    def begins_without_the_write_lock(connection: Connection) -> bool:
        """Only a database with one lock for all writers has such transactions."""
        return False

    def on_join(self, connection: Connection) -> None:
        """Called whenever the store joins the connection's transaction."""

    def writer_on(self, connection: Connection) -> Writer:
        return connection

    def borrow(self, connection: Connection, *, locks_rows: bool) -> AbstractContextManager[object]:
        """Makes the connection fit for JobKit's statements while they run."""
        return nullcontext()

    def insert_joined(self, connection: Connection, first: Job, insert: Callable[[], str | None]) -> str | None:
        """Calls `insert`. A job that holds a key of `first` must stay locked until the transaction ends."""

        def insert_in_savepoint() -> str | None:
            with connection.begin_nested():
                if first.has_key:  # changes nothing, and locks the holder
                    connection.execute(jobs.update().where(self._holds_key(first)).values(version=jobs.c.version))
                return insert()

        jobs = self.tables.jobs
        for _ in range(2):
            with suppress(IntegrityError):  # another transaction took the key meanwhile
                return insert_in_savepoint()
        return insert_in_savepoint()

    def get_joined(self, connection: Connection, ids: Collection[str]) -> list[Job]:
        return self._get_on(connection, ids)

    # The schema

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        """Locks the format's row until the commit. Before that row exists, the loser of a race fails and retries."""
        entries = self.tables.entries
        if exists(connection, entries):
            connection.execute(entries.update().where(entries.c.kind == FORMAT_ENTRY), {"version": 1})
        yield

    def tuning(self) -> list[sa.TextClause]:
        """Statements to run once the tables are created."""
        return []

    def _name(self, table: Table) -> str:
        """The table's name as `text()` needs it."""
        name = self.connections.engine.dialect.identifier_preparer.format_table(table)
        return name.replace("%%", "%").replace(":", "\\:")


def _insert_new(connection: Connection, table: Table, rows: Iterable[Row]) -> list[Row]:
    """Inserts and returns the rows whose primary keys are not stored. Each row starts with its key."""
    key, inserted = list(table.primary_key), []
    for some in in_pages(rows):
        candidates = (column.in_({row[position] for row in some}) for position, column in enumerate(key))
        stored = set(map(tuple, connection.execute(select(*key).where(*candidates))))
        if new := [row for row in some if tuple(row[: len(key)]) not in stored]:
            connection.execute(table.insert(), [dict(zip(table.c.keys(), row, strict=True)) for row in new])
            inserted += new
    return inserted


def _expects(table: Table, *columns: str) -> list[ColumnElement[bool]]:
    return [table.c[column] == bindparam(f"was_{column}") for column in columns]


def _matches(connection: Connection, write: sa.Update | sa.Delete, **parameters: object) -> bool:
    """Runs the write, and tells whether it found a row."""
    result = connection.execute(write, parameters)
    if result.rowcount < 0:  # an unknown count must not pass for a match, or no write would be fenced
        raise ConfigurationError(
            "The database does not tell how many rows a statement changed, and JobKit needs that. "
            "On SQL Server, turn NOCOUNT off for this login and for the app's sessions."
        )
    return result.rowcount > 0


def _in_lock_order(jobs: Sequence[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: job.id)
