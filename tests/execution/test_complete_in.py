import asyncio
import signal
from contextlib import contextmanager

import pytest
from sqlalchemy import insert
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from jobkit_core import ConfigurationError, Filter, signals
from tests.support.kits import PATIENCE, Other, Task, eventually, fail, handler_for
from tests.support.sql import User, app_engine, async_url, count_users
from tests.support.stores import on_sql_stores, on_stores_that_join_sessions, only_on


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


@pytest.mark.parametrize("kind", ["session", "connection"])
@on_stores_that_join_sessions
def test_effects_commit_with_the_success_and_roll_back_with_a_failure(make_kit, engine, kind):
    session = Session(engine) if kind == "session" else engine.connect()

    def run(job, ctx):
        ctx.complete_in(session)
        session.execute(insert(User))
        ctx.jobs.enqueue(Other(), session=session)
        return "done" if ctx.attempt == 3 else fail(job, ctx)

    kit = make_kit(handlers=[handler_for(Task, run), handler_for(Other)], defaults={"retry_delays": [0]})
    job_id = kit.jobs.enqueue(Task())
    child, heard = kit.jobs.enqueue(Other(), after=job_id), []
    with session, signals.job_succeeded.connected_to(lambda sender, job: heard.append(job.id), kit), kit.worker():
        kit.jobs.wait(child, PATIENCE)
    assert (count_users(engine), kit.jobs.get(job_id).result, kit.jobs.count(name="Other")) == (1, "done", 2)
    assert heard.count(job_id) == 1


@on_stores_that_join_sessions
def test_an_async_session_works_the_same(make_kit, engine, app_url):
    bind = create_async_engine(async_url(app_url))

    async def run(job, ctx):
        session = AsyncSession(bind)
        ctx.complete_in(session)
        session.add(User())
        await session.flush()
        return ctx.attempt == 2 or fail(job, ctx)

    async def drain():
        await kit.async_drain(scheduled=True, raise_errors=False)
        await bind.dispose()

    kit = make_kit(run)
    job_id = kit.jobs.enqueue(Task())
    asyncio.run(drain())
    assert (count_users(engine), kit.jobs.get(job_id).state) == (1, "succeeded")


@on_stores_that_join_sessions
def test_a_commit_that_fails_is_a_failed_attempt(make_kit, engine, session):
    kit = make_kit(lambda job, ctx: ctx.complete_in(session) or session.add_all([User(id=1), User(id=1)]))
    job_id = kit.jobs.enqueue(Task())
    with pytest.raises(IntegrityError):
        kit.drain()
    assert (count_users(engine), kit.jobs.get(job_id).state) == (0, "scheduled")


@on_stores_that_join_sessions
def test_a_cancel_before_the_commit_rolls_the_effects_back(make_kit, engine, session):
    def run(job, ctx):
        ctx.jobs.cancel(ctx.id)
        ctx.complete_in(session)
        session.add(User())

    kit = make_kit(run)
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    assert (count_users(engine), kit.jobs.get(job_id).state) == (0, "cancelled")


@on_stores_that_join_sessions
def test_the_commit_decides_whatever_fails_after_it(make_kit, engine, session):
    class Transaction(Filter):
        def on_performing(self, event):
            event.ctx.complete_in(session)

        def on_performed(self, event):
            raise RuntimeError("too late")

    @contextmanager
    def scope(cls):
        yield cls()
        raise RuntimeError("too late as well")

    kit = make_kit(lambda job, ctx: session.add(User()), filters=[Transaction()], activator=scope)
    job_id = kit.jobs.enqueue(Task())
    assert (kit.drain(scheduled=True), count_users(engine), kit.jobs.get(job_id).state) == (1, 1, "succeeded")


@on_stores_that_join_sessions
def test_a_filter_that_replaces_the_success_prevents_the_commit(make_kit, engine, session):
    class Veto(Filter):
        def on_state_changing(self, event):
            event.state = "failed"

    kit = make_kit(lambda job, ctx: ctx.complete_in(session) or session.add(User()), filters=[Veto])
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    assert (count_users(engine), kit.jobs.get(job_id).state) == (0, "failed")


@only_on("postgres")
def test_an_attempt_that_lost_its_job_commits_nothing(make_kit, engine, spawn, url, tmp_path):
    program = """
import os, signal
from sqlalchemy.orm import Session
from jobkit_core import JobKit
from tests.support.kits import Task, handler_for
from tests.support.sql import User, app_engine

def run(job, ctx):
    session = Session(app_engine(os.environ["JOBKIT_URL"]))
    ctx.complete_in(session)
    session.add(User())
    session.flush()
    open("freezing", "w").close()
    signal.raise_signal(signal.SIGSTOP)  # os.kill might let this thread run on for a moment

JobKit(handlers=[handler_for(Task, run)]).worker().run(burst=True)
"""

    def run(job, ctx):
        ctx.complete_in(session := Session(engine))
        session.add(User())

    kit = make_kit(run, lease=1)
    job_id = kit.jobs.enqueue(Task())
    frozen = spawn("-c", program, url=url, lease=1)
    eventually((tmp_path / "freezing").exists)
    with kit.worker():
        kit.jobs.wait(job_id, PATIENCE)
    frozen.send_signal(signal.SIGCONT)
    frozen.finish()
    assert count_users(engine) == 1


@on_sql_stores
def test_a_session_on_another_database_is_refused(make_kit, tmp_path):
    kit = make_kit(lambda job, ctx: ctx.complete_in(Session(app_engine(f"sqlite:///{tmp_path}/other.db"))))
    kit.jobs.enqueue(Task())
    with pytest.raises(ConfigurationError, match=r"complete_in.*JOBKIT_URL"):
        kit.drain()
