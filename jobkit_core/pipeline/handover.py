"""A session whose commit a handler has handed to JobKit, from `complete_in` until the attempt ends."""

from collections.abc import Callable
from contextlib import ExitStack

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from jobkit_core.model.errors import ConfigurationError


class Handover:
    """Keeps the handler from ending the transaction in a way that parts its effects from the job's success."""

    def __init__(self, session: Session | Connection, began: Callable[[Connection], None]) -> None:
        """`began` is called with each connection on which a `Session` begins a transaction."""
        self._session = session
        self._began = began
        self._ended_without_rollback = False
        self._listeners = ExitStack()
        if isinstance(session, Session):
            self._listen("after_begin", self._session_began)
            self._listen("before_commit", self._session_commits)
            self._listen("after_transaction_end", self._session_ended)
            self._listen("after_soft_rollback", self._session_rolled_back)
        else:
            self._listen("commit", self._connection_commits)

    def end(self) -> None:
        self._listeners.close()

    def check_open(self) -> None:
        session = self._session
        if session.closed if isinstance(session, Connection) else self._was_closed():
            raise ConfigurationError(
                "The session of complete_in was closed before the handler returned, which rolled back what it "
                "wrote. Leave it open: use no with block, or close it in a dependency's teardown."
            )

    def _was_closed(self) -> bool:
        return self._ended_without_rollback and not self._session.in_transaction()

    def _listen(self, name: str, listener: Callable[..., None]) -> None:
        event.listen(self._session, name, listener)
        self._listeners.callback(event.remove, self._session, name, listener)

    def _session_began(self, session: Session, transaction: SessionTransaction, connection: Connection) -> None:
        if transaction.parent is None:
            self._began(connection)

    def _session_commits(self, session: Session) -> None:
        if not session.in_nested_transaction():  # the event also fires for a savepoint
            raise _own_commit()

    def _session_ended(self, session: Session, transaction: SessionTransaction) -> None:
        self._ended_without_rollback = True

    def _session_rolled_back(self, session: Session, transaction: SessionTransaction) -> None:
        self._ended_without_rollback = False

    def _connection_commits(self, connection: Connection) -> None:
        connection.connection.rollback()  # SQLAlchemy sends no ROLLBACK once a commit has failed
        raise _own_commit()


def _own_commit() -> ConfigurationError:
    return ConfigurationError(
        "The session was given to complete_in, so JobKit commits it when the handler returns. A commit before that "
        "would be repeated by a retry. Call flush() instead, or commit such work in another session."
    )
