"""`complete_in`: a job's success and its database effects in one commit."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction

from jobkit_core.concurrency.threads import Loops
from jobkit_core.enqueue.sessions import SyncSide, UserSession, bind_of, connection_of, elsewhere, join
from jobkit_core.execution.attempt import Attempt, Stop
from jobkit_core.logs import log
from jobkit_core.model import transitions
from jobkit_core.model.errors import ConfigurationError, JobCancelled
from jobkit_core.model.job import Job
from jobkit_core.model.transitions import Outcome
from jobkit_core.stores.contract import Jobs, Store
from jobkit_core.stores.sql.store import dialect_of
from jobkit_core.updater import LOCKED_PAUSE, Change, Changed, reapply

_OWN_COMMIT = (
    "The session was given to complete_in, so JobKit commits it when the handler returns. A commit before that "
    "would be repeated by a retry. Call flush() instead, or commit such work in another session."
)
_CLOSED = (
    "The session of complete_in was closed before the handler returned, which rolled back what it "
    "wrote. Leave it open: use no with block, or close it in a dependency's teardown."
)
_OUTER_TRANSACTION = (
    "The session of complete_in is inside a transaction that its Connection began, so its commit would store "
    "nothing. Bind the session to the engine, or pass the Connection itself. In a test that is rolled back, "
    "use memory://."
)
_NO_WRITE_LOCK = (
    "The session of complete_in begins its SQLite transaction before its first write, as with "
    "autocommit=False or an app's own BEGIN. Once it has read, the worker's next heartbeat would make its "
    "writes fail. Give handlers an engine without that setting, or send BEGIN IMMEDIATE."
)
_STALE_SNAPSHOT = (
    "The job has changed since its session's transaction began, so above READ COMMITTED its success cannot "
    "be written there. Call complete_in before the session's first statement."
)


def enlist(attempt: Attempt, given: object, store: Store) -> None:
    session = UserSession(given)
    if not attempt.completion:
        attempt.completion = _Completion(attempt, session, store)
    elif attempt.completion.session is not session.session:
        raise ConfigurationError("complete_in was already given another session. One commit can cover only one.")


class _Completion:
    """Its listeners keep the handler from ending the transaction apart from the job's success."""

    def __init__(self, attempt: Attempt, session: UserSession, store: Store) -> None:
        self._attempt = attempt
        self._session = session
        self._store = store
        self._ended_without_rollback = False
        self._listeners = ExitStack()
        sync = session.sync
        bind = self._bind = bind_of(sync) if store.durable else None
        self.session: object = session.session
        self.keeps_snapshot = bool(bind and _keeps_snapshot(bind))
        if isinstance(sync, Session) and isinstance(bind, Connection) and _joins_outer_transaction(sync, bind):
            raise ConfigurationError(_OUTER_TRANSACTION)
        if bind and not session.is_async:  # an async one is checked when it begins, or else before its commit
            self._check(connection_of(sync))
        if isinstance(sync, Session):
            self._listen("after_begin", self._session_began)
            self._listen("before_commit", self._session_commits)
            self._listen("after_transaction_end", partial(self._session_ended, False))
            self._listen("after_soft_rollback", partial(self._session_ended, True))
        else:
            self._listen("commit", self._connection_commits)

    async def commit(self, outcome: Outcome, on_loop: bool, loops: Loops) -> Changed:
        self._listeners.close()
        sync = self._session.sync
        was_closed = self._ended_without_rollback and not sync.in_transaction()
        if sync.closed if isinstance(sync, Connection) else was_closed:
            raise ConfigurationError(_CLOSED)
        return await self._session.run(partial(self._commit, outcome), on_loop, loops)

    async def roll_back(self, on_loop: bool, loops: Loops) -> None:
        self._listeners.close()
        try:
            await self._session.run(lambda sync: sync.rollback(), on_loop, loops)
        except Exception:
            log.exception("The session of complete_in could not be rolled back")

    def _commit(self, outcome: Outcome, session: SyncSide) -> Changed:
        if isinstance(session, Session):
            session.flush()  # its errors belong before the success is written
        if not self._store.durable:  # memory has no transaction to join, so it is checked first and written afterwards
            self._own_job()
            session.commit()
            return self._write_success(self._store, outcome, cancel_is_too_late=True)
        connection = connection_of(session)
        stored = self._write_success(self._joined(connection), outcome)
        transaction = connection.get_transaction()
        session.commit()
        if transaction and transaction.is_active:
            transaction.rollback()  # it holds the success, and the lock on the job's row
            raise ConfigurationError(_OUTER_TRANSACTION)
        return stored

    def _write_success(self, jobs: Jobs, outcome: Outcome, *, cancel_is_too_late: bool = False) -> Changed:
        def succeed(job: Job) -> Job:
            job = self._checked(job.noted(cancel=None) if cancel_is_too_late else job)
            return transitions.conclude(job, self._attempt.started_at or outcome.at, outcome)

        changes: list[Change] = [(self._attempt.job, succeed)]
        while changes:
            stored, changes = reapply(jobs, changes)
            if stored:
                return stored[0]
            time.sleep(LOCKED_PAUSE)  # only JobKit's own short writes lock a running job
        raise JobCancelled(Stop.LOST.value)

    def _own_job(self) -> Job:
        return self._checked(next(iter(self._store.get([self._attempt.job.id])), None))

    def _checked(self, job: Job | None) -> Job:
        """Raises unless the attempt may still succeed."""
        if not (job and self._attempt.owns(job)):
            raise JobCancelled(Stop.LOST.value)
        if job.read_notes().get("cancel"):
            self._attempt.stop(Stop.CANCEL)
            raise JobCancelled(Stop.CANCEL.value)
        return job

    def _joined(self, connection: Connection) -> Jobs:
        if not (joined := join(self._store, connection)):
            fix = "commit the session yourself and make the handler safe to run twice"
            raise elsewhere(self._store, "complete_in", fix)
        if _keeps_snapshot(connection) and [self._own_job()] != joined.get([self._attempt.job.id]):
            raise ConfigurationError(_STALE_SNAPSHOT)
        return joined

    def _check(self, connection: Connection) -> None:
        if self._bind and connection.engine is self._bind.engine:
            self._joined(connection)
            if dialect_of(self._store).begins_without_the_write_lock(connection):
                raise ConfigurationError(_NO_WRITE_LOCK)
            self.keeps_snapshot = _keeps_snapshot(connection)

    def _listen(self, name: str, listener: Callable[..., None]) -> None:
        event.listen(self._session.sync, name, listener)
        self._listeners.callback(event.remove, self._session.sync, name, listener)

    def _session_began(self, session: Session, transaction: SessionTransaction, connection: Connection) -> None:
        if transaction.parent is None:
            self._check(connection)

    def _session_commits(self, session: Session) -> None:
        if not session.in_nested_transaction():  # the event also fires for a savepoint
            raise ConfigurationError(_OWN_COMMIT)

    def _session_ended(self, rolled_back: bool, session: Session, transaction: SessionTransaction) -> None:
        self._ended_without_rollback = not rolled_back

    def _connection_commits(self, connection: Connection) -> None:
        connection.connection.rollback()  # SQLAlchemy sends no ROLLBACK once a commit has failed
        raise ConfigurationError(_OWN_COMMIT)


def _joins_outer_transaction(session: Session, bind: Connection) -> bool:
    """As far as can be told before the commit: SQLAlchemy does not say who began a transaction."""
    if bind.in_nested_transaction() and not session.in_nested_transaction():
        return True
    return bind.in_transaction() and not session.in_transaction() and session.join_transaction_mode != "control_fully"


def _keeps_snapshot(bind: Engine | Connection) -> bool:
    """Whether its transaction cannot write a row that has changed since its first statement."""
    level = bind.get_execution_options().get("isolation_level") or getattr(bind.dialect, "default_isolation_level", "")
    levels = ("REPEATABLE READ", "SERIALIZABLE") if bind.dialect.name == "postgresql" else ("SNAPSHOT",)
    return str(level).replace("_", " ").upper() in levels
