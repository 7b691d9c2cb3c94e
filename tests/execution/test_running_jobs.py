import asyncio
import logging
import threading

import pytest

from jobkit_core import InvalidJob, JobCancelled, Progress
from tests.support.apps.jobs import AsyncHeld, names
from tests.support.kits import PATIENCE, Task, eventually, fail
from tests.support.stores import on_durable_stores, on_memory


@on_durable_stores
def test_a_cancel_from_another_process_stops_an_async_handler(start_worker, client):
    job_id = client.enqueue(AsyncHeld())
    start_worker()
    eventually(lambda: names("started"))
    assert (client.cancel(job_id), client.wait(job_id, PATIENCE).state, names("ended")) == (True, "cancelled", [])


@pytest.mark.parametrize("raises", [True, False])
def test_a_cancelled_thread_keeps_its_job_until_it_returns(make_kit, raises):
    started, noticed, proceed = threading.Event(), threading.Event(), threading.Event()

    def run(job, ctx):
        started.set()
        eventually(lambda: ctx.cancelled)
        noticed.set()
        proceed.wait(PATIENCE)
        if raises:
            ctx.raise_if_cancelled()

    kit = make_kit(run)
    job_id = kit.jobs.enqueue(Task())
    with kit.worker():
        assert started.wait(PATIENCE)
        assert (kit.jobs.cancel(job_id), kit.jobs.cancel(job_id), noticed.wait(PATIENCE)) == (True, False, True)
        assert kit.jobs.get(job_id).state == "processing"
        proceed.set()
        info = kit.jobs.wait(job_id, PATIENCE)
    assert (info.state, info.error) == ("cancelled", None)


def test_an_accepted_cancel_wins_even_if_the_handler_never_saw_it(make_kit):
    kit = make_kit(lambda job, ctx: ctx.attempt == 1 and ctx.jobs.cancel(ctx.id))
    job_id = kit.jobs.enqueue(Task())
    assert (kit.drain(), kit.jobs.get(job_id).state) == (1, "cancelled")
    assert (kit.jobs.retry(job_id), kit.drain(), kit.jobs.get(job_id).state) == (True, 1, "succeeded")


@on_memory
def test_an_async_handler_is_cancelled_at_its_timeout_which_counts_as_a_failure(make_kit):
    async def hang(job, ctx):
        await asyncio.Event().wait()

    kit = make_kit(hang, defaults={"timeout": 0.05, "retries": 1})
    job_id = kit.jobs.enqueue(Task())
    assert kit.drain(scheduled=True, raise_errors=False) == 2
    info = kit.jobs.get(job_id)
    assert (info.state, info.error.type, info.overdue) == ("failed", "JobTimeout", False)


def test_a_thread_past_its_timeout_shows_as_overdue_with_no_second_attempt_beside_it(make_kit):
    attempts, proceed = [], threading.Event()

    def run(job, ctx):
        attempts.append(ctx.attempt)
        proceed.wait(PATIENCE)
        ctx.raise_if_cancelled()

    kit = make_kit(run, defaults={"timeout": 0.5, "retry_delays": [0]})
    job_id = kit.jobs.enqueue(Task())
    with kit.worker():
        eventually(lambda: kit.jobs.get(job_id).overdue)
        assert (kit.jobs.get(job_id).state, attempts) == ("processing", [1])
        proceed.set()
        info = kit.jobs.wait(job_id, PATIENCE)
    assert (info.state, info.overdue, info.history[2].error.type) == ("succeeded", False, "JobTimeout")


@on_memory
def test_a_handlers_own_cancelled_error_is_an_ordinary_failure(make_kit):
    async def run(job, ctx):
        raise asyncio.CancelledError if job.name == "task" else JobCancelled("from a library")

    kit = make_kit(run, defaults={"retries": 0})
    kit.jobs.enqueue_many([Task(), Task("other")])
    kit.worker(concurrency=1).run(burst=True)
    assert [each.error.type for each in kit.jobs.find(state="failed")] == ["JobCancelled", "CancelledError"]


def test_progress_shows_while_the_job_runs_and_its_last_value_stays(make_kit):
    def run(job, ctx):
        ctx.progress(10)
        ctx.progress(40, "reading \ud800")
        eventually(lambda: ctx.jobs.get(ctx.id).progress == Progress(40, "reading \ufffd"))
        ctx.progress(100.0001, "done")

    kit = make_kit(run)
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    assert kit.jobs.get(job_id).progress == Progress(100, "done")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_checkpoint_survives_a_retry(make_kit, is_async):
    def run(job, ctx):
        if ctx.checkpoint is not None:
            return ctx.checkpoint
        with pytest.raises(InvalidJob, match="checkpoint"):
            ctx.save_checkpoint({1, 2})
        ctx.save_checkpoint({"row": 0})
        assert ctx.checkpoint == {"row": 0}
        return fail(job, ctx)

    async def run_async(job, ctx):
        if ctx.checkpoint is None:
            await ctx.async_save_checkpoint({"row": 0})
            fail(job, ctx)
        return ctx.checkpoint

    kit = make_kit(run_async if is_async else run, defaults={"retries": 1})
    job_id = kit.jobs.enqueue(Task())
    kit.drain(scheduled=True, raise_errors=False)
    assert (kit.jobs.get(job_id).result, kit.jobs.get(job_id).history[2].error.type) == ({"row": 0}, "RuntimeError")


@on_durable_stores
def test_a_checkpoint_survives_a_crash(make_kit, spawn, url):
    program = """
import os
from jobkit_core import JobKit
from tests.support.kits import Task, handler_for
JobKit(handlers=[handler_for(Task, lambda job, ctx: ctx.save_checkpoint(0) or os._exit(9))]).worker().run()
"""
    kit = make_kit(lambda job, ctx: [ctx.checkpoint], lease=1)
    job_id = kit.jobs.enqueue(Task())
    spawn("-c", program, url=url, lease=1).finish(9)
    kit.worker().run(burst=True)
    assert kit.jobs.get(job_id).result == [0]


@on_memory
def test_lines_logged_in_a_handler_carry_the_job_and_end_up_in_its_history(make_kit, caplog):
    caplog.set_level(logging.DEBUG, "app")
    log = logging.getLogger("app")

    def run(job, ctx):
        log.debug("not kept")
        for number in range(150):
            log.info("line %d", number)
        log.warning("own field", extra={"job_id": "mine"})

    kit = make_kit(run)
    job_id = kit.jobs.enqueue(Task(), correlation_id="r1")
    kit.drain()
    log.info("outside")
    first, *_, own, outside = caplog.records
    assert (first.job_id, first.job_name, first.job_attempt, first.correlation_id) == (job_id, "Task", 1, "r1")
    assert (own.job_id, hasattr(outside, "job_id")) == ("mine", False)
    lines = kit.jobs.get(job_id).history[-1].logs
    assert lines == [f"INFO app: line {number}" for number in range(51, 150)] + ["WARNING app: own field"]
