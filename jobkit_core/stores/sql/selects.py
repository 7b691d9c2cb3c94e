"""Translates a `Query` to SQL. Each form of query is built once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from sqlalchemy import ColumnElement, Integer, Select, bindparam, func, literal_column, or_, select

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.model.job import ENQUEUED, SCHEDULED, State
from jobkit_core.stores.query import EXACT_FIELDS, Order, Query
from jobkit_core.stores.sql.generic.dialect import Dialect
from jobkit_core.stores.sql.tables import NOT_ENQUEUED, shareable

Bound = tuple[Select[Any], dict[str, Any]]

_IN_THE_TEXT = ("states", "order", "unsettled", "retried")
_PARAMETERS = [field.name for field in fields(Query) if field.name not in _IN_THE_TEXT]


class Selects(ForkAware):
    def __init__(self, dialect: Dialect, *, hides_id: bool = False) -> None:
        """`hides_id` keeps the planner off the primary key."""
        self._dialect, self._tables = dialect, dialect.tables
        self._hides_id = hides_id
        self._built: dict[object, Select[Any]] = {}
        super().__init__()

    def after_fork(self) -> None:
        self._building = threading.Lock()

    def find(self, query: Query, limit: int, *, sizes: bool = False) -> Bound:
        def build() -> Select[Any]:
            job_id = self._id_column(query)
            keys = [self._tables.jobs.c.state, job_id] if self._scans_one_state(query) else [job_id]
            order: dict[Order, Sequence[ColumnElement[Any]]] = {
                Order.NEWEST: [key.desc() for key in keys],
                Order.OLDEST: keys,
                Order.DUE: [self._run_at(query)],
            }
            # If its statistics show fewer jobs than the limit, PostgreSQL sorts a whole new backlog for every page.
            # A limit that it cannot see makes it scan the index.
            hidden = self._dialect.hides_limits and query.order is not Order.NEWEST
            jobs = _limited(self._matching(query).order_by(*order[query.order]), hidden=hidden)
            return self._dialect.for_rows(self._dialect.only_sizes(jobs) if sizes else jobs)

        return self._bound("sizes" if sizes else "find", query, limit, build)

    def count(self, query: Query, cap: int | None) -> Bound:
        def build() -> Select[Any]:
            one: ColumnElement[int] = literal_column("1").label("one")
            ones = self._matching(query).with_only_columns(one, maintain_column_froms=True)
            if cap is not None and self._dialect.orders_before_limit:  # SQL Server takes a limit only after an order
                ones = ones.order_by(self._id_column(query))
            return select(func.count()).select_from((ones if cap is None else _limited(ones)).subquery())

        return self._bound("count", query, cap, build)

    def _bound(self, verb: str, query: Query, limit: int | None, build: Callable[[], Select[Any]]) -> Bound:
        parameters = {name: value for name in _PARAMETERS if (value := getattr(query, name)) not in (None, ())}
        if query.text is not None:
            parameters["text"] = self._dialect.search_pattern(query.needle)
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

    def _scans_one_state(self, query: Query) -> bool:
        """PostgreSQL takes states to be spread evenly, and would scan the primary key past all other jobs.

        It can get an order by state and id only from the state's index, unless `=` lets it drop the state.
        """
        has_other_index = is_narrowed(query) or query.parked_on or query.key or query.unsettled
        by_id = query.order is not Order.DUE and not has_other_index
        return self._dialect.orders_by_state and by_id and len(query.states) == 1 and ENQUEUED not in query.states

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
            "tenant": self._dialect.is_tenant(query),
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
            "text": or_(*(self._dialect.contains(each, text) for each in (c.args, c.error))),
            "error_type": func.substring(c.error, 1, bindparam("error_length", type_=Integer), type_=c.error.type)
            == bindparam("error_type"),
        }
        for name, condition in conditions.items():
            value = getattr(query, name)
            if value is not False and value not in (None, ()):
                yield condition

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
        elif tables.has_computed_columns:  # they stand for the state
            if self._run_at(query) is tables.due_at:
                yield tables.due_at.is_not(None)
                return
            if query.states == (ENQUEUED,) and query.queue:
                yield tables.ready_queue == bindparam("queue")
        if self._scans_one_state(query):
            constants *= 2
        yield state == constants[0] if len(constants) == 1 else state.in_(constants)
        if tables.has_partial_indexes and ENQUEUED not in query.states and not is_narrowed(query):
            yield literal_column(NOT_ENQUEUED)  # SQLite does not work this out for itself


def is_narrowed(query: Query) -> bool:
    """Whether a better index than the state's serves it."""
    return bool(query.parent_id or query.batch_id or query.tenant or query.correlation_id)


def _limited(statement: Select[Any], *, hidden: bool = False) -> Select[Any]:
    limit = bindparam("limit", type_=Integer)
    return statement.limit(select(limit).scalar_subquery() if hidden else limit)
