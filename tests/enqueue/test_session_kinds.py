"""Each way to build a session keeps the promise of `session=`, or is refused with the fix."""

import asyncio
from queue import SimpleQueue

import pytest
from sqlalchemy import create_engine, event, insert
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import Session

from jobkit_core import ConfigurationError, Filter, InvalidJob
from jobkit_core.enqueue.commits import commit_listeners
from tests.support.kits import PATIENCE, Task
from tests.support.sql import Base, User, async_url, count_users, sqlite_autocommit, sync_url
from tests.support.stores import on_durable_stores, on_memory, on_sql_stores, only_on


@pytest.fixture
def heard():
    return SimpleQueue()


@pytest.fixture
def kit(make_kit, engine, heard):
    class Listener(Filter):
        def on_created(self, event):
            heard.put(event.record.name)

    return make_kit(filters=[Listener()])


@pytest.fixture
def jobs(kit):
    kit.jobs.count()  # creates the tables
    return kit.jobs


def all_of(queue):
    return [queue.get() for _ in range(queue.qsize())]


def veto(connection):
    raise PermissionError


@pytest.mark.parametrize("listens_on", ["connection", "engine"])
def test_a_commit_listener_can_stop_the_commit(jobs, engine, heard, listens_on):
    with pytest.raises((PermissionError, ConfigurationError)), engine.begin() as connection:
        connection.execute(insert(User))
        jobs.enqueue(Task(), session=connection)
        event.listen(connection if listens_on == "connection" else engine, "commit", veto)
    assert (count_users(engine), jobs.count(), all_of(heard)) == (0, 0, [])


def test_sqlalchemy_lists_commit_listeners_in_the_order_that_it_calls_them():
    """memory:// relies on this, and SQLAlchemy does not document it."""
    called = []

    def new_listener():
        def listener(connection):
            called.append(listener)

        return listener

    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        for target in (engine, connection, engine, connection):
            event.listen(target, "commit", new_listener())
        listed = commit_listeners(connection)
    engine.dispose()
    assert (len(called), called) == (4, listed)


@on_durable_stores
def test_a_connection_is_committed_once_after_its_listeners(jobs, engine, heard):
    visible = []
    event.listen(engine, "commit", lambda connection: visible.append(count_users(engine)))
    with engine.begin() as connection:
        connection.execute(insert(User))
        jobs.enqueue(Task(), session=connection)
    assert (visible, heard.get(timeout=PATIENCE)) == ([0], "task")


def test_a_job_can_follow_one_that_another_manager_enqueued_in_its_transaction(jobs, engine):
    with Session(engine) as session, session.begin():
        parent = jobs.for_tenant("a").enqueue(Task(), session=session)
        child = jobs.for_tenant("a").enqueue(Task(), after=parent, session=session)
    assert jobs.get(child).state == "awaiting"


def test_observers_hear_of_a_commit_on_a_connection_that_stays_open(jobs, engine, heard):
    with engine.connect() as connection:
        jobs.enqueue(Task("lost"), session=connection)
        connection.rollback()
        jobs.enqueue(Task("kept"), session=connection)
        connection.commit()
        assert heard.get(timeout=PATIENCE) == "kept"
    assert all_of(heard) == []


def test_observers_hear_of_a_commit_on_an_async_connection(kit, jobs, app_url, heard):
    async def use():
        bind = create_async_engine(async_url(app_url))
        async with bind.begin() as connection:
            await kit.async_jobs.enqueue(Task(), session=connection)
        await bind.dispose()

    asyncio.run(use())
    assert (heard.get(timeout=PATIENCE), jobs.count()) == ("task", 1)


@only_on("memory", "sqlite", "redis")
def test_a_commit_that_the_database_refuses_leaves_no_job(jobs, engine, heard):
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        connection.exec_driver_sql("CREATE TABLE pets (owner REFERENCES users DEFERRABLE INITIALLY DEFERRED)")
        connection.commit()
        with pytest.raises(IntegrityError), connection.begin():
            connection.exec_driver_sql("INSERT INTO pets VALUES (7)")
            jobs.enqueue(Task(), session=connection)
    assert (jobs.count(), all_of(heard)) == (0, [])


@on_durable_stores
@pytest.mark.parametrize("mode", ["conditional_savepoint", "create_savepoint", "rollback_only"])
def test_a_session_inside_a_connections_transaction_follows_that(jobs, engine, heard, mode):
    for end in ("rollback", "commit"):
        with engine.connect() as connection:
            connection.execute(insert(User))
            with Session(connection, join_transaction_mode=mode) as session:
                jobs.enqueue(Task(end), session=session)
                session.commit()
            assert all_of(heard) == []
            getattr(connection, end)()
    assert heard.get(timeout=PATIENCE) == "commit"
    assert [each.args["name"] for each in jobs.find()] == ["commit"]


