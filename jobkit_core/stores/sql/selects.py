"""Answers a `Query` in SQL. Each form of query is built once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection, Integer, Select, bindparam, func, literal_column, or_, select

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.model.job import ENQUEUED, FAILED, PROCESSING, SCHEDULED, State
from jobkit_core.stores import wait_keys
from jobkit_core.stores.query import EXACT_FIELDS, Order, Query
from jobkit_core.stores.sql.generic.dialect import Dialect
from jobkit_core.stores.sql.rows import Row
from jobkit_core.stores.sql.tables import NOT_ENQUEUED, NOT_RUNNING, shareable

_IN_THE_TEXT = ("states", "order", "unsettled", "retried")
_PARAMETERS = [field.name for field in fields(Query) if field.name not in _IN_THE_TEXT]
_BY_ID = (Order.NEWEST, Order.OLDEST)
# Of these lookups, no index has the jobs by id. While they are few, sorting them beats scanning past all other jobs.
_MOST_SORTED = {"order_key": 20_000, "cause": 20_000, "blocked_on": 50_000, "name": 20_000, "states": 50_000}
_MOST_LISTED_KEYS = 500
_NO_LIMIT = str(2**31 - 1)
_LIMIT = bindparam("limit", type_=Integer)
_EMPTY: ColumnElement[str] = literal_column("''")


@dataclass(frozen=True, slots=True, kw_only=True)
class _InQueue(Query):
    """A query for the enqueued jobs of a queue, with every wait key under which that queue has blocked jobs."""

    blocked_keys: tuple[str, ...]


class Selects(ForkAware):
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._tables = dialect, dialect.tables
        self._built: dict[object, Select[Any]] = {}
        super().__init__()

    def after_fork(self) -> None:
        self._building = threading.Lock()

    def narrowed(self, query: Query) -> Query:
        """Blocked jobs are indexed by what blocks them. While they have few keys, this lists those of the queue."""
        if query.queue is None or query.states != (ENQUEUED,) or query.blocked_on or _names_few(query):
            return query
        if len(heads := self._dialect.heads([wait_keys.ALL_BLOCKED], _MOST_LISTED_KEYS)) == _MOST_LISTED_KEYS:
            return query
        keys = tuple(head.key for head in heads if head.queue == query.queue)
        return _InQueue(**{field.name: getattr(query, field.name) for field in fields(Query)}, blocked_keys=keys)

    def find(self, connection: Connection, query: Query, limit: int, *, sizes: bool = False) -> Sequence[Row]:
        def build() -> Select[Any]:
            jobs = _Form(self._dialect, query, through).in_order()
            return self._dialect.for_rows(self._dialect.only_sizes(jobs) if sizes else jobs)

        through = self._lookup_for(connection, query, by_id=query.order in _BY_ID)
        statement, parameters = self._bound(("find", sizes, through), query, limit, build)
        return self._dialect.rows(connection, statement, **parameters)

    def count(self, connection: Connection, query: Query, cap: int | None) -> int:
        by_name = self._tables.has_partial_indexes and _is_only_a_name(query)
        through = "name" if by_name else self._lookup_for(connection, query, by_id=False)
        return self._count(connection, query, cap, through)

    def causes(self, connection: Connection, tenant: str | None) -> dict[str, int]:
        def build() -> Select[Any]:
            cause = self._tables.jobs.c.cause
            columns: list[ColumnElement[Any]] = [cause, func.count()]
            counts: Select[Any] = select(*columns).where(cause > _EMPTY).group_by(cause)
            return counts if tenant is None else counts.where(self._dialect.is_tenant(among_few=True))

        rows: Sequence[Row] = connection.execute(*self._bound("causes", Query(tenant=tenant), None, build)).all()
        return {row[0]: row[1] for row in rows}

    def _count(self, connection: Connection, query: Query, cap: int | None, through: str | None) -> int:
        def build() -> Select[Any]:
            return select(func.count()).select_from(_Form(self._dialect, query, through).ones(cap is not None))

        return int(connection.execute(*self._bound(("count", through), query, cap, build)).scalar_one())

    def _lookup_for(self, connection: Connection, query: Query, *, by_id: bool) -> str | None:
        """The key of `_MOST_SORTED` whose index to read, if any. Statistics may be stale, so it counts."""
        if not self._tables.has_partial_indexes or query.deadline_by is not None or _names_few(query):
            return None
        for field, most in _MOST_SORTED.items():
            value = getattr(query, field)
            if not value or (field == "states" and (value != (ENQUEUED,) or query.tenant)):
                continue
            needs_ids = by_id or query.before or query.after
            if field != "name" and not needs_ids:
                return field
            looked_up = _only_queue(query) if field == "states" else Query(**{field: value})
            if self._count(connection, looked_up, most, field) < most:
                return field
        return None

    def _bound(
        self, verb: object, query: Query, limit: int | None, build: Callable[[], Select[Any]]
    ) -> tuple[Select[Any], dict[str, Any]]:
        parameters = {name: value for name in _PARAMETERS if (value := getattr(query, name)) not in (None, ())}
        if query.text is not None:
            parameters["text"] = self._dialect.search_pattern(query.needle)
        if query.error_type is not None:
            parameters["error_type"] = query.error_prefix
            parameters["error_length"] = len(query.error_prefix)
        if query.failed_before is not None:
            parameters["failed_before"], parameters["failed_id"] = query.failed_before
        if query.blocked_on is not None:
            parameters["keys_start"], parameters["keys_end"] = wait_keys.blocked_on(query.blocked_on)
        elif query.queue is not None and query.states == (ENQUEUED,):
            parameters["keys_start"], parameters["keys_end"] = wait_keys.ready_in(query.queue)
        if isinstance(query, _InQueue) and query.blocked_keys:
            parameters["blocked_keys"] = query.blocked_keys
        if limit is not None:
            parameters["limit"] = limit
        form = (verb, type(query), *parameters, *(getattr(query, name) for name in _IN_THE_TEXT))
        if form not in self._built:
            with self._building:
                self._built[form] = shareable(build())
        return self._built[form], parameters


class _Form:
    """The statements for queries of one form. With `through`, they keep the planner off every other index."""

    def __init__(self, dialect: Dialect, query: Query, through: str | None) -> None:
        self._dialect, self._tables, self._c = dialect, dialect.tables, dialect.tables.jobs.c
        self._query, self._through = query, through
        self._id: ColumnElement[str] = self._tables.links.c.child_id if query.parent_id else self._c.id
        if through and query.order is not Order.FAILED:
            self._id = _unindexed(self._id)
        by_time = query.states == (SCHEDULED,) and query.order is Order.DUE
        self._run_at = self._tables.due_at if by_time else self._c.run_at
        self._finished_at = self._tables.failed_at if query.order is Order.FAILED else self._c.finished_at

    def in_order(self) -> Select[Any]:
        order: dict[Order, Sequence[ColumnElement[Any]]] = {
            Order.NEWEST: [key.desc() for key in self._id_keys],
            Order.OLDEST: self._id_keys,
            Order.DUE: [self._run_at],
            Order.DEADLINE: [self._c.deadline, self._id],
            Order.FAILED: [self._finished_at.desc(), self._id.desc()],
        }
        # If its statistics show fewer jobs than the limit, PostgreSQL sorts a whole new backlog for every page.
        # A limit that it cannot see makes it scan the index.
        hidden = self._dialect.hides_limits and (self._query.order is not Order.NEWEST or self._scans_one_state)
        limit = _hidden(_LIMIT) if hidden else _LIMIT
        jobs = self._matching()
        if self._walks_wait_keys and self._query.order in _BY_ID:  # they are few
            waiting = select(self._c.id).where(self._is_waiting()).correlate(None)
            jobs = jobs.where(self._dialect.is_among(self._c.id, self._by_wait_key(waiting, literal_column(_NO_LIMIT))))
        return jobs.order_by(*order[self._query.order]).limit(limit)

    def ones(self, is_capped: bool) -> sa.Subquery:
        """One row for each match."""
        if self._through == "name" and _is_only_a_name(self._query):
            return (self._ids_by_name(_LIMIT).limit(_LIMIT) if is_capped else self._ids_by_name()).subquery()
        one: ColumnElement[int] = literal_column("1").label("one")
        ones = self._matching().with_only_columns(one, maintain_column_froms=True)
        if is_capped and self._walks_wait_keys:
            return self._by_wait_key(ones, _LIMIT).subquery()
        if is_capped and self._walks_ids:
            return ones.order_by(*(key.desc() for key in self._id_keys)).limit(_hidden(_LIMIT)).subquery()
        if is_capped and self._dialect.orders_before_limit:  # SQL Server takes a limit only after an order
            ones = ones.order_by(self._id)
        return (ones.limit(_LIMIT) if is_capped else ones).subquery()

    @property
    def _id_keys(self) -> list[ColumnElement[str]]:
        return [self._c.state, self._id] if self._scans_one_state else [self._id]

    @property
    def _walks_ids(self) -> bool:
        """Without an order, PostgreSQL may collect a whole range of an index in a bitmap before it applies the cap."""
        query = self._query
        is_range = query.before and query.after and query.states in ((), (ENQUEUED,)) and not self._has_other_index
        return self._scans_one_state or (self._dialect.hides_limits and bool(is_range))

    @property
    def _walks_wait_keys(self) -> bool:
        """Just after a backlog has drained, PostgreSQL still takes most jobs for enqueued, and would read them all."""
        query = self._query
        is_one_range = query.queue is None or (isinstance(query, _InQueue) and not query.blocked_keys)
        return self._dialect.hides_limits and self._through == "states" and is_one_range

    def _by_wait_key(self, jobs: Select[Any], limit: ColumnElement[int]) -> Select[Any]:
        return jobs.order_by(self._c.wait_key).limit(_hidden(limit))

    def _matching(self) -> Select[Any]:
        links = self._tables.links
        statement = self._tables.whole_jobs.where(*self._state_conditions(), *self._conditions())
        return statement.join(links, links.c.child_id == self._c.id) if self._query.parent_id else statement

    @property
    def _scans_one_state(self) -> bool:
        """PostgreSQL takes states to be spread evenly, and would scan the primary key past all other jobs.

        It can get an order by state and id only from the state's index, unless `=` lets it drop the state.
        """
        query = self._query
        by_id = query.order in _BY_ID and not self._has_other_index
        return self._dialect.orders_by_state and by_id and len(query.states) == 1 and ENQUEUED not in query.states

    @property
    def _has_other_index(self) -> bool:
        """Whether it reads an index other than those of the ids and of the states."""
        query = self._query
        return bool(self._through or query.tenant or _names_few(query) or query.deadline_by is not None)

    def _conditions(self) -> Iterator[ColumnElement[bool]]:
        c, query, failed_at = self._c, self._query, self._finished_at
        key, text = bindparam("key", type_=c.id.type), bindparam("text", type_=c.args.type)
        among_few = bool(self._through or query.correlation_id or query.batch_id)
        conditions: dict[str, ColumnElement[bool]] = {
            **{field: self._equals(field) for field in EXACT_FIELDS},
            "tenant": self._dialect.is_tenant(among_few=among_few),
            "parent_id": self._tables.links.c.parent_id == bindparam("parent_id"),
            "key": or_(c.unique_key == key, c.idempotency_key == key),
            "not_owners": or_(c.owner.is_(None), c.owner.not_in(bindparam("not_owners", expanding=True))),
            "unsettled": self._tables.is_unsettled,
            "retried": c.error.is_not(None),
            "due_by": self._run_at <= bindparam("due_by"),
            "deadline_by": c.deadline <= bindparam("deadline_by"),
            "started_before": c.started_at < bindparam("started_before"),
            "finished_before": c.finished_at < bindparam("finished_before"),
            "failed_before": (failed_at <= bindparam("failed_before"))
            & or_(failed_at < bindparam("failed_before"), c.id < bindparam("failed_id")),
            "before": self._id < bindparam("before"),
            "after": self._id > bindparam("after"),
            "text": or_(*(self._dialect.contains(each, text) for each in (c.args, c.error))),
            "error_type": func.substring(c.error, 1, bindparam("error_length", type_=Integer), type_=c.error.type)
            == bindparam("error_type"),
        }
        for name, condition in conditions.items():
            value = getattr(query, name)
            if value is not False and value not in (None, ()):
                yield condition

    def _equals(self, field: str) -> ColumnElement[bool]:
        column, value = self._c[field], bindparam(field, type_=self._c[field].type)
        if self._tables.has_partial_indexes and field in _MOST_SORTED and field != self._through:
            return _unindexed(column) == value
        if field == "name" and self._through == "name":
            return self._dialect.is_among(self._c.id, self._ids_by_name())
        return self._is_in_key_range() & (column == value) if field == "blocked_on" else column == value

    def _ids_by_name(self, cap: ColumnElement[int] | None = None) -> sa.CompoundSelect[Any]:
        """The index of names may have no running job, so that of the states fills in."""
        c, name = self._tables.jobs.alias("named").c, bindparam("name", type_=self._c.name.type)
        ids = select(c.id)
        running = ids.where(c.name == name, c.state == _constant(PROCESSING), sa.text(NOT_ENQUEUED))
        others = ids.where(c.name == name, sa.text(NOT_RUNNING))
        if cap is not None and self._dialect.hides_limits:  # as in `_walks_ids`. With `=` it would drop the order
            others = ids.where(c.name.in_([name, name]), sa.text(NOT_RUNNING)).order_by(c.name).limit(_hidden(cap))
        return sa.union_all(others, running)

    def _is_in_key_range(self) -> ColumnElement[bool]:
        return (self._c.wait_key >= bindparam("keys_start")) & (self._c.wait_key < bindparam("keys_end"))

    def _is_waiting(self) -> ColumnElement[bool]:
        key, (start, end) = self._c.wait_key, wait_keys.ALL_BLOCKED
        if self._query.queue is None or self._query.blocked_on is not None:
            return key > _EMPTY
        if isinstance(self._query, _InQueue):
            blocked = [key.in_(bindparam("blocked_keys", expanding=True))] if self._query.blocked_keys else []
            return or_(self._is_in_key_range(), *blocked)
        return or_(self._is_in_key_range(), (key >= _constant(start)) & (key < _constant(end)))

    def _state_conditions(self) -> Iterator[ColumnElement[bool]]:
        """States are written out, since a planner matches a partial index only against constants."""
        query, tables, by_failure = self._query, self._tables, self._query.order is Order.FAILED
        states = query.states or ((FAILED,) if by_failure else ())
        if not states or (self._through == "cause" and FAILED in states):  # only a failed job has a cause
            return
        if self._through == "states":
            yield self._is_waiting()
            return
        if isinstance(query, _InQueue) and not tables.has_partial_indexes:
            yield self._is_waiting()
        constants = [_constant(State(state)) for state in states]
        state: ColumnElement[str] = self._c.state
        if query.parent_id or self._through or query.deadline_by is not None:
            state = _unindexed(state)  # keeps the planner on the few jobs of another index, and off the state's many
        elif query.batch_id or query.tenant:
            state = tables.batch_state if query.batch_id else tables.tenant_state
        elif (states, query.order) in (((SCHEDULED,), Order.DUE), ((FAILED,), Order.FAILED)):
            yield literal_column(tables.is_failed if by_failure else tables.is_scheduled)
            return
        elif tables.has_partial_indexes and states == (ENQUEUED,):
            state = _unindexed(state)  # there are many, whatever the statistics say
        elif tables.has_partial_indexes and not (ENQUEUED in states or query.correlation_id):
            yield literal_column(NOT_ENQUEUED)  # SQLite does not work this out for itself
        if self._scans_one_state:
            constants *= 2
        yield state == constants[0] if len(constants) == 1 else state.in_(constants)


def _only_queue(query: Query) -> Query:
    if isinstance(query, _InQueue):
        return _InQueue(states=query.states, queue=query.queue, blocked_keys=query.blocked_keys)
    return Query(states=query.states, queue=query.queue)


def _is_only_a_name(query: Query) -> bool:
    return query.name is not None and query == Query(name=query.name)


def _names_few(query: Query) -> bool:
    """Whether it has a condition whose index is the best in any case."""
    return bool(query.parent_id or query.batch_id or query.correlation_id or query.key or query.unsettled)


def _hidden(limit: ColumnElement[int]) -> ColumnElement[int]:
    return select(limit).scalar_subquery()


def _unindexed(column: ColumnElement[str]) -> ColumnElement[str]:
    """No index has this expression, or this spelling in its condition."""
    return literal_column("''", column.type).concat(column)


def _constant(word: str) -> ColumnElement[str]:
    return literal_column(f"'{word}'")
