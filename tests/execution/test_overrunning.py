"""What an attempt comes to when it is told to stop, by whether its handler noticed."""

import asyncio
import threading
import time

import pytest

from jobkit_core import Abort, JobCancelled
from tests.support.kits import PATIENCE, Task, eventually
from tests.support.stores import on_memory

TIMED = {"timeout": 0.05, "retries": 0}


def until_overdue(ctx):
    eventually(lambda: ctx.jobs.get(ctx.id).overdue)


def ended(make_kit, run, **defaults):
    kit = make_kit(run, defaults=defaults)
    with kit.worker():
        return kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE)


def test_a_handler_that_returns_past_its_timeout_without_noticing_succeeds(make_kit):
    info = ended(make_kit, lambda job, ctx: until_overdue(ctx) or "charged", **TIMED)
    assert (info.state, info.result, info.overdue) == ("succeeded", "charged", False)
    assert info.history[-1].reason == "It overran its timeout of 0.05 s, and finished."


@on_memory
def test_so_does_an_async_handler_that_never_gave_its_loop_a_turn(make_kit):
    async def block(job, ctx):
        until_overdue(ctx)

    assert ended(make_kit, block, **TIMED).state == "succeeded"


@on_memory
def test_its_abort_stands_too(make_kit):
    def run(job, ctx):
        until_overdue(ctx)
        raise Abort("No such account.")

    assert ended(make_kit, run, timeout=0.05).error.type == "Abort"


def looks(job, ctx):
    eventually(lambda: ctx.cancelled)


def catches(job, ctx):
    until_overdue(ctx)
    with pytest.raises(JobCancelled):
        ctx.raise_if_cancelled()


async def swallows(job, ctx):
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(PATIENCE)


@on_memory
@pytest.mark.parametrize("run", [looks, catches, swallows])
def test_a_handler_that_noticed_its_timeout_fails_although_it_returns(make_kit, run):
    assert ended(make_kit, run, **TIMED).error.type == "JobTimeout"


@on_memory
def test_a_cancel_wins_over_an_overrun(make_kit):
    assert ended(make_kit, lambda job, ctx: until_overdue(ctx) or ctx.jobs.cancel(ctx.id), **TIMED).state == "cancelled"


@on_memory
def test_a_job_that_shutdowns_keep_interrupting_is_logged(make_kit, caplog):
    started = threading.Semaphore(0)

    def run(job, ctx):
        started.release()
        while not ctx.cancelled:
            time.sleep(0.005)

    kit = make_kit(run, shutdown_timeout=0)
    job_id = kit.jobs.enqueue(Task())
    for _ in range(3):
        assert "in a row" not in caplog.text
        with kit.worker():
            assert started.acquire(timeout=PATIENCE)
    assert f"{job_id} was interrupted 3 times in a row" in caplog.text
