"""Any database that SQLAlchemy has a dialect for. Statements are plain, and no row lock is asked for.

Each write names the version or state that it expects, so it is right at any isolation level.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    CursorResult,
    Engine,
    Select,
    bindparam,
    func,
    inspect,
    or_,
    select,
)
from sqlalchemy.exc import IntegrityError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.ids import new_id
from jobkit_core.model.job import ENQUEUED, FIELDS, PROCESSING, UPDATE_FIELDS, Job, all_values
from jobkit_core.model.times import SECOND
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAUSED_QUEUE, Claim, Entry, Head, claim_order, first_page
from jobkit_core.stores.formats import prepare
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.sql.layout import SqlLayout
from jobkit_core.stores.sql.portable_connections import diagnose, portable_engine, sql_server_risks
from jobkit_core.stores.sql.selects import shareable
from jobkit_core.stores.sql.store import SqlStore, chunks, links_of, parse_url

T = TypeVar("T")

_IDENTITY = "identity"
_ZONE_STEP = 15 * 60 * SECOND


class PortableStore(SqlStore):
    def __init__(self, settings: Settings, folder: Path) -> None:
        url = parse_url(settings.url)
        self._url = url = url.set(drivername=url.drivername.lower())
        description = url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)
        self._engine = self._create_engine(url, settings)
        self._dialect = self._engine.dialect
        super().__init__(settings, description, self._dialect.name, settings.sql_schema)

    def insert(self, jobs: Sequence[Job]) -> str | None:
        return self._write(lambda connection: self._insert(connection, jobs))

    def insert_in(self, connection: Connection, jobs: Sequence[Job]) -> str | None:
        c = self._tables.jobs.c
        for tries_left in (2, 1, 0):
            try:
                with connection.begin_nested():
                    if jobs[0].has_key:  # changes nothing, and locks the holder
                        connection.execute(
                            self._tables.jobs.update().where(self._holds_key(jobs[0])).values(version=c.version)
                        )
                    return self._insert(connection, jobs)
            except IntegrityError:  # another transaction took the key meanwhile
                if not tries_left:
                    raise
        return None

    def heads(self) -> list[Head]:
        def heads(connection: Connection) -> list[Head]:
            found: list[Head] = []
            while row := connection.execute(self._head_after, {"queue": found[-1].queue if found else ""}).first():
                found.append(Head._make(row))
            paused = self._entries(connection, self._selects.of_kind, kind=PAUSED_QUEUE) if found else []
            return [head for head in found if all(head.queue != entry.key for entry in paused)]

        return self._read(heads)

    def claim(self, claim: Claim) -> list[Job]:
        return sorted(self._write(lambda connection: self._claim(connection, claim)), key=claim_order)

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self._write(lambda connection: self.update_in(connection, jobs))

    def update_in(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        statement = self._tables.jobs.update().where(self._is_unchanged)

        def write(job: Job) -> int:
            values = {field: getattr(job, field) for field in UPDATE_FIELDS[2:]}
            return _matched(connection.execute(statement, {**values, **_version_of(job), "version": job.version + 1}))

        return {job.id for job in _in_lock_order(jobs) if not write(job)}

    def delete(self, jobs: Sequence[Job]) -> set[str]:
        def delete(connection: Connection) -> set[str]:
            lost, links = self._delete(connection, jobs), self._tables.links
            if pairs := links_of([job for job in jobs if job.id not in lost]):
                unlink = links.delete().where(links.c.parent_id == bindparam("of"), links.c.child_id == bindparam("to"))
                connection.execute(unlink, [{"of": parent, "to": child} for parent, child in pairs])
            return lost

        return self._write(delete)

    def swap(self, entries: Sequence[Entry]) -> set[str]:
        table = self._tables.entries

        def swap(connection: Connection) -> set[str]:
            lost, new = set(), [entry for entry in entries if not entry.version]
            for kind in {entry.kind for entry in new}:
                for keys in chunks([entry.key for entry in new if entry.kind == kind]):
                    lost |= {
                        each.key for each in self._entries(connection, self._selects.by_keys, kind=kind, keys=keys)
                    }
            if added := [entry for entry in new if entry.key not in lost and entry.value is not None]:
                connection.execute(
                    table.insert(), [{"kind": each.kind, "name": each.key, **entry_values(each)} for each in added]
                )
            return lost | self._change_entries(connection, [entry for entry in entries if entry.version])

        return self._write(swap) if entries else set()

    def review(self) -> list[tuple[str, str]]:
        return self._read(sql_server_risks) if self._dialect.name == "mssql" else []

    def close(self) -> None:
        self._engine.dispose()

    def _create_engine(self, url: URL, settings: Settings) -> Engine:
        return portable_engine(url, settings.store_timeout)

    def _diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        return diagnose(error)

    def _open(self, settings: Settings) -> str:
        with self._engine.begin() as connection:
            return prepare(SqlLayout(connection, self._tables), settings, self._retrier)

    def _read_clock(self) -> int:
        """Standard SQL gives the time in an unknown zone, perhaps to the second. So it only corrects a gross error."""
        told = self._read(lambda connection: connection.execute(select(func.current_timestamp())).scalar_one())
        local = time.time_ns() // 1000
        ahead = int(told.replace(tzinfo=UTC).timestamp() * SECOND) - local
        ahead -= round(ahead / _ZONE_STEP) * _ZONE_STEP
        return local + ahead if abs(ahead) > 2 * SECOND else local

    def _is_own_database(self, connection: Connection) -> bool:
        """An id in a table is also in a copy of the database, so the names must agree too."""
        theirs, entries = connection.engine.url, self._tables.entries
        if (
            connection.dialect.name != self._dialect.name
            or str(theirs.database).lower() != str(self._url.database).lower()
        ):
            return False
        self.swap([Entry(_IDENTITY, _IDENTITY, new_id())])
        return inspect(connection).has_table(entries.name, entries.schema) and self.read(_IDENTITY) == self._entries(
            connection, self._selects.of_kind, kind=_IDENTITY
        )

    def _on_reader(self, work: Callable[[Connection], T]) -> T:
        with self._engine.connect() as connection:
            return work(connection)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            yield connection

    def _write(self, work: Callable[[Connection], T]) -> T:
        def write() -> T:
            with self._transaction() as connection:
                return work(connection)

        return self._call(write)

    def _insert(self, connection: Connection, jobs: Sequence[Job]) -> str | None:
        table = self._tables.jobs
        if (holder := self._holder(connection, jobs[0])) not in (None, jobs[0].id):
            return holder
        for some in chunks(jobs):
            stored = set(connection.scalars(select(table.c.id).where(table.c.id.in_([job.id for job in some]))))
            if new := [job for job in some if job.id not in stored]:
                connection.execute(table.insert(), [dict(zip(FIELDS, all_values(job), strict=True)) for job in new])
            if pairs := links_of(new):
                connection.execute(self._tables.links.insert(), [{"parent_id": of, "child_id": to} for of, to in pairs])
        return None

    def _change_entries(self, connection: Connection, entries: Sequence[Entry]) -> set[str]:
        table, c = self._tables.entries, self._tables.entries.c
        same = (c.kind == bindparam("of"), c.name == bindparam("key"), c.version == bindparam("was"))
        change, drop = table.update().where(*same), table.delete().where(*same)

        def write(entry: Entry) -> int:
            which = {"of": entry.kind, "key": entry.key, "was": entry.version}
            statement = (drop, which) if entry.value is None else (change, which | entry_values(entry))
            return _matched(connection.execute(*statement))

        return {entry.key for entry in sorted(entries, key=lambda entry: entry.key) if not write(entry)}

    def _holder(self, connection: Connection, job: Job, *, lock: bool = False) -> str | None:
        """The job's own id if it is stored, else that of a job with its key."""
        if not job.has_key:
            return None
        c = self._tables.jobs.c
        statement = select(c.id).where(or_(c.id == job.id, self._holds_key(job)))
        ids = sorted(connection.scalars(statement.with_for_update() if lock else statement))
        return job.id if job.id in ids else next(iter(ids), None)

    def _holds_key(self, job: Job) -> Any:
        c = self._tables.jobs.c
        return or_(*(c[field] == key for field in ("unique_key", "idempotency_key") if (key := getattr(job, field))))

    def _claim(self, connection: Connection, claim: Claim) -> list[Job]:
        sizes = self._rows(connection, self._selects.only_sizes(self._claimable(claim)), {})
        claimed: list[Job] = []
        for ids in chunks([job_id for job_id, _ in first_page(sizes, itemgetter(1))[0]]):
            connection.execute(self._take(claim, ids))
            claimed += [
                job for job in self.get_in(connection, ids) if (job.state, job.token) == (PROCESSING, claim.token)
            ]
        return claimed

    def _claimable(self, claim: Claim) -> Select[Any]:
        c, queue = self._tables.jobs.c, self._tables.ready_queue
        due = self._tables.whole_jobs.where(c.state == ENQUEUED, queue == claim.queue, c.priority >= claim.min_priority)
        if claim.skip_names:
            due = due.where(c.name.not_in(list(claim.skip_names)))
        return due.order_by(c.priority.desc(), c.run_at, c.id).limit(claim.limit)

    def _take(self, claim: Claim, ids: Sequence[str]) -> Any:
        table = self._tables.jobs
        stamp = {"state": PROCESSING, "owner": claim.owner, "token": claim.token, "started_at": claim.now}
        still_due = table.update().where(table.c.id.in_(ids), table.c.state == ENQUEUED)
        return still_due.values(**stamp, version=table.c.version + 1)

    def _delete(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        statement = self._tables.jobs.delete().where(self._is_unchanged)
        return {job.id for job in _in_lock_order(jobs) if not _matched(connection.execute(statement, _version_of(job)))}

    @property
    def _is_unchanged(self) -> Any:
        c = self._tables.jobs.c
        return (c.id == bindparam("job")) & (c.version == bindparam("was"))

    @cached_property
    def _head_after(self) -> Select[Any]:
        c, queue = self._tables.jobs.c, self._tables.ready_queue
        due = select(queue, c.priority, c.run_at).where(c.state == ENQUEUED, queue > bindparam("queue"))
        return shareable(self._on_ready_index(due.order_by(queue, c.priority.desc(), c.run_at).limit(1)))

    def _on_ready_index(self, statement: Select[Any]) -> Select[Any]:
        return statement


def entry_values(entry: Entry) -> dict[str, Any]:
    return {"value": entry.value, "due_at": entry.due_at, "version": entry.next_version()}


def _matched(result: CursorResult[Any]) -> int:
    """An unknown count must not pass for a match, or no write would be fenced."""
    if result.rowcount < 0:
        raise ConfigurationError(
            "The database does not tell how many rows a statement changed, and JobKit needs that. "
            "On SQL Server, turn NOCOUNT off for this login and for the app's sessions."
        )
    return result.rowcount


def _version_of(job: Job) -> dict[str, Any]:
    return {"job": job.id, "was": job.version}


def _in_lock_order(jobs: Sequence[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: job.id)
