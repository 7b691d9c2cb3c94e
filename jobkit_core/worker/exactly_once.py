"""`complete_in`: a job's success and its database effects in one commit."""

import logging
import time
from functools import partial

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session

from jobkit_core.client.backend import Backend
from jobkit_core.model.errors import ConfigurationError, JobCancelled
from jobkit_core.model.job import SUCCEEDED, Job
from jobkit_core.pipeline.handover import Handover
from jobkit_core.pipeline.recorder import LOCKED_PAUSE, Change, Changed, reapply
from jobkit_core.pipeline.sessions import SyncSide, UserSession, bind_of, connection_of, elsewhere, join
from jobkit_core.stores.contract import Jobs, Store
from jobkit_core.stores.sql.sqlite_sessions import begins_without_the_write_lock
from jobkit_core.worker.attempt import Attempt, Stop

log = logging.getLogger("jobkit")


def enlist(attempt: Attempt, given: object, store: Store) -> None:
    session = UserSession(given)
    if attempt.session:
        if attempt.session.session is not session.session:
            raise ConfigurationError("complete_in was already given another session. One commit can cover only one.")
        return
    sync = session.sync
    bind = bind_of(sync) if store.durable else None

    def check(connection: Connection) -> None:
        if bind and connection.engine is bind.engine:
            _joined(attempt, store, connection)
            _check_can_write_later(connection)
            session.keeps_snapshot = _keeps_snapshot(connection)

    if bind:
        if isinstance(sync, Session) and isinstance(bind, Connection) and _joins_outer_transaction(sync, bind):
            raise _outer_transaction()
        session.keeps_snapshot = _keeps_snapshot(bind)
        if not session.is_async:  # an async one is checked when it begins, or else before its commit
            check(connection_of(sync))
    session.handover = Handover(sync, check)
    attempt.session = session


async def commit(attempt: Attempt, session: UserSession, backend: Backend, on_loop: bool) -> None:
    if handover := _take_over(session):
        handover.check_open()
    await session.run(partial(_commit, attempt, backend.store), on_loop, backend.loops)


async def roll_back(session: UserSession, backend: Backend, on_loop: bool) -> None:
    _take_over(session)
    try:
        await session.run(lambda sync: sync.rollback(), on_loop, backend.loops)
    except Exception:
        log.exception("The session of complete_in could not be rolled back")


def _take_over(session: UserSession) -> Handover | None:
    handover, session.handover = session.handover, None
    if handover:
        handover.end()
    return handover


def _check_can_write_later(connection: Connection) -> None:
    if connection.dialect.name == "sqlite" and begins_without_the_write_lock(connection):
        raise ConfigurationError(
            "The session of complete_in begins its SQLite transaction before its first write, as with "
            "autocommit=False or an app's own BEGIN. Once it has read, the worker's next heartbeat would make its "
            "writes fail. Give handlers an engine without that setting, or send BEGIN IMMEDIATE."
        )


def _joins_outer_transaction(session: Session, bind: Connection) -> bool:
    """As far as can be told before the commit: SQLAlchemy does not say who began a transaction."""
    if bind.in_nested_transaction() and not session.in_nested_transaction():
        return True
    return bind.in_transaction() and not session.in_transaction() and session.join_transaction_mode != "control_fully"


def _outer_transaction() -> ConfigurationError:
    return ConfigurationError(
        "The session of complete_in is inside a transaction that its Connection began, so its commit would store "
        "nothing. Bind the session to the engine, or pass the Connection itself. In a test that is rolled back, "
        "use memory://."
    )


def _keeps_snapshot(bind: Engine | Connection) -> bool:
    """Whether its transaction cannot write a row that has changed since its first statement."""
    level = bind.get_execution_options().get("isolation_level") or getattr(bind.dialect, "default_isolation_level", "")
    levels = ("REPEATABLE READ", "SERIALIZABLE") if bind.dialect.name == "postgresql" else ("SNAPSHOT",)
    return str(level).replace("_", " ").upper() in levels


def _commit(attempt: Attempt, store: Store, session: SyncSide) -> None:
    if isinstance(session, Session):
        session.flush()  # its errors belong before the success is written
    if store.durable:
        connection = connection_of(session)
        stored = _write_success(attempt, _joined(attempt, store, connection))
        transaction = connection.get_transaction()
        session.commit()
        if transaction and transaction.is_active:
            transaction.rollback()  # it holds the success, and the lock on the job's row
            raise _outer_transaction()
    else:  # memory has no transaction to join, so the fence is checked first and written afterwards
        _still_own(attempt, store)
        session.commit()
        stored = _write_success(attempt, store, cancel_is_too_late=True)
    attempt.committed = stored


def _write_success(attempt: Attempt, jobs: Jobs, *, cancel_is_too_late: bool = False) -> Changed:
    def succeed(job: Job) -> Job | None:
        return _success(attempt, job.noted(cancel=None) if cancel_is_too_late else job)

    changes: list[Change] = [(attempt.job, succeed)]
    while changes:
        stored, changes = reapply(jobs, changes)
        if stored:
            return stored[0]
        time.sleep(LOCKED_PAUSE)  # only JobKit's own short writes lock a running job
    raise JobCancelled(Stop.LOST.value)


def _success(attempt: Attempt, job: Job) -> Job | None:
    ended = attempt.end(job)
    if ended and ended.state != SUCCEEDED:
        attempt.stop(Stop.CANCEL)
        raise JobCancelled(Stop.CANCEL.value)
    return ended


def _still_own(attempt: Attempt, store: Store) -> Job:
    for job in store.get([attempt.job.id]):
        if attempt.owns(job):
            _success(attempt, job)  # raises if the job was cancelled
            return job
    raise JobCancelled(Stop.LOST.value)


def _joined(attempt: Attempt, store: Store, connection: Connection) -> Jobs:
    if not (joined := join(store, connection)):
        raise elsewhere(store, "complete_in", "commit the session yourself and make the handler safe to run twice")
    if _keeps_snapshot(connection) and [_still_own(attempt, store)] != joined.get([attempt.job.id]):
        raise ConfigurationError(
            "The job has changed since its session's transaction began, so above READ COMMITTED its success cannot "
            "be written there. Call complete_in before the session's first statement."
        )
    return joined
