"""Writes for databases that can unpack JSON: a whole batch crosses as one parameter of one statement.

The statements are plain text, and run either straight on the driver or on a user's SQLAlchemy connection.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import starmap
from typing import Any, NamedTuple, Protocol, TypeVar

from pydantic_core import to_json
from sqlalchemy import Column, Connection, Table, TextClause, text

from jobkit_core.model.job import FIELDS, PROCESSING, UPDATE_FIELDS, Job, all_values
from jobkit_core.stores.contract import LONG_FIELDS, PAGE_BYTES, PAUSED_QUEUE, Claim, Entry, Head, claim_order
from jobkit_core.stores.sql.packing import NULL, SAME, VARIES, batches, pack
from jobkit_core.stores.sql.store import SqlStore, links_of
from jobkit_core.stores.sql.tables import name_in_text

T = TypeVar("T")

_BATCH_CHARACTERS = 8_000_000  # far below the largest JSON value a database takes (256 MB on PostgreSQL)
_TOLD_BY_THE_CLAIM = ("state", "queue", "started_at", "owner", "token")


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> Sequence[Any]: ...


Run = Callable[[str, dict[str, Any]], Rows]
"""Runs a statement with `:named` parameters."""

_clause: Callable[[str], TextClause] = lru_cache(256)(text)


def run_on(connection: Connection) -> Run:
    return lambda statement, parameters: connection.execute(_clause(statement), parameters)


class Unpacked(NamedTuple):
    """Packed rows as SQL: an expression for each column, and the FROM items that those need."""

    values: list[str]
    sources: list[str]

    @property
    def from_clause(self) -> str:
        return f"FROM {', '.join(self.sources)}" if self.sources else ""


Template = Callable[[Any, str], str]
"""A method that writes its statement for rows of a shape."""


class JsonSqlStore(SqlStore):
    _ELEMENTS: str
    """A FROM item named `e`, with one row for each element of the JSON array `:rows`."""
    _LENGTH: str
    """The length in bytes of the column `{}`."""
    _SHARE_LOCK = ""
    _ENQUEUED = "state = 'enqueued'"
    _NEW_ENTRY = "value = new_value, due_at = new_due_at, version = new_version"
    _CLAIMED = "state = 'processing', owner = :owner, token = :token, started_at = :now, version = j.version + 1"

    @abstractmethod
    def _element(self, position: int) -> str:
        """One field of `e.value`."""

    def _typed(self, value: str, column: Column[Any]) -> str:
        return value

    @abstractmethod
    def _write(self, work: Callable[[Run], T], *, atomic: bool = False, announcing: Sequence[Job] = ()) -> T:
        """Each statement commits by itself, unless the work is `atomic`.

        Other processes are then told, if any of the jobs in `announcing` is due.
        """

    @property
    @abstractmethod
    def _heads_sql(self) -> str: ...

    @abstractmethod
    def _claim(self, run: Run, claimable: str, parameters: dict[str, Any]) -> Sequence[Sequence[Any]]:
        """`claimable` selects the rows, from WHERE to LIMIT. Returns their `_claimed_columns`."""

    @abstractmethod
    def _update(self, run: Run, jobs: Sequence[Job]) -> set[str]: ...

    @abstractmethod
    def _delete(self, run: Run, jobs: Sequence[Job]) -> set[str]: ...

    def _announce_at_commit(self, connection: Connection) -> None:
        """Tells other processes that jobs are due, once a user's transaction commits."""

    def insert(self, jobs: Sequence[Job]) -> str | None:
        first = jobs[0]
        if len(jobs) == 1 and not (first.parents or first.has_key):  # the commonest call needs none of the steps below
            self._insert_one(first)
            return None
        parts = list(batches(jobs, _BATCH_CHARACTERS))
        atomic = len(parts) > 1 or any(job.parents for job in jobs) or (len(jobs) > 1 and first.has_key)
        return self._write(lambda run: self._insert(run, parts), atomic=atomic, announcing=jobs)

    def insert_in(self, connection: Connection, jobs: Sequence[Job]) -> str | None:
        matched = self._insert(run_on(connection), list(batches(jobs, _BATCH_CHARACTERS)))
        self._announce_at_commit(connection)
        return matched

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self._write(lambda run: self._update(run, jobs), announcing=jobs)

    def update_in(self, connection: Connection, jobs: Sequence[Job]) -> set[str]:
        return self._update(run_on(connection), jobs)

    def heads(self) -> list[Head]:
        return self._heads({})

    def claim(self, claim: Claim) -> list[Job]:
        return self._claim_where(self._claimable, claim)

    def delete(self, jobs: Sequence[Job]) -> set[str]:
        def delete(run: Run) -> set[str]:
            lost = self._delete(run, jobs)
            if links := links_of([job for job in jobs if job.id not in lost]):
                self._run(run, JsonSqlStore._unlink_sql, links)
            return lost

        return self._write(delete, atomic=True)

    def swap(self, entries: Sequence[Entry]) -> set[str]:
        groups: dict[Template, list[tuple[object, ...]]] = {}
        for entry in sorted(entries, key=lambda entry: entry.key):  # one order of locks for all writers
            write = type(self)._change_entries_sql if entry.version else JsonSqlStore._add_entries_sql
            row = (entry.kind, entry.key, entry.value, entry.due_at, entry.next_version(), entry.version)
            groups.setdefault(type(self)._drop_entries_sql if entry.value is None else write, []).append(row)

        def swap(run: Run) -> set[str]:
            won = [self._run(run, template, rows).fetchall() for template, rows in groups.items()]
            return {entry.key for entry in entries} - {key for keys in won for (key,) in keys}

        return self._write(swap) if entries else set()

    def _insert_one(self, job: Job) -> None:
        statement, parameters = self._packed(JsonSqlStore._insert_sql, [all_values(job)])
        self._write(lambda run: run(statement, parameters), announcing=[job])

    def _heads(self, parameters: dict[str, Any]) -> list[Head]:
        return [Head(*row) for row in self._write(lambda run: run(self._heads_sql, parameters).fetchall())]

    def _claim_where(self, claimable: str, claim: Claim, **more: object) -> list[Job]:
        parameters = {**claim._asdict(), **more, "rows": to_json([[name] for name in claim.skip_names]).decode()}
        jobs = list(starmap(Job, self._write(lambda run: self._claim(run, claimable, parameters))))
        for job in jobs:
            job.state, job.queue = PROCESSING, claim.queue
            job.started_at, job.owner, job.token = claim.now, claim.owner, claim.token
        jobs.sort(key=claim_order)
        return jobs

    def _insert(self, run: Run, parts: list[Sequence[Job]]) -> str | None:
        first = parts[0][0]
        # The holder of the key may finish between the two statements, and then the insert goes through.
        while first.has_key and not self._run(run, JsonSqlStore._insert_sql, [all_values(first)]).rowcount:
            keys = {"id": first.id, "unique_key": first.unique_key, "idempotency_key": first.idempotency_key}
            if holders := run(self._holder_sql, keys).fetchall():
                if holders[0][0] != first.id:
                    return str(holders[0][0])
                break
        for batch in parts:
            if len(batch) > 1 or not batch[0].has_key:
                self._run(run, JsonSqlStore._insert_sql, map(all_values, batch))
            if links := links_of(batch):
                self._run(run, JsonSqlStore._link_sql, links)
        return None

    def _run(self, run: Run, template: Template, rows: Iterable[Sequence[Any]]) -> Rows:
        return run(*self._packed(template, rows))

    def _packed(self, template: Template, rows: Iterable[Sequence[Any]]) -> tuple[str, dict[str, Any]]:
        shape, parameters = pack(rows)
        return self._statement(template, shape), parameters

    @cached_property
    def _statement(self) -> Callable[[Template, str], str]:
        return lru_cache(256)(lambda template, shape: template(self, shape))

    def _unpacked(self, table: Table, names: Sequence[str], shape: str) -> Unpacked:
        values = []
        for position, name in enumerate(names):
            ways = {NULL: "NULL", SAME: f":p{position}", VARIES: self._element(shape.count(VARIES, 0, position))}
            values.append(self._typed(ways[shape[position]], table.c[name]))
        return Unpacked(values, [self._ELEMENTS] if VARIES in shape else [])

    def _name(self, table: Table) -> str:
        return name_in_text(table, self._dialect)

    @cached_property
    def _jobs_name(self) -> str:
        return self._name(self._tables.jobs)

    @cached_property
    def _claimed_columns(self) -> str:
        """Without those that the claim itself tells."""
        return ", ".join("NULL" if field in _TOLD_BY_THE_CLAIM else f"j.{field}" for field in FIELDS)

    @cached_property
    def _claimable(self) -> str:
        return (
            f"WHERE {self._ENQUEUED} AND queue = :queue AND priority >= :min_priority AND name NOT IN "
            f"(SELECT {self._element(0)} FROM {self._ELEMENTS}) ORDER BY priority DESC, run_at, id LIMIT :limit"
        )

    def _first_page(self, key: str, rows: str) -> str:
        """Selects the `key` of each of the `rows`, which is SQL from FROM on, until they reach `PAGE_BYTES`."""
        sized = f"SELECT {key} AS place, {self._size} AS size {rows}"
        summed = f"SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS ahead FROM ({sized}) AS sized"
        return f"SELECT place FROM ({summed}) AS summed WHERE ahead < {PAGE_BYTES}"

    @cached_property
    def _size(self) -> str:
        return " + ".join(f"coalesce({self._LENGTH.format(field)}, 0)" for field in LONG_FIELDS)

    @cached_property
    def _not_paused(self) -> str:
        entries = self._name(self._tables.entries)
        return f"NOT EXISTS (SELECT 1 FROM {entries} p WHERE p.kind = '{PAUSED_QUEUE}' AND p.name = queue)"

    @cached_property
    def _holder_sql(self) -> str:
        return (
            f"SELECT id FROM {self._jobs_name} "
            "WHERE id = :id OR unique_key = :unique_key OR idempotency_key = :idempotency_key "
            f"ORDER BY id = :id DESC, id {self._SHARE_LOCK}"
        )

    def _job_rows(self, shape: str) -> tuple[Unpacked, str]:
        """Rows that start with id and version, and the condition that row `j` is that job, unchanged."""
        rows = self._unpacked(self._tables.jobs, UPDATE_FIELDS[: len(shape)], shape)
        return rows, f"j.id = {rows.values[0]} AND j.version = {rows.values[1]}"

    def _assignments(self, rows: Unpacked, version: str = "j.version + 1") -> str:
        changes = (f"{name} = {value}" for name, value in zip(UPDATE_FIELDS[2:], rows.values[2:], strict=True))
        return ", ".join((f"version = {version}", *changes))

    def _insert_into(self, table: Table, shape: str) -> str:
        rows = self._unpacked(table, table.c.keys(), shape)
        return (
            f"INSERT INTO {self._name(table)} ({', '.join(table.c.keys())}) SELECT {', '.join(rows.values)} "
            f"{rows.from_clause} WHERE true ON CONFLICT DO NOTHING"  # SQLite's parser needs the WHERE
        )

    def _insert_sql(self, shape: str) -> str:
        return self._insert_into(self._tables.jobs, shape)

    def _link_sql(self, shape: str) -> str:
        return self._insert_into(self._tables.links, shape)

    def _unlink_sql(self, shape: str) -> str:
        links = self._tables.links
        rows = self._unpacked(links, links.c.keys(), shape)
        pairs = f"SELECT {', '.join(rows.values)} {rows.from_clause}"
        return f"DELETE FROM {self._name(links)} WHERE (parent_id, child_id) IN ({pairs})"

    def _entry_rows(self, shape: str) -> str:
        rows = self._unpacked(self._tables.entries, [*self._tables.entries.c.keys(), "version"], shape)
        names = ("of_kind", "of_name", "new_value", "new_due_at", "new_version", "old_version")
        named = ", ".join(f"{value} AS {name}" for value, name in zip(rows.values, names, strict=True))
        return f"(SELECT {named} {rows.from_clause}) AS given"

    def _add_entries_sql(self, shape: str) -> str:
        return f"{self._insert_into(self._tables.entries, shape)} RETURNING name"

    def _change_entries_sql(self, shape: str) -> str:
        return (
            f"UPDATE {self._name(self._tables.entries)} SET {self._NEW_ENTRY} FROM {self._entry_rows(shape)} "
            # The coalesce ties the kind to the given row. With a constant, SQLite would walk the whole kind for each.
            "WHERE kind = coalesce(of_kind, of_name) AND name = of_name AND version = old_version RETURNING name"
        )

    def _drop_entries_sql(self, shape: str) -> str:
        return (
            f"DELETE FROM {self._name(self._tables.entries)} WHERE (kind, name, version) IN "
            f"(SELECT of_kind, of_name, old_version FROM {self._entry_rows(shape)}) RETURNING name"
        )


def versions(jobs: Sequence[Job]) -> list[tuple[str, int]]:
    return [(job.id, job.version) for job in jobs]
