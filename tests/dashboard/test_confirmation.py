"""A bulk action changes only the jobs that its question counted."""

import random
from datetime import timedelta

import pytest

from jobkit_core.testing import Clock
from tests.support.kits import Task, states


@pytest.mark.parametrize("view", ["failed", ""])
def test_a_ticked_job_that_was_retried_meanwhile_is_not_deleted(mount, view):
    kit, browser = mount()
    retried, other = kit.jobs.enqueue_many([Task("KeyError: x")] * 2)
    kit.drain(raise_errors=False)
    question = browser.get("/jobs", state=view).press("Delete", tick=[retried, other])
    kit.jobs.retry(retried)
    assert question.press("Delete 2 jobs").notice == "Deleted 1 job. 1 job had changed meanwhile."
    assert [job.id for job in kit.jobs.find()] == [retried]


def test_a_ticked_job_that_has_left_the_list_is_not_offered(mount):
    kit, browser = mount()
    job_id = kit.jobs.enqueue(Task("KeyError: x"))
    kit.drain(raise_errors=False)
    listed = browser.get("/jobs", state="failed")
    kit.jobs.retry(job_id)
    assert listed.press("Delete", tick=[job_id]).notice.endswith("1 job had changed meanwhile.")


def test_an_older_job_whose_error_comes_to_match_is_left_alone(mount):
    kit, browser = mount(defaults={"retries": 1, "retry_delays": [3600]})
    counted, late = kit.jobs.enqueue(Task("traceback"), delay=60), kit.jobs.enqueue(Task("KeyError: x"))
    newest = kit.jobs.enqueue(Task("traceback"), delay=60)
    question = browser.get("/jobs", q="traceback").press("Cancel all")
    kit.drain(raise_errors=False)
    question.press("Cancel 2 jobs")
    assert states(kit.jobs, counted, late, newest) == ["cancelled", "scheduled", "cancelled"]


def test_a_job_that_is_retried_as_it_is_being_deleted_stays(mount, monkeypatch):
    kit, browser = mount()
    job_id = kit.jobs.enqueue(Task("KeyError: x"))
    kit.drain(raise_errors=False)
    store = kit.runtime.store
    delete = store.delete

    def retry_then_delete(jobs):
        kit.jobs.retry(job_id)
        return delete(jobs)

    monkeypatch.setattr(store, "delete", retry_then_delete)
    browser.get("/jobs", state="failed").press("Delete all").press("Delete 1 job")
    assert states(kit.jobs, job_id) == ["enqueued"]


@pytest.mark.parametrize("host", ["flask"])
@pytest.mark.parametrize("view", ["", "enqueued", "scheduled", "retries", "failed", "cancelled"])
def test_whatever_happens_meanwhile_only_listed_jobs_go_and_untouched_ones_always_do(mount, view):
    for seed in range(5):
        kit, browser = mount(defaults={"retries": 1, "retry_delays": [20]})
        chance, clock = random.Random(f"{view}{seed}"), Clock(kit)
        stir(kit, clock, chance, 30)
        page = browser.get("/jobs", state=view)
        if not (listed := {job_id: kit.jobs.get(job_id) for job_id in page.job_ids}):
            continue
        question = page.press("Delete all")
        stir(kit, clock, chance, 15)
        before = {job.id: job for job in kit.jobs.find()}
        question.press(f"Delete {len(listed)} job{'s' * (len(listed) > 1)}")
        gone = before.keys() - {job.id for job in kit.jobs.find()}
        assert {job_id for job_id, job in listed.items() if before[job_id] == job} <= gone <= listed.keys()


def stir(kit, clock, chance, steps):
    for _ in range(steps):
        clock.advance(timedelta(seconds=chance.randint(1, 8)))
        ids = [job.id for job in kit.jobs.find()]
        step = chance.choice(["enqueue"] * 4 + ["drain", "cancel", "retry"]) if ids else "enqueue"
        if step == "enqueue":
            kit.jobs.enqueue(Task(chance.choice(["fine", "KeyError: x"])), delay=chance.choice([0, 0, 30]))
        elif step == "drain":
            kit.drain(raise_errors=False)
        else:
            getattr(kit.jobs, step)(chance.choice(ids))
