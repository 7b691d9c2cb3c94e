"""A caller's mistake must not widen a selection, or pass for an unknown id."""

import asyncio
from uuid import UUID

import pytest

from jobkit_core import InvalidJob
from jobkit_core.testing import assert_enqueued
from tests.support.kits import Task
from tests.support.stores import on_memory

pytestmark = on_memory

FILTERS = ["state", "name", "queue", "batch", "parent", "correlation_id", "text"]


@pytest.mark.parametrize("option", FILTERS)
def test_a_blank_filter_or_one_of_the_wrong_type_is_refused(make_kit, option):
    jobs = make_kit().jobs
    job = jobs.get(jobs.enqueue(Task()))
    for wrong in ("", " \t", [], (), iter([]), [""], b"", b"x", False, True, 1.5, Task, job):
        for verb in (jobs.find, jobs.count):
            with pytest.raises(InvalidJob, match=option):
                verb(**{option: wrong})
    assert jobs.count(**{option: None}) == 1


def test_zero_is_a_value_to_look_for(make_kit):
    jobs = make_kit().jobs
    wanted = jobs.enqueue(Task("0"), correlation_id=0)
    jobs.enqueue(Task())
    assert [job.id for job in jobs.find(correlation_id=0)] == [job.id for job in jobs.find(text=0)] == [wanted]


@pytest.mark.parametrize("verb", ["get", "wait", "cancel", "retry", "delete"])
def test_something_else_in_place_of_an_id_is_refused(make_kit, verb):
    kit = make_kit()
    job_id = kit.jobs.enqueue(Task())
    for wrong in (kit.jobs.get(job_id), kit.jobs.batch(), [job_id], job_id.encode(), Task(), 42):
        with pytest.raises(InvalidJob, match=r"job\.id"):
            getattr(kit.jobs, verb)(wrong)
        with pytest.raises(InvalidJob, match=r"job\.id"):
            asyncio.run(getattr(kit.async_jobs, verb)(wrong))
    assert kit.jobs.get(UUID(job_id)).state == "enqueued"


def test_an_assertion_with_a_blank_queue_cannot_pass(make_kit):
    kit = make_kit()
    kit.jobs.enqueue(Task())
    with pytest.raises(InvalidJob, match="queue is blank"):
        assert_enqueued(kit, Task, queue="")
