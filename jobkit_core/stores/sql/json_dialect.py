"""What SQLite and PostgreSQL share: a whole batch is one JSON parameter of one statement.

The statements are plain text, and run either straight on the driver or on a user's SQLAlchemy connection.
A method that ends in `_sql` and takes a `shape` builds its statement for rows that `pack` gave that shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol

from pydantic_core import to_json
from sqlalchemy import Column, Connection, Table, TextClause, column, text

from jobkit_core.model.job import FIELDS, UPDATE_FIELDS, Job, all_values
from jobkit_core.stores.contract import LONG_FIELDS, PAGE_BYTES, PAUSED_QUEUE, Claim
from jobkit_core.stores.sql.generic.dialect import Dialect, Row
from jobkit_core.stores.sql.packing import NULL, SAME, VARIES, pack
from jobkit_core.stores.sql.tables import Indexes

NEW_ENTRY = "value = new_value, due_at = new_due_at, version = new_version"
CLAIMED = "state = 'processing', owner = :owner, token = :token, started_at = :now, version = j.version + 1"
_KNOWN_TO_THE_CLAIMER = ("state", "queue", "started_at", "owner", "token")
CLAIMED_COLUMNS = ", ".join("NULL" if field in _KNOWN_TO_THE_CLAIMER else f"j.{field}" for field in FIELDS)


class Result(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> Sequence[Any]: ...


Run = Callable[[str, dict[str, Any]], Result]
"""Runs a statement with `:named` parameters."""

_clause: Callable[[str], TextClause] = lru_cache(256)(text)


class JsonDialect(Dialect, ABC):
    indexes = Indexes.PARTIAL
    _ELEMENTS: str  # a FROM item named `e`, with one row for each element of the JSON array `:rows`
    _ELEMENT: str  # the field of `e.value` at position `{}`
    _SHARE_LOCK = ""
    _ENQUEUED = "state = 'enqueued'"

    @abstractmethod
    def _change_entries_sql(self, shape: str) -> str: ...

    @abstractmethod
    def _drop_entries_sql(self, shape: str) -> str: ...

    def _typed(self, value: str, column: Column[Any]) -> str:
        return value

    def writer_on(self, connection: Connection) -> Run:
        return lambda statement, parameters: connection.execute(_clause(statement), parameters)

    def insert_ignoring(self, run: Run, table: Table, rows: Iterable[Row]) -> Result:
        shape, parameters = pack(rows)
        return run(self._cached(self._insert_sql, shape, table), parameters)

    def insert_keyed(self, run: Run, job: Job) -> bool:
        return bool(self.insert_ignoring(run, self.tables.jobs, [all_values(job)]).rowcount)

    def key_holder(self, run: Run, job: Job) -> str | None:
        holders = run(
            f"SELECT id FROM {self._jobs_name} "
            "WHERE id = :id OR unique_key = :unique_key OR idempotency_key = :idempotency_key "
            f"ORDER BY id = :id DESC, id {self._SHARE_LOCK}",
            {"id": job.id, "unique_key": job.unique_key, "idempotency_key": job.idempotency_key},
        ).fetchall()
        return str(holders[0][0]) if holders else None

    def insert_joined(self, connection: Connection, first: Job, insert: Callable[[], str | None]) -> str | None:
        """It needs no savepoint, as a key that is taken raises no error."""
        return insert()

    def delete_links(self, run: Run, links: Sequence[Row]) -> None:
        self._run(run, self._delete_links_sql, links)

    def swap(self, run: Run, added: list[Row], changed: list[Row], dropped: list[Row]) -> set[str]:
        groups = (self._add_entries_sql, added), (self._change_entries_sql, changed), (self._drop_entries_sql, dropped)
        return {key for build, rows in groups if rows for (key,) in self._run(run, build, rows).fetchall()}

    def _run(self, run: Run, build: Callable[[str], str], rows: Iterable[Row], **more: object) -> Result:
        shape, parameters = pack(rows)
        return run(self._cached(build, shape), parameters | more)

    def _unpacked(self, table: Table, names: Sequence[str], shape: str) -> list[str]:
        """An expression for each column of the packed rows."""
        values = []
        for position, name in enumerate(names):
            element = self._ELEMENT.format(shape.count(VARIES, 0, position))
            value = {NULL: "NULL", SAME: f":p{position}", VARIES: element}[shape[position]]
            values.append(self._typed(value, table.c[name]))
        return values

    def _from(self, shape: str) -> str:
        return f"FROM {self._ELEMENTS}" if VARIES in shape else ""

    def _select_rows(self, table: Table, shape: str) -> str:
        return f"SELECT {', '.join(self._unpacked(table, table.c.keys(), shape))} {self._from(shape)}"

    def _insert_sql(self, shape: str, table: Table) -> str:
        return (
            f"INSERT INTO {self._name(table)} ({', '.join(table.c.keys())}) {self._select_rows(table, shape)} "
            "WHERE true ON CONFLICT DO NOTHING"  # SQLite's parser needs the WHERE
        )

    def _delete_links_sql(self, shape: str) -> str:
        links = self.tables.links
        return f"DELETE FROM {self._name(links)} WHERE (parent_id, child_id) IN ({self._select_rows(links, shape)})"

    def _add_entries_sql(self, shape: str) -> str:
        return f"{self._insert_sql(shape, self.tables.entries)} RETURNING name"

    def _given_entries(self, shape: str) -> str:
        values = self._unpacked(self.tables.entries, [*self.tables.entries.c.keys(), "version"], shape)
        names = ("of_kind", "of_name", "new_value", "new_due_at", "new_version", "old_version")
        named = ", ".join(f"{value} AS {name}" for value, name in zip(values, names, strict=True))
        return f"(SELECT {named} {self._from(shape)}) AS given"

    def _job_values(self, shape: str) -> list[str]:
        """For rows that start with a job's id and version."""
        return self._unpacked(self.tables.jobs, UPDATE_FIELDS[: len(shape)], shape)

    def _is_unchanged(self, shape: str) -> str:
        return "j.id = {} AND j.version = {}".format(*self._job_values(shape))

    def _assignments(self, shape: str, version: str = "j.version + 1") -> str:
        values = zip(UPDATE_FIELDS[2:], self._job_values(shape)[2:], strict=True)
        return ", ".join((f"version = {version}", *(f"{name} = {value}" for name, value in values)))

    def _where_claimable(self, condition: str = "") -> str:
        """Selects the jobs to claim, from WHERE to LIMIT. `condition` must end in AND."""
        return (
            f"WHERE {condition}{self._ENQUEUED} AND queue = :queue AND priority >= :min_priority AND name NOT IN "
            f"(SELECT {self._ELEMENT.format(0)} FROM {self._ELEMENTS}) ORDER BY priority DESC, run_at, id LIMIT :limit"
        )

    def _claim_parameters(self, claim: Claim) -> dict[str, Any]:
        return {**claim._asdict(), "rows": to_json([[name] for name in claim.skip_names]).decode()}

    def _first_page(self, key: str, rows: str) -> str:
        """Selects the `key` of each of the `rows`, which is SQL from FROM on, until they reach `PAGE_BYTES`."""
        sized = f"SELECT {key} AS place, {self._size_sql} AS size {rows}"
        summed = f"SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS ahead FROM ({sized}) AS sized"
        return f"SELECT place FROM ({summed}) AS summed WHERE ahead < {PAGE_BYTES}"

    @cached_property
    def _size_sql(self) -> str:
        lengths = (self._length(column(field)).compile(self.connections.engine) for field in LONG_FIELDS)
        return " + ".join(f"coalesce({length}, 0)" for length in lengths)

    @cached_property
    def _not_paused(self) -> str:
        return f"NOT EXISTS (SELECT 1 FROM {self._entries_name} p WHERE p.kind = '{PAUSED_QUEUE}' AND p.name = queue)"
