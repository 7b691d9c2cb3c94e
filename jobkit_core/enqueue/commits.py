"""Calls back after a user's transaction has committed, and never if it, or its savepoint, has rolled back."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Pool, PoolResetState, TwoPhaseTransaction, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import ConnectionPoolEntry

from jobkit_core.enqueue.sessions import SyncSide
from jobkit_core.model.errors import ConfigurationError

log = logging.getLogger("jobkit")

S = TypeVar("S", bound=SyncSide)

_AT_RELEASE = "jobkit_at_release"
_WAIT_FOR_RELEASE = 0.05


class Pending:
    """The callbacks of one open transaction. A `None` marks where a savepoint began."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], None] | None] = []

    @property
    def callbacks(self) -> Iterator[Callable[[], None]]:
        return filter(None, self._callbacks)

    def add(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def begin_savepoint(self, *_: object) -> None:
        self._callbacks.append(None)

    def release_savepoint(self, *_: object) -> None:
        if None in self._callbacks:
            del self._callbacks[-1 - self._callbacks[::-1].index(None)]

    def roll_back_savepoint(self, *_: object) -> None:
        # Without a mark, the savepoint is older than every callback.
        while self._callbacks and self._callbacks.pop() is not None:
            pass

    def roll_back(self, *_: object) -> None:
        self._callbacks.clear()

    def take(self) -> list[Callable[[], None]]:
        callbacks, self._callbacks = list(self.callbacks), []
        return callbacks

    def commit(self) -> None:
        for callback in self.take():
            callback()


_pending: WeakKeyDictionary[SyncSide, dict[object, Pending]] = WeakKeyDictionary()


def after_commit(session: SyncSide) -> Pending:
    """Its callbacks run before `commit()` returns, and only if that succeeds."""
    if not session.in_transaction():
        session.begin()
    if isinstance(session, Session):
        return _followed(session, _follow_session)
    if isinstance(session.get_transaction(), TwoPhaseTransaction):
        raise _needs_a_session("is in a two-phase transaction")
    return _followed(session, _commit_and_call)


def after_commit_attempt(connection: Connection) -> Pending:
    """Its callbacks run soon after a commit, even one that failed, so each must ask the database what is there."""
    return _followed(connection, _call_later)


def _followed(session: S, follow: Callable[[S], Pending]) -> Pending:
    followers = _pending.setdefault(session, {})
    if follow not in followers:
        followers[follow] = follow(session)
    return followers[follow]


def _follow_session(session: Session) -> Pending:
    pending = Pending()
    committed = False

    def began(session: Session, transaction: SessionTransaction) -> None:
        if transaction.nested:
            pending.begin_savepoint()

    def commits(session: Session) -> None:  # fires for savepoints too, just before they end
        nonlocal committed
        committed = True

    def ended(session: Session, transaction: SessionTransaction) -> None:
        nonlocal committed
        kept, committed = committed, False
        if transaction.nested:
            (pending.release_savepoint if kept else pending.roll_back_savepoint)()
        elif transaction.parent is None:
            (pending.commit if kept else pending.roll_back)()

    event.listen(session, "after_transaction_create", began)
    event.listen(session, "after_commit", commits)
    event.listen(session, "after_transaction_end", ended)
    return pending


def _follow_connection(connection: Connection) -> Pending:
    pending = Pending()
    event.listen(connection, "savepoint", pending.begin_savepoint)
    event.listen(connection, "release_savepoint", pending.release_savepoint)
    event.listen(connection, "rollback_savepoint", pending.roll_back_savepoint)
    # A commit that a listener stopped has no rollback event, so the next transaction starts afresh too.
    for name in ("rollback", "rollback_twophase", "begin", "begin_twophase"):
        event.listen(connection, name, pending.roll_back)
    return pending


def _call_later(connection: Connection) -> Pending:
    """A connection has no event after its commit.

    The callbacks run when it goes back to its pool, or on a thread if it stays open.
    """
    pending = _follow_connection(connection)

    def commits(connection: Connection, *_: object) -> None:
        if not (callbacks := pending.take()):
            return
        transaction, waiting, taken = connection.get_transaction(), [callbacks], threading.Event()

        def call_once() -> None:
            taken.set()
            with suppress(IndexError):  # the other thread came first
                _call_all(waiting.pop())

        def wait_and_call() -> None:
            has_ended = False
            while not taken.wait(_WAIT_FOR_RELEASE):
                if has_ended:
                    call_once()
                has_ended = not (transaction and transaction.is_active)

        connection.info[_AT_RELEASE] = call_once
        with suppress(RuntimeError):  # no thread can be started, which must not stop the commit
            threading.Thread(
                target=partial(contextvars.copy_context().run, wait_and_call), name="jobkit-commit"
            ).start()

    event.listen(connection, "commit", commits)
    event.listen(connection, "commit_twophase", commits)
    return pending


@event.listens_for(Pool, "reset")  # not "checkin", where a cancelled task would cost the pool a connection
def _released(dbapi_connection: object, entry: ConnectionPoolEntry | None, state: PoolResetState) -> None:
    if entry and (call := entry.info.pop(_AT_RELEASE, None)) and state.asyncio_safe:
        call()


def _call_all(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        try:
            callback()
        except Exception:
            log.exception("Observers may not have heard of the jobs of a transaction")


def _commit_and_call(connection: Connection) -> Pending:
    """For memory://, which has no database to ask whether the commit succeeded.

    It sends the commit that the user has asked for a moment early, and only if no listener could still stop it.
    """
    pending = _follow_connection(connection)

    def commits(connection: Connection) -> None:
        if not (callbacks := pending.take()):
            return
        if [*connection.dispatch.commit][-1] is not commits:
            connection.connection.rollback()  # SQLAlchemy sends no ROLLBACK once a commit has failed
            raise _needs_a_session("has a listener for its commit event")
        driver: Any = connection.dialect.loaded_dbapi
        try:
            connection.connection.commit()
        except driver.Error as error:
            raise DBAPIError.instance(None, None, error, driver.Error, dialect=connection.dialect) from error
        for callback in callbacks:
            callback()

    event.listen(connection, "commit", commits)
    return pending


def _needs_a_session(reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"The Connection {reason}, so memory:// cannot tell whether it commits. "
        "Pass a Session, or set JOBKIT_URL to the connection's database."
    )
