"""What an attempt leaves behind in its process."""

import gc
import logging
import os
import sys
import weakref
from pathlib import Path

import pytest

from tests.support.kits import PATIENCE, Task, eventually
from tests.support.stores import on_memory

pytestmark = on_memory


class Buffer:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("ending", ["raise", "chain", "group", "return"])
def test_an_attempts_objects_are_freed_without_the_collector(make_kit, no_collector, caplog, is_async, ending):
    caplog.set_level(logging.CRITICAL, "jobkit")
    buffers = weakref.WeakSet()

    def load():
        buffers.add(buffer := Buffer())
        if ending == "return":
            return buffer
        raise ValueError("bad row")

    def run(job, ctx):
        try:
            return load()
        except ValueError as error:
            if ending == "raise":
                raise
            kept = error
        if ending == "chain":
            raise RuntimeError("import failed") from kept
        raise ExceptionGroup("import failed", [kept])

    async def run_async(job, ctx):
        buffers.add(buffer := Buffer())
        return run(job, ctx) and buffer

    kit = make_kit(run_async if is_async else run, defaults={"retries": 0})
    with kit.worker():
        for job_id in kit.jobs.enqueue_many([Task()] * 20):
            kit.jobs.wait(job_id, PATIENCE)
        eventually(lambda: not buffers, timeout=5)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("leave", [lambda: sys.exit(7), lambda: None], ids=["exit", "return"])
def test_a_forked_child_that_leaves_the_handler_exits_and_runs_no_job(make_kit, leave):
    def run(job, ctx):
        with Path("ran").open("a") as file:
            file.write(f"{ctx.id}\n")
        if job.name == "forks":
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if (pid := os.fork()) else leave()
        return None

    kit = make_kit(run)
    ids = kit.jobs.enqueue_many([Task()] * 500 + [Task("forks")] + [Task()] * 50)
    with kit.worker(concurrency=1):
        assert kit.jobs.wait(ids[500], 20).result in (7, 0)
        kit.jobs.wait(ids[-1], PATIENCE)
    assert sorted(Path("ran").read_text().split()) == ids
