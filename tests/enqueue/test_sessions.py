import asyncio
from contextlib import suppress

import pytest
from sqlalchemy import insert, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from jobkit_core import ConfigurationError, InvalidJob, signals
from tests.support.apps.jobs import names
from tests.support.kits import PATIENCE, Task, eventually, states
from tests.support.sql import User, app_engine, async_url, count_users
from tests.support.stores import on_memory, on_sql_stores, only_on


@pytest.fixture(params=["session", "scoped session", "connection"])
def session(request, engine):
    kinds = {"session": Session, "scoped session": lambda bind: scoped_session(sessionmaker(bind))}
    session = kinds.get(request.param, lambda bind: bind.connect())(engine)
    yield session
    session.close()


def stored_names(kit):
    kit.drain()  # also relays what is still in an outbox
    return sorted(each.args["name"] for each in kit.jobs.find())


def test_the_job_starts_after_the_commit_and_sees_the_row(make_kit, engine, session):
    kit = make_kit(lambda job, ctx: count_users(engine))
    with kit.worker():
        session.execute(insert(User))
        job_id = kit.jobs.enqueue(Task(), session=session)
        assert kit.jobs.count() == 0
        session.commit()
        assert kit.jobs.wait(job_id, PATIENCE).result == 1


def test_after_a_rollback_the_job_never_existed(make_kit, session):
    kit = make_kit()
    session.execute(insert(User))
    kit.jobs.enqueue_many([Task("lost"), Task("lost too")], session=session)
    session.rollback()
    kit.jobs.enqueue(Task("kept"), session=session)
    session.commit()
    kit.jobs.enqueue(Task("never committed"), session=session)
    session.close()
    assert stored_names(kit) == ["kept"]


def test_a_job_shares_the_fate_of_its_savepoint(make_kit, session):
    kit = make_kit()
    with session.begin_nested():
        kit.jobs.enqueue(Task("released"), session=session)
    with suppress(ZeroDivisionError), session.begin_nested():
        kit.jobs.enqueue(Task("rolled back"), session=session)
        with session.begin_nested():
            kit.jobs.enqueue(Task("released into one that rolls back"), session=session)
        raise ZeroDivisionError
    kit.jobs.enqueue(Task("outside"), session=session)
    session.commit()
    assert stored_names(kit) == ["outside", "released"]


def test_releasing_a_savepoint_commits_nothing(make_kit, session):
    kit = make_kit()
    kit.jobs.count()
    with session.begin_nested():
        kit.jobs.enqueue(Task(), session=session)
    assert kit.jobs.count() == 0
    session.rollback()
    assert kit.jobs.count() == 0


@pytest.mark.parametrize("kind", ["session", "scoped session", "connection"])
def test_async_sessions_keep_the_same_promise(make_kit, engine, app_url, kind):
    kit = make_kit()
    key = None if kit.runtime.settings.outbox_url else "k"

    async def use():
        bind = create_async_engine(async_url(app_url))
        scoped = async_scoped_session(async_sessionmaker(bind), asyncio.current_task)
        session = await bind.connect() if kind == "connection" else AsyncSession(bind) if kind == "session" else scoped
        await kit.async_jobs.enqueue(Task("lost"), session=session)
        await session.rollback()
        async with session.begin_nested():
            first = await kit.async_jobs.enqueue(Task("first"), session=session, idempotency_key=key)
        if key:
            assert await kit.async_jobs.enqueue(Task("again"), session=session, idempotency_key=key) == first
        async with kit.async_jobs.batch(session=session, after=first) as batch:
            batch.enqueue(Task("a"))
            batch.enqueue(Task("b"))
        with pytest.raises(InvalidJob, match="async manager"):
            kit.jobs.enqueue(Task(), session=session)
        await session.commit()
        await session.close()
        await bind.dispose()
        return batch.id

    batch_id = asyncio.run(use())
    assert (kit.drain(), kit.jobs.count(), kit.jobs.get(batch_id).state) == (3, 4, "succeeded")


def test_a_continuation_may_follow_a_job_of_the_same_transaction(make_kit, session):
    kit = make_kit()
    parent = kit.jobs.enqueue(Task(), session=session)
    child = kit.jobs.enqueue(Task(), after=parent, session=session)
    session.commit()
    assert (kit.drain(), states(kit.jobs, child)) == (2, ["succeeded"])


def test_a_continuation_may_follow_a_job_that_has_just_been_committed(make_kit, session):
    kit = make_kit()
    parent = kit.jobs.enqueue(Task(), session=session)
    session.commit()
    child = kit.jobs.enqueue(Task(), after=parent)
    assert (kit.drain(), states(kit.jobs, child)) == (2, ["succeeded"])


def test_observers_hear_of_a_job_only_once_it_is_committed(make_kit, session):
    kit, heard = make_kit(), []
    with signals.job_enqueued.connected_to(lambda sender, job: heard.append(kit.jobs.get(job.id).args), kit):
        kit.jobs.enqueue(Task("lost"), session=session)
        session.rollback()
        kit.jobs.enqueue(Task("kept"), session=session)
        assert heard == []
        session.commit()
        eventually(lambda: heard)
    assert heard == [{"name": "kept"}]


@on_sql_stores
def test_a_kill_right_after_the_commit_loses_nothing(spawn, url, engine, start_worker):
    program = """
import os, signal
from sqlalchemy.orm import Session
from tests.support.apps.jobs import Quick
from tests.support.apps.plain import kit
from tests.support.sql import User, app_engine

session = Session(app_engine(os.environ["JOBKIT_URL"]))
session.add(User())
session.flush()
kit.jobs.enqueue(Quick("committed"), session=session)
session.commit()
kit.jobs.enqueue(Quick("open"), session=session)
os.kill(os.getpid(), signal.SIGKILL)
"""
    spawn("-c", program, url=url).finish(-9)
    start_worker("--burst").finish()
    assert (names("ran"), count_users(engine)) == (["committed"], 1)


@on_sql_stores
def test_a_session_on_another_database_is_refused_with_both_fixes(make_kit, tmp_path):
    kit = make_kit()
    with (
        Session(app_engine(f"sqlite:///{tmp_path}/other.db")) as session,
        pytest.raises(ConfigurationError, match=r"JOBKIT_URL.*JOBKIT_OUTBOX_URL"),
    ):
        kit.jobs.enqueue(Task(), session=session)
    assert kit.jobs.count() == 0


@only_on("postgres")
def test_a_copy_of_the_stores_database_is_another_database(make_kit, url, postgres):
    kit, database = make_kit(), url.rpartition("/")[2]
    kit.jobs.count()
    kit.close()
    postgres.execute(f"CREATE DATABASE {database}_copy TEMPLATE {database}")
    with Session(app_engine(f"{url}_copy")) as session:
        with pytest.raises(ConfigurationError):
            kit.jobs.enqueue(Task(), session=session)
        session.execute(insert(User))  # the refusal has not spoiled the transaction


@only_on("postgres")
def test_the_sessions_search_path_does_not_matter(make_kit, session):
    kit = make_kit()
    session.execute(text("SET LOCAL search_path = pg_catalog"))
    kit.jobs.enqueue(Task(), session=session)
    session.commit()
    assert kit.drain() == 1


@on_memory
def test_memory_follows_a_session_that_a_test_has_wrapped_in_a_transaction(make_kit, engine):
    kit = make_kit()
    with engine.connect() as connection, connection.begin() as outer:
        session = Session(connection, join_transaction_mode="create_savepoint")
        kit.jobs.enqueue(Task(), session=session)
        session.commit()
        assert kit.drain() == 1
        outer.rollback()
