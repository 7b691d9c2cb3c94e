"""Above READ COMMITTED, PostgreSQL refuses to write a row that changed after the transaction's snapshot."""

import asyncio
import threading

import pytest
from sqlalchemy import NullPool, create_engine, insert
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from jobkit_core import ConfigurationError
from tests.support.kits import PATIENCE, Other, Task, eventually, handler_for
from tests.support.sql import User, async_url, count_users, sync_url
from tests.support.stores import only_on

pytestmark = only_on("postgres")


@pytest.fixture
def session(url, engine):
    bind = create_engine(sync_url(url), isolation_level="REPEATABLE READ")
    with Session(bind) as session:
        yield session
    bind.dispose()


@pytest.mark.parametrize("way", ["engine", "connection", "async"])
def test_a_handler_may_report_progress(make_kit, engine, url, session, way):
    reported, stored = threading.Event(), threading.Event()

    def run(job, ctx):
        own = session if way == "engine" else Session(engine)
        if way == "connection":
            own.connection(execution_options={"isolation_level": "SERIALIZABLE"})
        ctx.complete_in(own)
        own.execute(insert(User))
        ctx.progress(50)
        reported.set()
        stored.wait(PATIENCE)

    async def run_async(job, ctx):
        ctx.complete_in(own := AsyncSession(bind))
        await own.execute(insert(User))
        ctx.progress(50)
        reported.set()
        await asyncio.to_thread(stored.wait, PATIENCE)

    def witness(job, ctx):
        """Reports later than the other job, so the heartbeat that stores this has seen both."""
        reported.wait(PATIENCE)
        for percent in (1, 2):
            ctx.progress(percent)
            eventually(lambda percent=percent: getattr(ctx.jobs.get(ctx.id).progress, "percent", 0) == percent)
        stored.set()

    bind = create_async_engine(async_url(url), isolation_level="SERIALIZABLE", poolclass=NullPool)
    handlers = [handler_for(Task, run_async if way == "async" else run), handler_for(Other, witness)]
    kit = make_kit(handlers=handlers, defaults={"retries": 0})
    job_id = kit.jobs.enqueue(Task())
    kit.jobs.enqueue(Other())
    with kit.worker():
        done = kit.jobs.wait(job_id, PATIENCE)
    assert (done.state, done.progress.percent, count_users(engine)) == ("succeeded", 50, 1)


def test_a_checkpoint_is_refused(make_kit, session):
    kit = make_kit(lambda job, ctx: ctx.complete_in(session) or ctx.save_checkpoint(1))
    job_id = kit.jobs.enqueue(Task())
    with pytest.raises(ConfigurationError, match=r"checkpoint.*READ COMMITTED"):
        kit.drain()
    assert kit.jobs.get(job_id).state == "scheduled"


def test_a_call_that_comes_after_the_job_has_changed_is_refused(make_kit, engine, session):
    def run(job, ctx):
        session.execute(insert(User))
        ctx.save_checkpoint(1)
        ctx.complete_in(session)

    kit = make_kit(run)
    kit.jobs.enqueue(Task())
    with pytest.raises(ConfigurationError, match="before the session's first statement"):
        kit.drain()


def test_a_cancel_rolls_the_effects_back(make_kit, engine, session):
    def run(job, ctx):
        ctx.complete_in(session)
        session.execute(insert(User))
        ctx.jobs.cancel(ctx.id)

    kit = make_kit(run)
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    assert (count_users(engine), kit.jobs.get(job_id).state) == (0, "cancelled")
