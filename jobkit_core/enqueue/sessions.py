"""One interface to a user's SQLAlchemy session or connection, sync, async or scoped. See `transactional.py`."""

from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import AdaptedConnection, Connection, Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import Session, scoped_session

from jobkit_core.concurrency.threads import Loops, T, blocking, running_loop
from jobkit_core.model.errors import ConfigurationError, InvalidJob
from jobkit_core.stores.contract import Joined, Store
from jobkit_core.stores.sql.store import dialect_of

SyncSide = Session | Connection


class UserSession:
    def __init__(self, given: object) -> None:
        # A scoped session depends on the caller's thread, task or app context, so it is resolved at once.
        session = given() if isinstance(given, scoped_session | async_scoped_session) else given
        if not isinstance(session, Session | Connection | AsyncSession | AsyncConnection):
            raise InvalidJob(
                f"session must be a SQLAlchemy Session or Connection, sync or async, not {type(given).__name__}."
            )
        sync = session.sync_session if isinstance(session, AsyncSession) else session
        if (opened := sync.sync_connection if isinstance(sync, AsyncConnection) else sync) is None:
            raise InvalidJob("The AsyncConnection is not open. Await engine.connect(), or use it in async with.")
        self.session = session
        self.sync: SyncSide = opened
        self.is_async = not isinstance(session, SyncSide)

    async def run(self, work: Callable[[SyncSide], T], on_loop: bool, loops: Loops | None = None) -> T:
        """A caller that is not on an event loop needs `loops` to use an async session."""
        if isinstance(self.session, SyncSide):
            return await blocking(on_loop, work, self.session)
        running = self.session.run_sync(work)
        return loops.run(running) if loops and not on_loop else await running


def off_the_loop(dbapi_connection: object, work: Callable[[], T]) -> T:
    """Runs blocking work. Under an async session the caller is on the event loop, so the work goes to a thread."""
    if isinstance(dbapi_connection, AdaptedConnection) and running_loop():
        return dbapi_connection.run_async(lambda _: blocking(True, work))
    return work()


def bind_of(session: SyncSide) -> Engine | Connection:
    """Where the session sends a statement that names no model."""
    if isinstance(session, Connection):
        return session
    if not isinstance(session, ShardedSession):
        with suppress(UnboundExecutionError):
            return session.get_bind()
    raise ConfigurationError(
        "The session has no default bind, so JobKit cannot tell which database to join. Build it with bind= too, "
        'or pass its connection: session.connection(bind_arguments={"mapper": Model}).'
    )


def connection_of(session: SyncSide) -> Connection:
    """The connection that carries the session's transaction, which has begun once this returns."""
    if isinstance(session, Session):
        return session.connection(bind_arguments={"bind": bind_of(session)})
    if not session.in_transaction():
        session.begin()  # as its first statement would; an app's listener may send its own BEGIN here
    return session


def join(store: Store, connection: Connection) -> Joined | None:
    """The store inside the connection's transaction, if that is in its database."""
    if (joined := store.join(connection)) and dialect_of(store).commits_each_statement(connection):
        raise ConfigurationError(
            "The session is in autocommit mode, so it has no transaction to join. Give its engine another "
            "isolation_level than AUTOCOMMIT, and turn on no autocommit in its URL or connect_args."
        )
    return joined


def elsewhere(store: Store, what: str, other_fix: str) -> ConfigurationError:
    return ConfigurationError(
        f"{what} needs the session's database to hold the jobs, but the store is {store.description}. "
        f"Set JOBKIT_URL to the session's database, or {other_fix}."
    )
