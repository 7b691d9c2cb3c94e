"""Calls back after a user's transaction has committed, and never if it, or its savepoint, has rolled back."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Pool, PoolResetState, TwoPhaseTransaction, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import ConnectionPoolEntry

from jobkit_core.enqueue.sessions import SyncSide
from jobkit_core.logs import log
from jobkit_core.model.errors import ConfigurationError

S = TypeVar("S", bound=SyncSide)

_AT_RELEASE = "jobkit_at_release"
_WAIT_FOR_RELEASE = 0.05


class Pending:
    """The callbacks of one open transaction."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], None]] = []
        self._savepoints: list[int] = []  # how many callbacks there were when each began

    def add(self, callback: Callable[[], None]) -> None:
        self.callbacks.append(callback)

    def begin_savepoint(self, *_: object) -> None:
        self._savepoints.append(len(self.callbacks))

    def end_savepoint(self, *_: object, committed: bool) -> None:
        older = self._savepoints.pop() if self._savepoints else 0  # an unknown one began before the first enqueue
        if not committed:
            del self.callbacks[older:]

    def end_transaction(self, *_: object) -> list[Callable[[], None]]:
        callbacks, self.callbacks, self._savepoints = self.callbacks, [], []
        return callbacks


_pending: WeakKeyDictionary[SyncSide, dict[object, Pending]] = WeakKeyDictionary()


def after_commit(session: SyncSide) -> Pending:
    """Its callbacks run before `commit()` returns, and only if that succeeds."""
    if not session.in_transaction():
        session.begin()
    if isinstance(session, Session):
        return _listen_once(session, _call_after_session_commit)
    if isinstance(session.get_transaction(), TwoPhaseTransaction):
        raise _needs_a_session("is in a two-phase transaction")
    return _listen_once(session, _commit_early_and_call)


def after_commit_attempt(connection: Connection) -> Pending:
    """Its callbacks run soon after a commit, even one that failed, so each must ask the database what is there."""
    return _listen_once(connection, _call_at_release)


def _listen_once(session: S, listen: Callable[[S, Pending], None]) -> Pending:
    known = _pending.setdefault(session, {})
    if listen not in known:
        known[listen] = Pending()
        listen(session, known[listen])
    return known[listen]


def _call_after_session_commit(session: Session, pending: Pending) -> None:
    is_committing = False

    @event.listens_for(session, "after_transaction_create")
    def began(session: Session, transaction: SessionTransaction) -> None:
        if transaction.nested:
            pending.begin_savepoint()

    @event.listens_for(session, "after_commit")  # it fires for savepoints too, just before they end
    def commits(session: Session) -> None:
        nonlocal is_committing
        is_committing = True

    @event.listens_for(session, "after_transaction_end")
    def ended(session: Session, transaction: SessionTransaction) -> None:
        nonlocal is_committing
        committed, is_committing = is_committing, False
        if transaction.nested:
            pending.end_savepoint(committed=committed)
        elif transaction.parent is None and (callbacks := pending.end_transaction()) and committed:
            for callback in callbacks:
                callback()


def _track_rollbacks(connection: Connection, pending: Pending) -> None:
    event.listen(connection, "savepoint", pending.begin_savepoint)
    event.listen(connection, "release_savepoint", partial(pending.end_savepoint, committed=True))
    event.listen(connection, "rollback_savepoint", partial(pending.end_savepoint, committed=False))
    # A commit that a listener stopped has no rollback event, so the next transaction starts afresh too.
    for name in ("rollback", "rollback_twophase", "begin", "begin_twophase"):
        event.listen(connection, name, pending.end_transaction)


def _call_at_release(connection: Connection, pending: Pending) -> None:
    """A connection has no event after its commit. So this waits for its return to the pool, or else uses a thread."""
    _track_rollbacks(connection, pending)

    @event.listens_for(connection, "commit")
    @event.listens_for(connection, "commit_twophase")
    def commits(connection: Connection, *_: object) -> None:
        if not (callbacks := pending.end_transaction()):
            return
        transaction, called, first_caller = connection.get_transaction(), threading.Event(), threading.Lock()

        def call_once() -> None:
            called.set()
            for callback in callbacks if first_caller.acquire(blocking=False) else ():
                try:
                    callback()
                except Exception:
                    log.exception("Observers may not have heard of the jobs of a transaction")

        def call_unless_released() -> None:
            has_ended = False
            while not called.wait(_WAIT_FOR_RELEASE):
                if has_ended:
                    call_once()
                has_ended = not (transaction and transaction.is_active)

        connection.info[_AT_RELEASE] = call_once
        with suppress(RuntimeError):  # no thread can be started, which must not stop the commit
            threading.Thread(target=copy_context().run, args=[call_unless_released], name="jobkit-commit").start()


@event.listens_for(Pool, "reset")  # not "checkin", where a cancelled task would cost the pool a connection
def _released(dbapi_connection: object, entry: ConnectionPoolEntry | None, state: PoolResetState) -> None:
    if entry and (call := entry.info.pop(_AT_RELEASE, None)) and state.asyncio_safe:
        call()


def _commit_early_and_call(connection: Connection, pending: Pending) -> None:
    """For memory://, which cannot ask a database whether the commit succeeded, and so sends it a moment early."""
    _track_rollbacks(connection, pending)

    @event.listens_for(connection, "commit")
    def commits(connection: Connection) -> None:
        if not (callbacks := pending.end_transaction()):
            return
        if commit_listeners(connection)[-1] is not commits:  # a later one could still stop the commit
            connection.connection.rollback()  # SQLAlchemy sends no ROLLBACK once a commit has failed
            raise _needs_a_session("has a listener for its commit event")
        driver: Any = connection.dialect.loaded_dbapi
        try:
            connection.connection.commit()
        except driver.Error as error:
            raise DBAPIError.instance(None, None, error, driver.Error, dialect=connection.dialect) from error
        for callback in callbacks:
            callback()


def commit_listeners(connection: Connection) -> list[object]:
    """In the order of their calls. SQLAlchemy has no public way to list them, so pyproject.toml bounds its version."""
    return list(connection.dispatch.commit)


def _needs_a_session(reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"The Connection {reason}, so memory:// cannot tell whether it commits. "
        "Pass a Session, or set JOBKIT_URL to the connection's database."
    )
