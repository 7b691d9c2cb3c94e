"""What SQLite and PostgreSQL share: a whole batch is one JSON parameter of one statement.

The statements are plain text, and run either straight on the driver or on a user's SQLAlchemy connection.
A method that ends in `_sql` and takes a `shape` builds its statement for rows that `pack` gave that shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import starmap
from operator import itemgetter
from typing import Any, Protocol

from pydantic_core import from_json, to_json
from sqlalchemy import Column, Connection, Index, Table, TextClause, column, text

from jobkit_core.model.job import FIELDS, Job
from jobkit_core.stores.contract import PAGE_BYTES, PAUSED_QUEUE, Claim, Entry, JournalItem
from jobkit_core.stores.sql.generic.dialect import Dialect
from jobkit_core.stores.sql.packing import NULL, SAME, VARIES, pack
from jobkit_core.stores.sql.rows import WRITTEN_COLUMNS, Row, whole_rows
from jobkit_core.stores.sql.tables import Indexes
from jobkit_core.stores.wait_keys import Range

NEW_ENTRY = "value = new_value, due_at = new_due_at, version = new_version"
CLAIMED = (
    "state = 'processing', wait_key = NULL, owner = :owner, token = :token, started_at = :now, version = j.version + 1"
)
_KNOWN_TO_THE_CLAIMER = ("state", "queue", "started_at", "owner", "token")
CLAIMED_COLUMNS = ", ".join("NULL" if field in _KNOWN_TO_THE_CLAIMER else f"j.{field}" for field in FIELDS)
_JOB_COLUMNS = ", ".join(f"t.{field}" for field in FIELDS)
_ENTRY_COLUMNS = "t.kind, t.name, t.value, t.due_at, t.version"


class Result(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> Sequence[Any]: ...


@dataclass(slots=True)
class Fetched:
    rows: list[Any]
    rowcount: int

    def fetchall(self) -> list[Any]:
        return self.rows


Run = Callable[[str, dict[str, Any]], Result]
"""Runs a statement with `:named` parameters."""

_clause: Callable[[str], TextClause] = lru_cache(256)(text)


class JsonDialect(Dialect, ABC):
    indexes = Indexes.PARTIAL
    _ELEMENTS: str  # a FROM item named `e`, with one row for each element of the JSON array `:rows`
    _ELEMENT: str  # the field of `e.value` at position `{}`
    _TEXTS: str  # a FROM item named `{1}`, whose `value` is each text of the JSON array in the parameter `{0}`
    _ROW_ID: str
    _AMONG: str  # tests whether `{}` is among what `{}` selects, by one index lookup for each of those
    _JSON_ROWS: str  # aggregates the columns `{}` to the text of a JSON array of arrays, or to NULL for no rows
    _LEAST = "SELECT {0} FROM {1} ORDER BY {0} LIMIT 1"  # with stale statistics, min() may read every row
    _SHARE_LOCK = _EXCLUSIVE_LOCK = ""

    @abstractmethod
    def _change_entries_sql(self, shape: str) -> str: ...

    @abstractmethod
    def _drop_entries_sql(self, shape: str) -> str: ...

    @abstractmethod
    def _by_keys_sql(self, table: str, column: str, also: str = "true") -> str:
        """From FROM on: as `t`, the row whose `column` has each value of the JSON array `:keys`."""

    @abstractmethod
    def _select(self, columns: str, rows: str, **parameters: object) -> Sequence[Row]:
        """`rows` is SQL from FROM on."""

    def _typed(self, value: str, column: Column[Any]) -> str:
        return value

    def writer_on(self, connection: Connection) -> Run:
        return lambda statement, parameters: connection.execute(_clause(statement), parameters)

    def insert_ignoring(self, run: Run, table: Table, rows: Iterable[Row]) -> Result:
        shape, parameters = pack(rows)
        return run(self._cached(self._insert_sql, shape, table), parameters)

    def insert_keyed(self, run: Run, job: Job) -> bool:
        return bool(self.insert_ignoring(run, self.tables.jobs, whole_rows([job])).rowcount)

    def key_holder(self, run: Run, job: Job) -> str | None:
        holders = run(
            f"SELECT id FROM {self._jobs_name} "
            "WHERE id = :id OR unique_key = :unique_key OR idempotency_key = :idempotency_key "
            f"ORDER BY id = :id DESC, id {self._EXCLUSIVE_LOCK if job.is_debounced else self._SHARE_LOCK}",
            {"id": job.id, "unique_key": job.unique_key, "idempotency_key": job.idempotency_key},
        ).fetchall()
        return str(holders[0][0]) if holders else None

    def insert_joined(self, connection: Connection, first: Job, insert: Callable[[], str | None]) -> str | None:
        """It needs no savepoint, as a key that is taken raises no error."""
        return insert()

    def get(self, ids: Collection[str]) -> list[Job]:
        return list(starmap(Job, self._select(_JOB_COLUMNS, self._jobs_by_id_sql, keys=as_json(set(ids)))))

    def sizes(self, ids: Collection[str]) -> Sequence[Row]:
        return self._select(f"t.id, {self._size_sql}", self._jobs_by_id_sql, keys=as_json(set(ids)))

    @cached_property
    def _jobs_by_id_sql(self) -> str:
        return self._by_keys_sql(self._jobs_name, "id")

    def entries_of_kind(self, kind: str) -> list[Entry]:
        rows = f"FROM {self._entries_name} AS t WHERE kind = :kind"
        return list(starmap(Entry, self._select(_ENTRY_COLUMNS, rows, kind=kind)))

    def entries_by_key(self, kind: str, keys: Collection[str]) -> list[Entry]:
        rows = self._by_keys_sql(self._entries_name, "name", "kind = :kind")
        return list(starmap(Entry, self._select(_ENTRY_COLUMNS, rows, kind=kind, keys=as_json(set(keys)))))

    def _run_text(self, run: Run, statement: str, parameters: dict[str, Any]) -> Result:
        return run(statement, parameters)

    def ends(self, run: Run, index: Index, keys: Collection[str], count: int, last: bool) -> dict[str, list[Row]]:
        found = json_value(run(self._cached(self._ends_sql, index, last), {"keys": as_json(set(keys)), "limit": count}))
        return {key: rows for key, packed in found if (rows := from_json(packed or "[]"))}

    def _ends_sql(self, index: Index, last: bool) -> str:
        rows = self._JSON_ROWS.format(f"{index.columns[1].name}, id")
        return self._for_each_key(f"SELECT '' || {rows} FROM ({self._end_sql(index, last)}) AS rows_of_key")

    def depths(self, run: Run, keys: Collection[str], cap: int) -> Iterable[Row]:
        count = f"SELECT count(*) FROM ({self._end_sql(self.tables.waiting, last=False)}) AS rows_of_key"
        return json_value(run(self._for_each_key(count), {"keys": as_json(set(keys)), "limit": cap}))

    def _end_sql(self, index: Index, last: bool) -> str:
        """PostgreSQL's planner cannot see this limit, so it keeps to the index whatever its statistics say."""
        key, number, *_ = index.columns.keys()
        order = f"{number} DESC, id DESC" if last else f"{number}, id"
        where = f"{key} = k.value AND {number} IS NOT NULL"
        return f"SELECT {number}, id FROM {self._jobs_name} WHERE {where} ORDER BY {order} LIMIT (SELECT :limit)"

    def _for_each_key(self, value: str) -> str:
        return f"SELECT {self._JSON_ROWS.format(f'k.value, ({value})')} FROM {self._TEXTS.format('keys', 'k')}"

    def delete_rows(self, run: Run, table: Table, keys: Sequence[Row]) -> None:
        shape, parameters = pack(keys)
        run(self._cached(self._delete_rows_sql, shape, table), parameters)

    def _delete_rows_sql(self, shape: str, table: Table) -> str:
        name, key = self.name_of(table), table.primary_key.columns.keys()
        is_given = " AND ".join(map("{} = {}".format, key, self._unpacked(table, key, shape)))
        rows = f"SELECT (SELECT {self._ROW_ID} FROM {name} WHERE {is_given}) {self._from(shape)}"
        return f"DELETE FROM {name} WHERE {self._AMONG.format(self._ROW_ID, rows)}"

    def append_on(self, run: Run, items: Sequence[JournalItem]) -> set[tuple[str, str]]:
        won = self._run(run, self._append_sql, items).fetchall()
        return set() if len(won) == len(items) else {item[:2] for item in items}.difference(map(tuple, won))

    def _append_sql(self, shape: str) -> str:
        *values, is_owned = self._journal_values(shape)
        return (
            f"INSERT INTO {self.name_of(self.tables.journal)} (job_id, name, value) SELECT {', '.join(values)} "
            f"{self._from(shape)} WHERE {is_owned} ON CONFLICT DO NOTHING RETURNING job_id, name"
        )

    def _journal_values(self, shape: str) -> list[str]:
        """An item's job id, key and value, and then whether it may be written."""
        job_id, key, value, token = self._unpacked(self.tables.journal, ("job_id", "name", "value", "name"), shape)
        is_owner = f"j.id = {job_id} AND ({token} IS NULL OR j.token = {token})"
        return [
            job_id,
            key,
            value,
            f"EXISTS (SELECT 1 FROM {self._jobs_name} AS j WHERE {is_owner} {self._SHARE_LOCK})",
        ]

    def journal(self, job_id: str, keys: Range, but: str, limit: int) -> Sequence[Row]:
        parameters = {"job_id": job_id, "start": keys[0], "end": keys[1], "but": but, "limit": limit}
        return sorted(
            self._select(f"name, value, {self._value_size}", self._journal_sql, **parameters), key=itemgetter(0)
        )

    @cached_property
    def _journal_sql(self) -> str:
        journal = self.name_of(self.tables.journal)
        within = "job_id = :job_id AND name >= :start AND name < :end AND name <> :but"
        first = f"FROM {journal} WHERE {within} ORDER BY name LIMIT (SELECT :limit)"
        page = self._first_page(f"SELECT {self._ROW_ID} AS place, {self._value_size} AS size {first}")
        return f"FROM {journal} WHERE {self._AMONG.format(self._ROW_ID, page)}"

    @cached_property
    def _value_size(self) -> str:
        return str(self._length(column("value")).compile(self.connections.engine))

    def delete_journals(self, run: Run, job_ids: Sequence[str]) -> None:
        is_given = self._AMONG.format("job_id", f"SELECT k.value FROM {self._TEXTS.format('keys', 'k')}")
        run(f"DELETE FROM {self.name_of(self.tables.journal)} WHERE {is_given}", {"keys": as_json(job_ids)})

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
            f"INSERT INTO {self.name_of(table)} ({', '.join(table.c.keys())}) {self._select_rows(table, shape)} "
            "WHERE true ON CONFLICT DO NOTHING"  # SQLite's parser needs the WHERE
        )

    def _add_entries_sql(self, shape: str) -> str:
        return f"{self._insert_sql(shape, self.tables.entries)} RETURNING name"

    def _given_entries(self, shape: str) -> str:
        values = self._unpacked(self.tables.entries, [*self.tables.entries.c.keys(), "version"], shape)
        names = ("of_kind", "of_name", "new_value", "new_due_at", "new_version", "old_version")
        named = ", ".join(f"{value} AS {name}" for value, name in zip(values, names, strict=True))
        return f"(SELECT {named} {self._from(shape)}) AS given"

    def _job_values(self, shape: str) -> list[str]:
        """For rows that start with a job's id and version."""
        return self._unpacked(self.tables.jobs, WRITTEN_COLUMNS[: len(shape)], shape)

    def _is_unchanged(self, shape: str) -> str:
        return "j.id = {} AND j.version = {}".format(*self._job_values(shape))

    def _assignments(self, shape: str, version: str = "j.version + 1") -> str:
        values = zip(WRITTEN_COLUMNS[2:], self._job_values(shape)[2:], strict=False)
        return ", ".join((f"version = {version}", *(f"{name} = {value}" for name, value in values)))

    def _first_of_key(self, is_of_key: str, skips_names: bool) -> str:
        """Selects the jobs to claim of one wait key, from WHERE to LIMIT."""
        skipping = f"AND name NOT IN (SELECT n.value FROM {self._TEXTS.format('names', 'n')})" if skips_names else ""
        return f"WHERE {is_of_key} {skipping} ORDER BY run_at, id LIMIT (SELECT :each)"

    def _claim_parameters(self, claim: Claim) -> dict[str, Any]:
        return {**claim._asdict(), "each": min(claim.each, claim.limit), "names": as_json(claim.skip_names)}

    def _first_page(self, sized: str) -> str:
        """Of the rows that `sized` selects, this selects each `place` until their `size` reaches `PAGE_BYTES`."""
        summed = f"SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS ahead FROM ({sized}) AS sized"
        return f"SELECT place FROM ({summed}) AS summed WHERE ahead < {PAGE_BYTES}"

    @cached_property
    def _is_paused(self) -> str:
        """For the column `queue` of an outer query."""
        return (
            f"(SELECT true FROM {self._entries_name} p WHERE p.kind = '{PAUSED_QUEUE}' AND p.name = queue) IS NOT NULL"
        )


def as_json(values: Iterable[object]) -> str:
    return to_json(list(values)).decode()


def json_value(result: Result) -> list[Any]:
    """The JSON array that a statement returned as its only value."""
    return list(from_json(result.fetchall()[0][0] or "[]"))