@only_on("mysql")
@pytest.mark.parametrize("kind", ["session", "connection"])
def test_a_two_phase_transaction_keeps_the_promise(jobs, engine, heard, kind):
    for end in ("rollback", "commit"):
        with Session(engine, twophase=True) if kind == "session" else engine.connect() as session:
            transaction = session.begin() if kind == "session" else session.begin_twophase()
            jobs.enqueue(Task(end), session=session, unique_key="k")
            transaction.prepare()
            getattr(transaction, end)()
    assert (heard.get(timeout=PATIENCE), jobs.count()) == ("commit", 1)


@on_memory
def test_memory_refuses_a_connection_in_a_two_phase_transaction(jobs, mysql_url):
    engine = create_engine(sync_url(mysql_url))
    with engine.connect() as connection, pytest.raises(ConfigurationError, match=r"two-phase.*Pass a Session"):
        connection.begin_twophase()
        jobs.enqueue(Task(), session=connection)
    engine.dispose()


@on_sql_stores
def test_a_session_without_a_default_bind_is_refused_with_a_fix_that_works(jobs, engine):
    with Session(binds={Base: engine}) as session:
        with pytest.raises(ConfigurationError, match=r"no default bind.*bind_arguments"):
            jobs.enqueue(Task(), session=session)
        jobs.enqueue(Task(), session=session.connection(bind_arguments={"mapper": User}))
        session.commit()
    assert jobs.count() == 1


@only_on("sqlite")
def test_a_sharded_session_is_refused(jobs, engine):
    choosers = dict.fromkeys(["shard_chooser", "identity_chooser", "execute_chooser"], lambda *_, **__: "only")
    with pytest.raises(ConfigurationError, match="no default bind"):
        jobs.enqueue(Task(), session=ShardedSession(shards={"only": engine}, **choosers))


@only_on("sqlite")
def test_an_async_connection_that_is_not_open_is_refused(make_kit, url):
    with pytest.raises(InvalidJob, match="not open"):
        asyncio.run(make_kit().async_jobs.enqueue(Task(), session=create_async_engine(async_url(url)).connect()))


def refuses_autocommit(kit, sync_options, async_options, url):
    engine = create_engine(sync_url(url), **sync_options)
    with Session(engine) as session, pytest.raises(ConfigurationError, match="autocommit mode"):
        kit.jobs.enqueue(Task(), session=session)
    engine.dispose()

    async def use():
        bind = create_async_engine(async_url(url), **async_options)
        try:
            async with AsyncSession(bind) as session:
                await kit.async_jobs.enqueue(Task(), session=session)
        finally:
            await bind.dispose()

    with pytest.raises(ConfigurationError, match="autocommit mode"):
        asyncio.run(use())
    assert (kit.drain(), kit.jobs.count()) == (0, 0)


@on_durable_stores
@pytest.mark.parametrize(
    "options", [{"isolation_level": "AUTOCOMMIT"}, {"execution_options": {"isolation_level": "AUTOCOMMIT"}}]
)
def test_sqlalchemys_autocommit_is_refused(make_kit, app_url, options):
    refuses_autocommit(make_kit(), options, options, app_url)


@only_on("sqlite", "postgres", "mysql")
def test_a_drivers_own_autocommit_is_refused(make_kit, url):
    on_one_thread = {"check_same_thread": True, **sqlite_autocommit(True)}
    options = {"connect_args": on_one_thread if url.startswith("sqlite") else {"autocommit": True}}
    # asyncpg has no such setting of its own.
    async_options = {"isolation_level": "AUTOCOMMIT"} if url.startswith("postgres") else options
    refuses_autocommit(make_kit(), options, async_options, url)


@only_on("sqlite")
def test_sqlites_autocommit_is_refused_inside_a_savepoint(jobs, url):
    engine = create_engine(url, connect_args=sqlite_autocommit(True))
    with pytest.raises(ConfigurationError, match="autocommit"), Session(engine) as session, session.begin_nested():
        jobs.enqueue(Task(), session=session)
    engine.dispose()


@only_on("sqlite")
def test_sqlite_with_autocommit_off_keeps_the_promise(jobs, url):
    engine = create_engine(url, connect_args=sqlite_autocommit(False))
    for end in ("rollback", "commit"):
        with Session(engine) as session:
            with session.begin_nested():
                jobs.enqueue(Task(end), session=session)
            getattr(session, end)()
    engine.dispose()
    assert [each.args["name"] for each in jobs.find()] == ["commit"]


@only_on("postgres")
def test_autocommit_is_refused_where_the_dialect_cannot_tell(jobs, url, monkeypatch):
    """psycopg stands in for pymssql, whose dialect cannot tell and whose connection has `autocommit_state`."""

    def cannot_tell(dbapi_connection):
        raise NotImplementedError

    engine = create_engine(sync_url(url))
    monkeypatch.setattr(engine.dialect, "detect_autocommit_setting", cannot_tell)
    with engine.connect() as connection:
        jobs.enqueue(Task(), session=connection)
        connection.connection.driver_connection.autocommit_state = True
        with pytest.raises(ConfigurationError, match="autocommit mode"):
            jobs.enqueue(Task(), session=connection)
    engine.dispose()
