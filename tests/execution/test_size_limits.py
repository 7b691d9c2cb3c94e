"""Each stated limit, met with 256 MB in a process that has only 128 MB to spare."""

import itertools
import logging
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from jobkit_core import InvalidJob, JobKit, JobKitError, job
from tests.execution.test_misbehaving_handlers import doubling
from tests.support.kits import do_nothing, handler_for


@dataclass(frozen=True)
class Anything:
    value: Any = 0


def kit_that(run, **defaults):
    defaults = {"retries": 0, "retry_delays": [0], **defaults}
    return JobKit(url="memory://", handlers=[handler_for(Anything, run)], defaults=defaults)


def outcome_of(run, **defaults):
    kit = kit_that(run, **defaults)
    job_id = kit.jobs.enqueue(Anything())
    kit.drain(raise_errors=False, scheduled=True)
    return kit.jobs.get(job_id)


def arguments_headers_and_checkpoints_are_refused(huge):
    jobs = kit_that(do_nothing).jobs
    for value in (huge, doubling(60), itertools.count()):
        with pytest.raises(InvalidJob, match=r"Anything\.value"):
            jobs.enqueue(Anything(value))
        with pytest.raises(InvalidJob, match="headers"):
            jobs.enqueue(Anything(), headers={"a": value})
        assert outcome_of(lambda job, ctx, value=value: ctx.save_checkpoint(value)).error.type == "InvalidJob"
    with pytest.raises(InvalidJob, match="limit of 65,536"):
        jobs.enqueue(Anything(), headers={"a": "x" * 2**16})


def names_and_keys_are_refused(huge):
    jobs = kit_that(do_nothing).jobs
    for text in (huge, "x" * 201):
        for option in ("queue", "unique_key", "idempotency_key", "correlation_id", "after"):
            with pytest.raises(InvalidJob, match=option):
                jobs.enqueue(Anything(), **{option: text})
        for use in (jobs.for_tenant, jobs.batch, lambda name: job(name=name)(Anything)):
            with pytest.raises(JobKitError, match="200"):
                use(text)


def too_many_jobs_at_once_are_refused(huge):
    jobs = kit_that(do_nothing).jobs
    with pytest.raises(InvalidJob, match="at most 1,000,000"):
        jobs.enqueue_many(itertools.repeat(Anything()))


def results_are_replaced(huge):
    assert outcome_of(lambda job, ctx: [huge, huge]).result == ["(not stored: this part is over the limit of 1 MB)"] * 2


def errors_progress_and_history_are_cut(huge):
    def run(job, ctx):
        ctx.progress(1, huge)
        for _ in range(200):
            logging.getLogger("app").warning("x" * 10_000)
        raise ValueError(huge)

    info = outcome_of(run, retries=20)
    assert (info.state, info.attempts, info.error.type) == ("failed", 21, "ValueError")
    assert len(info.error.message) < 4200 and len(info.error.traceback) < 16_500
    assert 200_000 < len(repr(info.history)) < 300_000
    assert (info.history[0].state, info.history[-1].state) == ("enqueued", "failed")


CHECKS = [
    arguments_headers_and_checkpoints_are_refused,
    names_and_keys_are_refused,
    too_many_jobs_at_once_are_refused,
    results_are_replaced,
    errors_progress_and_history_are_cut,
]


def main():
    logging.getLogger().addHandler(logging.NullHandler())
    huge = "x" * 2**28
    outcome_of(do_nothing)  # so that the memory for its threads is counted
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, resource.RLIM_INFINITY))
    for check in CHECKS:
        check(huge)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")
def test_what_is_past_a_limit_is_refused_or_cut_under_a_memory_cap(spawn):
    spawn("-c", f"from {__name__} import main; main()", env={"MALLOC_ARENA_MAX": "1"}).finish()


def test_a_batch_is_refused_at_the_first_job_too_many(monkeypatch):
    monkeypatch.setattr("jobkit_core.enqueue.enqueuer.MAX_JOBS_AT_ONCE", 1000)
    jobs, taken = kit_that(do_nothing).jobs, itertools.count()
    with pytest.raises(InvalidJob, match="at most 1,000 "), jobs.batch() as batch:
        while batch.enqueue(Anything()):
            next(taken)
    assert (next(taken), jobs.count()) == (1000, 0)
