"""The three tables of a namespace."""

from functools import reduce
from operator import add
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Computed,
    Dialect,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TextClause,
    Unicode,
    UnicodeText,
    cast,
    func,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy.dialects.mysql import LONGTEXT
from sqlalchemy.types import TypeEngine

from jobkit_core.stores.contract import LONG_FIELDS

NOT_ENQUEUED = "state <> 'enqueued'"

_BY_CODE_POINT = "Latin1_General_100_BIN2"
_MYSQL_OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    # Each server reads its own comment. Their common utf8mb4_bin would ignore trailing spaces.
    "mysql_collate": "/*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */",
}


def _label(length: int) -> TypeEngine[str]:
    """Text that sorts and compares by its bytes."""
    utf16 = Unicode(2 * length, collation=_BY_CODE_POINT)
    return String(length).with_variant(Text(collation="C"), "postgresql").with_variant(utf16, "mssql")


def _long(postgres_collation: str | None = None) -> TypeEngine[str]:
    return (
        UnicodeText()
        .with_variant(Text(collation=postgres_collation), "postgresql")
        .with_variant(LONGTEXT(), "mysql")
        .with_variant(Unicode(collation=_BY_CODE_POINT), "mssql")
    )


def _searched() -> TypeEngine[str]:
    """Long text that compares by its bytes, whatever the database's locale."""
    return _long("C")


def _length(column: Column[str], dialect: str) -> ColumnElement[int]:
    """In bytes where that is quicker, as counting characters means decoding the text."""
    length: ColumnElement[int]
    if dialect == "sqlite":
        length = func.length(cast(column, LargeBinary))
    else:
        length = func.octet_length(column) if dialect in ("postgresql", "mysql") else func.char_length(column)
    return func.coalesce(length, literal_column("0"), type_=Integer)


class Tables:
    def __init__(self, namespace: str, schema: str | None, dialect: str) -> None:
        self.namespace = namespace
        self.dialect = dialect
        self.has_partial_indexes = dialect in ("postgresql", "sqlite")
        self.metadata = MetaData(schema=schema)
        self.jobs = jobs = Table(
            f"{namespace}_jobs",
            self.metadata,
            Column("id", _label(32), primary_key=True),
            Column("version", Integer, nullable=False),
            Column("state", _label(16), nullable=False),
            Column("run_at", BigInteger, nullable=False),
            Column("started_at", BigInteger),
            Column("finished_at", BigInteger),
            Column("attempts", Integer, nullable=False),
            Column("owner", _label(255)),
            Column("token", _label(32)),
            Column("unsettled", Boolean, nullable=False),
            Column("parked_on", _label(32)),
            Column("unique_key", _label(32)),
            Column("result", _long()),
            Column("error", _searched()),
            Column("history", _long(), nullable=False),
            Column("notes", _long()),
            Column("name", _label(200), nullable=False),
            Column("queue", _label(200), nullable=False),
            Column("priority", Integer, nullable=False),
            Column("created_at", BigInteger, nullable=False),
            Column("tenant", _label(200)),
            Column("correlation_id", _label(200)),
            Column("batch_id", _label(32)),
            Column("idempotency_key", _label(32)),
            Column("parents", _long()),
            Column("headers", _long()),
            Column("args", _searched(), nullable=False),
            Column("payload", _long()),
            **_MYSQL_OPTIONS,
        )
        self.links = Table(
            f"{namespace}_links",
            self.metadata,
            Column("parent_id", _label(32), primary_key=True),
            Column("child_id", _label(32), primary_key=True),
            **_MYSQL_OPTIONS,
        )
        self.entries = Table(
            f"{namespace}_entries",
            self.metadata,
            Column("kind", _label(32), primary_key=True),
            Column("name", _label(255), primary_key=True),
            Column("value", _long(), nullable=False),
            Column("due_at", BigInteger),
            Column("version", BigInteger, nullable=False),
            **_MYSQL_OPTIONS,
        )
        c = jobs.c
        self.whole_jobs = select(*c)
        self.size: ColumnElement[int] = reduce(add, (_length(c[field], dialect) for field in LONG_FIELDS))
        partial = self.has_partial_indexes
        # SQLite uses a partial index only for a condition that is spelled like its own.
        self.is_unsettled: ColumnElement[bool] = literal_column("unsettled") if partial else c.unsettled == true()
        self.ready_queue = self._only("ready_queue", c.queue, "state = 'enqueued'")
        self.due_at = self._only("due_at", c.run_at, "state = 'scheduled'")
        self.batch_state = self._only("batch_state", c.state, "batch_id IS NOT NULL")
        self.tenant_state = self._only("tenant_state", c.state, "tenant IS NOT NULL")
        # A plain job pays for two indexes at most, whatever its state.
        whole = not partial and dialect != "mysql"
        in_order = (self.ready_queue, c.priority.desc(), c.run_at, c.id)
        self.ready = self._index("ready", "state = 'enqueued'", *([c.state] if whole else []), *in_order)
        self._index("state", NOT_ENQUEUED, c.state, c.id)
        self._index("due", "state = 'scheduled'", *([] if dialect == "mysql" else [c.state]), self.due_at)
        self._index("unsettled", "unsettled", *(() if partial else (c.unsettled,)), c.id)
        self._index("parked", "parked_on IS NOT NULL", c.parked_on, c.id)
        self._index("batch", "batch_id IS NOT NULL", c.batch_id, self.batch_state, c.id)
        self._index("tenant", "tenant IS NOT NULL", c.tenant, self.tenant_state, c.id)
        self._index("correlation", "correlation_id IS NOT NULL", c.correlation_id, c.id)
        self._index("unique", "unique_key IS NOT NULL", c.unique_key, unique=True)
        self._index("idempotency", "idempotency_key IS NOT NULL", c.idempotency_key, unique=True)
        # Partial, or a plan that was made while the table was small might use it to look up a name.
        has_due, e = text("due_at IS NOT NULL"), self.entries.c
        Index(f"{namespace}_entries_due", e.kind, e.due_at, e.name, postgresql_where=has_due, sqlite_where=has_due)

    def tuning(self, dialect: Dialect) -> list[TextClause]:
        if self.dialect != "postgresql":
            return []
        # Claims walk past dead index entries, so vacuum by their number and not by their share.
        options = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000"
        # The first claims of a backlog would otherwise split every page of the primary key, as each adds an entry.
        key = name_in_text(Table(f"{self.jobs.name}_pkey", MetaData(self.metadata.schema)), dialect)
        return [
            text(f"ALTER TABLE {name_in_text(self.jobs, dialect)} SET ({options})"),
            text(f"ALTER INDEX IF EXISTS {key} SET (fillfactor = 45)"),
        ]

    def _only(self, name: str, column: Column[Any], where: str) -> Column[Any]:
        """MySQL has no partial indexes. It indexes a copy that is NULL, and so never changes, for other jobs."""
        if self.dialect != "mysql":
            return column
        copy = Column(name, column.type, Computed(f"CASE WHEN {where} THEN {column.name} END", persisted=True))
        self.jobs.append_column(copy)
        return copy

    def _index(self, name: str, where: str, *columns: Any, unique: bool = False) -> Index:
        return Index(
            f"{self.jobs.name}_{name}",
            *columns,
            unique=unique,
            postgresql_where=text(where),
            sqlite_where=text(where),
            mssql_where=text(where) if unique else None,  # it would allow only one NULL
        )


def name_in_text(table: Table, dialect: Dialect) -> str:
    """The table's name as `text()` needs it."""
    return dialect.identifier_preparer.format_table(table).replace("%%", "%").replace(":", "\\:")
