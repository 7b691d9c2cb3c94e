import asyncio
import itertools
import logging
import sys
import time

import pytest

from tests.support.kits import PATIENCE, Task
from tests.support.stores import only_on


class Unprintable(Exception):
    def __str__(self):
        sys.exit("no text")


class NoRepr:
    def __repr__(self):
        raise KeyboardInterrupt


class Guarded(Exception):
    """As an API client's error that looks up every attribute in a response."""

    def __getattr__(self, name):
        raise KeyError(name)


def throw(error):
    raise error


def recurse():
    recurse()


def chain_errors():
    error = ValueError("x" * 1000)
    for _ in range(3000):
        error, error.__cause__ = ValueError("x" * 1000), error
    raise error


def log_a_lot():
    log = logging.getLogger("chatty")
    log.propagate, log.handlers = False, [logging.NullHandler()]
    for _ in range(20_000):
        log.warning("x" * 1000)
    log.warning("%d", "not a number")


def doubling(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


MISDEEDS = {
    "exit": (sys.exit, "SystemExit"),
    "interrupt": (lambda: throw(KeyboardInterrupt), "KeyboardInterrupt"),
    "cancel": (lambda: throw(asyncio.CancelledError), "CancelledError"),
    "generator exit": (lambda: throw(GeneratorExit), "GeneratorExit"),
    "unprintable": (lambda: throw(Unprintable), "Unprintable"),
    "no attributes": (lambda: throw(Guarded), "Guarded"),
    "huge result": (lambda: "x" * 2**25, None),
    "recursion": (recurse, "RecursionError"),
    "long chain": (chain_errors, "ValueError"),
    "endless result": (itertools.count, None),
    "result that unfolds": (lambda: doubling(60), None),
    "result without a repr": (NoRepr, None),
    "endless logging": (log_a_lot, None),
}


@only_on("sqlite")
@pytest.mark.parametrize("is_async", [False, True])
def test_the_worker_lives_and_each_outcome_is_stored(make_kit, caplog, is_async):
    caplog.set_level(logging.CRITICAL, "jobkit")

    def run(job, ctx):
        return MISDEEDS[job.name][0]()

    async def run_async(job, ctx):
        return run(job, ctx)

    kit = make_kit(run_async if is_async else run, defaults={"retries": 0})
    ids = kit.jobs.enqueue_many(map(Task, MISDEEDS))
    with kit.worker(concurrency=1):
        ended = [kit.jobs.wait(job_id, PATIENCE) for job_id in ids]
    assert [each.error and each.error.type for each in ended] == [error for _, error in MISDEEDS.values()]
    assert max(len(repr(each)) for each in ended) < 100_000


@only_on("memory")
def test_an_exit_in_a_task_that_a_handler_spawned_does_not_end_the_loop(make_kit):
    async def leave():
        sys.exit()

    async def run(job, ctx):
        await asyncio.create_task(leave())

    kit = make_kit(run, defaults={"retries": 1, "retry_delays": [0]})
    with kit.worker():
        info = kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE)
    assert (info.attempts, info.error.type) == (2, "SystemExit")


@only_on("memory")
def test_a_blocked_event_loop_costs_no_lease(make_kit):
    ran = []

    async def block(job, ctx):
        ran.append(job.name)
        time.sleep(4 if job.name == "blocks" else 0)

    kit = make_kit(block, lease=2)
    with kit.worker(), kit.worker():
        for job_id in kit.jobs.enqueue_many([Task("blocks"), Task("waits")]):
            assert len(kit.jobs.wait(job_id, PATIENCE).history) == 3
    assert sorted(ran) == ["blocks", "waits"]
