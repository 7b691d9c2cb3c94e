"""However its session was built or is used, `complete_in` commits once or is refused with the fix."""

from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from jobkit_core import ConfigurationError
from tests.support.kits import Task
from tests.support.sql import Base, User, async_url, count_users, sqlite_autocommit
from tests.support.stores import on_memory, on_sql_stores, on_stores_that_join_sessions, only_on

OUTER = r"transaction that its Connection began.*Bind the session to the engine"


def assert_refused(kit, engine, reason):
    job_id = kit.jobs.enqueue(Task())
    with pytest.raises(ConfigurationError, match=reason):
        kit.drain()
    assert (count_users(engine), kit.jobs.get(job_id).state) == (0, "scheduled")


def assert_commits_once(kit, engine):
    job_id = kit.jobs.enqueue(Task())
    assert (kit.drain(), count_users(engine), kit.jobs.get(job_id).state) == (1, 1, "succeeded")


def adds_a_user_in(session):
    return lambda job, ctx: ctx.complete_in(session) or session.add(User())


@on_sql_stores
@pytest.mark.parametrize(
    ("mode", "begin"),
    [
        ("conditional_savepoint", "begin"),
        ("conditional_savepoint", "begin_nested"),
        ("create_savepoint", "begin"),
        ("rollback_only", "begin"),
        ("control_fully", "begin_nested"),
    ],
)
def test_a_session_inside_an_outer_transaction_is_refused_at_the_call(make_kit, engine, mode, begin):
    def run(job, ctx):
        with engine.connect() as connection:
            getattr(connection, begin)()
            ctx.complete_in(Session(connection, join_transaction_mode=mode))

    assert_refused(make_kit(run), engine, OUTER)


@on_sql_stores
def test_an_async_session_inside_an_outer_transaction_is_refused_at_the_call(make_kit, engine, url):
    async def run(job, ctx):
        bind = create_async_engine(async_url(url))
        try:
            async with bind.begin() as connection:
                ctx.complete_in(AsyncSession(connection))
        finally:
            await bind.dispose()

    assert_refused(make_kit(run), engine, OUTER)


@on_sql_stores
def test_a_session_that_had_already_joined_an_outer_transaction_is_refused_at_its_commit(make_kit, engine):
    def run(job, ctx):
        connection.begin()
        session = Session(connection)
        session.execute(insert(User))
        ctx.complete_in(session)

    with engine.connect() as connection:
        assert_refused(make_kit(run), engine, OUTER)


@on_sql_stores
@pytest.mark.parametrize("mode", ["conditional_savepoint", "control_fully"])
def test_a_session_that_controls_its_connection_commits(make_kit, engine, mode):
    with engine.connect() as connection:
        if mode == "control_fully":
            connection.begin()
        assert_commits_once(make_kit(adds_a_user_in(Session(connection, join_transaction_mode=mode))), engine)


@on_memory
@pytest.mark.parametrize("mode", ["conditional_savepoint", "create_savepoint"])
def test_memory_runs_a_job_in_a_test_that_is_rolled_back(make_kit, engine, mode):
    with engine.connect() as connection:
        connection.exec_driver_sql("BEGIN")
        session = Session(connection, join_transaction_mode=mode)
        kit = make_kit(adds_a_user_in(session))
        job_id = kit.jobs.enqueue(Task(), session=session)
        session.commit()
        assert (kit.drain(), kit.jobs.get(job_id).state, session.query(User).count()) == (1, "succeeded", 1)
    assert count_users(engine) == 0


@only_on("mysql")
def test_a_two_phase_session_commits(make_kit, engine):
    assert_commits_once(make_kit(adds_a_user_in(Session(engine, twophase=True))), engine)


@on_sql_stores
def test_a_session_without_a_default_bind_is_refused(make_kit, engine):
    assert_refused(make_kit(adds_a_user_in(Session(binds={Base: engine}))), engine, "no default bind")


@on_stores_that_join_sessions
@pytest.mark.parametrize("kind", ["session", "connection"])
@pytest.mark.parametrize(("end", "reason"), [("close", "closed before the handler returned"), ("commit", "flush")])
def test_a_handler_that_ends_the_transaction_itself_fails(make_kit, engine, kind, end, reason):
    def run(job, ctx):
        ctx.complete_in(session)
        session.execute(insert(User))
        getattr(session, end)()

    with Session(engine) if kind == "session" else engine.connect() as session:
        assert_refused(make_kit(run), engine, reason)


@on_stores_that_join_sessions
def test_a_handler_may_roll_back_and_use_savepoints(make_kit, engine):
    def run(job, ctx):
        ctx.complete_in(session)
        session.add_all([User(id=1), User(id=1)])
        with suppress(IntegrityError):
            session.flush()
        session.rollback()
        with session.begin_nested():
            session.add(User())

    with Session(engine) as session:
        assert_commits_once(make_kit(run), engine)


@on_stores_that_join_sessions
@pytest.mark.parametrize("fails", [False, True])
def test_the_session_is_its_owners_again_after_the_attempt(make_kit, engine, fails):
    with Session(engine) as session:
        kit = make_kit(lambda job, ctx: ctx.complete_in(session) or 1 / (not fails))
        kit.jobs.enqueue(Task())
        kit.drain(raise_errors=False)
        session.add(User())
        session.commit()
    assert count_users(engine) == 1


def sends_its_own(begin, url):
    engine = create_engine(url, connect_args={"isolation_level": None})
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


@only_on("sqlite")
@pytest.mark.parametrize("way", ["autocommit=False", "BEGIN"])
def test_a_sqlite_transaction_that_a_heartbeat_would_spoil_is_refused(make_kit, engine, url, way):
    bind = sends_its_own(way, url) if way == "BEGIN" else create_engine(url, connect_args=sqlite_autocommit(False))
    with Session(bind) as session:
        assert_refused(make_kit(adds_a_user_in(session)), engine, r"autocommit=False.*BEGIN IMMEDIATE")
    bind.dispose()


@only_on("sqlite")
def test_that_refusal_does_not_depend_on_other_writers(make_kit, engine, url):
    def run(job, ctx):
        with engine.connect() as rival, Session(bind) as session:
            rival.exec_driver_sql("BEGIN IMMEDIATE")
            ctx.complete_in(session)

    bind = create_engine(url, connect_args=sqlite_autocommit(False))
    assert_refused(make_kit(run), engine, "autocommit=False")
    bind.dispose()


@only_on("sqlite")
def test_an_async_sqlite_transaction_of_that_kind_is_refused_at_its_first_statement(make_kit, engine, url):
    async def run(job, ctx):
        bind = create_async_engine(async_url(url), connect_args=sqlite_autocommit(False))
        try:
            async with AsyncSession(bind) as session:
                ctx.complete_in(session)
                await session.execute(select(User))
        finally:
            await bind.dispose()

    assert_refused(make_kit(run), engine, "autocommit=False")


@only_on("sqlite")
def test_a_sqlite_transaction_that_holds_the_write_lock_commits(make_kit, engine, url):
    bind = sends_its_own("BEGIN IMMEDIATE", url)
    assert_commits_once(make_kit(adds_a_user_in(Session(bind))), engine)
    bind.dispose()
