"""The statements that read a namespace's tables. Each form of `Query` is built once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from string import ascii_uppercase
from typing import Any

from sqlalchemy import (
    ColumnElement,
    FromClause,
    Integer,
    Select,
    bindparam,
    func,
    literal_column,
    or_,
    select,
)
from sqlalchemy.sql import visitors

from jobkit_core.concurrency.forks import reset_after_fork
from jobkit_core.model.job import ENQUEUED, SCHEDULED, State
from jobkit_core.stores.query import EXACT_FIELDS, Order, Query
from jobkit_core.stores.sql.tables import NOT_ENQUEUED, Tables

Bound = tuple[Select[Any], dict[str, Any]]

_IN_THE_TEXT = ("states", "order", "unsettled", "retried")
_PARAMETERS = [field.name for field in fields(Query) if field.name not in _IN_THE_TEXT]


class Selects:
    def __init__(
        self, tables: Tables, for_rows: Callable[[Select[Any]], Select[Any]], *, hides_id: bool = False
    ) -> None:
        """`for_rows` lets a dialect wrap statements that return rows. `hides_id` keeps plans off the primary key."""
        self._hides_id = hides_id
        self._tables = tables
        self._for_rows = for_rows
        self._built: dict[object, Select[Any]] = {}
        jobs, entries = tables.jobs, tables.entries
        of_kind = select(entries).where(entries.c.kind == bindparam("kind"))
        due = of_kind.where(entries.c.due_at <= bindparam("due_by")).order_by(entries.c.due_at, entries.c.name)
        by_ids = tables.whole_jobs.where(jobs.c.id.in_(bindparam("ids", expanding=True)))
        self.by_ids, self.sizes_by_ids, self.of_kind, self.by_keys, self.due = (
            shareable(for_rows(statement))
            for statement in (
                by_ids,
                self.only_sizes(by_ids),
                of_kind,
                of_kind.where(entries.c.name.in_(bindparam("keys", expanding=True))),
                _limited(due),
            )
        )
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._building = threading.Lock()

    def only_sizes(self, jobs: Select[Any]) -> Select[Any]:
        columns: list[ColumnElement[Any]] = [self._tables.jobs.c.id, self._tables.size.label("size")]
        return jobs.with_only_columns(*columns)

    def find(self, query: Query, limit: int, *, sizes: bool = False) -> Bound:
        def build() -> Select[Any]:
            job_id = self._id_column(query)
            keys = [self._tables.jobs.c.state, job_id] if self._walks_one_state(query) else [job_id]
            order: dict[Order, Sequence[ColumnElement[Any]]] = {
                Order.NEWEST: [key.desc() for key in keys],
                Order.OLDEST: keys,
                Order.DUE: [self._run_at(query)],
            }
            # If its statistics show fewer jobs than the limit, PostgreSQL sorts a whole new backlog for every page.
            # A limit that it cannot see makes it walk the index.
            hidden = self._tables.dialect == "postgresql" and query.order is not Order.NEWEST
            jobs = _limited(self._matching(query).order_by(*order[query.order]), hidden=hidden)
            return self._for_rows(self.only_sizes(jobs) if sizes else jobs)

        return self._bound("sizes" if sizes else "find", query, limit, build)

    def count(self, query: Query, cap: int | None) -> Bound:
        def build() -> Select[Any]:
            one: ColumnElement[int] = literal_column("1").label("one")
            ones = self._matching(query).with_only_columns(one, maintain_column_froms=True)
            if cap is not None and self._tables.dialect == "mssql":  # it takes a limit only after an order
                ones = ones.order_by(self._id_column(query))
            return select(func.count()).select_from((ones if cap is None else _limited(ones)).subquery())

        return self._bound("count", query, cap, build)

    def _bound(self, verb: str, query: Query, limit: int | None, build: Callable[[], Select[Any]]) -> Bound:
        parameters = {name: value for name in _PARAMETERS if (value := getattr(query, name)) not in (None, ())}
        if query.text is not None:
            parameters["text"] = (_glob if self._tables.dialect == "sqlite" else _escaped)(query.needle)
        if query.error_type is not None:
            parameters["error_type"] = query.error_prefix
            parameters["error_length"] = len(query.error_prefix)
        if limit is not None:
            parameters["limit"] = limit
        form = (verb, *parameters, *(getattr(query, name) for name in _IN_THE_TEXT))
        if form not in self._built:
            with self._building:
                self._built[form] = shareable(build())
        return self._built[form], parameters

    def _matching(self, query: Query) -> Select[Any]:
        jobs, links = self._tables.jobs, self._tables.links
        statement = self._tables.whole_jobs.where(*self._state_conditions(query), *self._conditions(query))
        return statement.join(links, links.c.child_id == jobs.c.id) if query.parent_id else statement

    def _walks_one_state(self, query: Query) -> bool:
        """PostgreSQL takes states to be spread evenly, and would walk the primary key past all other jobs.

        It can get an order by state and id only from the state's index, unless `=` lets it drop the state.
        """
        by_id = query.order is not Order.DUE and not (
            _is_narrowed(query) or query.parked_on or query.key or query.unsettled
        )
        return (
            self._tables.dialect == "postgresql" and by_id and len(query.states) == 1 and ENQUEUED not in query.states
        )

    def _id_column(self, query: Query) -> ColumnElement[str]:
        if self._hides_id:
            return self._tables.jobs.c.id.concat(literal_column("''"))
        return self._tables.links.c.child_id if query.parent_id else self._tables.jobs.c.id

    def _run_at(self, query: Query) -> ColumnElement[int]:
        by_time = query.states == (SCHEDULED,) and query.order is Order.DUE
        return self._tables.due_at if by_time else self._tables.jobs.c.run_at

    def _conditions(self, query: Query) -> Iterator[ColumnElement[bool]]:
        c, job_id = self._tables.jobs.c, self._id_column(query)
        key, text = bindparam("key", type_=c.id.type), bindparam("text", type_=c.args.type)
        conditions: dict[str, ColumnElement[bool]] = {
            **{field: c[field] == bindparam(field) for field in EXACT_FIELDS},
            "parent_id": self._tables.links.c.parent_id == bindparam("parent_id"),
            "key": or_(c.unique_key == key, c.idempotency_key == key),
            "not_owners": or_(c.owner.is_(None), c.owner.not_in(bindparam("not_owners", expanding=True))),
            "unsettled": self._tables.is_unsettled,
            "retried": c.error.is_not(None),
            "due_by": self._run_at(query) <= bindparam("due_by"),
            "started_before": c.started_at < bindparam("started_before"),
            "finished_before": c.finished_at < bindparam("finished_before"),
            "before": job_id < bindparam("before"),
            "after": job_id > bindparam("after"),
            "text": or_(*(self._contains(each, text) for each in (c.args, c.error))),
            "error_type": func.substring(c.error, 1, bindparam("error_length", type_=Integer), type_=c.error.type)
            == bindparam("error_type"),
        }
        if self._tables.dialect == "sqlite" and (query.correlation_id or query.batch_id):
            # Keeps the planner on these few jobs, and off the tenant's many.
            conditions["tenant"] = c.tenant.concat(literal_column("''")) == bindparam("tenant")
        if self._tables.dialect == "mssql":  # its = ignores trailing spaces, and a tenant must not see another's jobs
            conditions["tenant"] &= c.tenant + "." == bindparam("tenant", type_=c.tenant.type) + "."
        for name, condition in conditions.items():
            value = getattr(query, name)
            if value is not False and value not in (None, ()):
                yield condition

    def _contains(self, column: ColumnElement[str], text: ColumnElement[str]) -> ColumnElement[bool]:
        if self._tables.dialect == "sqlite":  # built with ICU, its lower() and LIKE fold more than ASCII
            return column.bool_op("GLOB")(text)
        if self._tables.dialect == "postgresql":
            return func.lower(column).contains(text, escape="/")
        # Here lower() folds more than ASCII, so it only spares most rows the exact test.
        folded = column
        for letter in ascii_uppercase:
            folded = func.replace(folded, literal_column(f"'{letter}'"), literal_column(f"'{letter.lower()}'"))
        return func.lower(column).contains(func.lower(text), escape="/") & folded.contains(text, escape="/")

    def _state_conditions(self, query: Query) -> Iterator[ColumnElement[bool]]:
        """States are written out, since a planner matches a partial index only against constants."""
        if not query.states:
            return
        constants: list[ColumnElement[str]] = [literal_column(f"'{State(state)}'") for state in query.states]
        tables = self._tables
        state: ColumnElement[str] = tables.jobs.c.state
        if query.parent_id:
            # Keeps the planner on the parent's few links, and off the state's many jobs.
            state = state.concat(literal_column("''"))
        elif query.batch_id or query.tenant:
            state = tables.batch_state if query.batch_id else tables.tenant_state
        elif tables.due_at is not tables.jobs.c.run_at:  # the computed columns stand for the state
            if self._run_at(query) is tables.due_at:
                yield tables.due_at.is_not(None)
                return
            if query.states == (ENQUEUED,) and query.queue:
                yield tables.ready_queue == bindparam("queue")
        if self._walks_one_state(query):
            constants *= 2
        yield state == constants[0] if len(constants) == 1 else state.in_(constants)
        if tables.has_partial_indexes and ENQUEUED not in query.states and not _is_narrowed(query):
            yield literal_column(NOT_ENQUEUED)  # SQLite does not work this out for itself


def _is_narrowed(query: Query) -> bool:
    """Whether a better index than the state's serves it."""
    return bool(query.parent_id or query.batch_id or query.tenant or query.correlation_id)


def _escaped(text: str) -> str:
    return "".join(f"/{each}" if each in "/%_[" else each for each in text)


def _glob(text: str) -> str:
    either_case = (f"[{each}{each.upper()}]" if "a" <= each <= "z" or each in "*?[" else each for each in text)
    return f"*{''.join(either_case)}*"


def _limited(statement: Select[Any], *, hidden: bool = False) -> Select[Any]:
    limit = bindparam("limit", type_=Integer)
    return statement.limit(select(limit).scalar_subquery() if hidden else limit)


def shareable(statement: Select[Any]) -> Select[Any]:
    """CPython 3.11 can crash when two threads are the first to ask for an object's `__dict__`.

    SQLAlchemy asks for that of every part of a statement at its first run, so ask here, on one thread.
    """
    for part in visitors.iterate(statement):
        for each in (part, *part.c) if isinstance(part, FromClause) else (part,):
            vars(each)
            vars(getattr(each, "type", each))
    return statement
