"""Old and new code on one store."""

from dataclasses import dataclass

from jobkit_core import job
from tests.support.kits import PATIENCE, Other, Task, eventually, handler_for, step_clock
from tests.support.stores import on_durable_stores

pytestmark = on_durable_stores


@job(name="Task")
@dataclass(frozen=True)
class TaskWithLanguage:
    name: str
    language: str = "en"


@job(aliases=["Task"])
@dataclass(frozen=True)
class RenamedTask:
    name: str


def test_a_job_with_a_new_name_waits_for_a_worker_that_knows_it(make_kit, caplog):
    old, new = make_kit(), make_kit(handlers=[handler_for(Other)], defaults={"retries": 0})
    job_id = new.jobs.enqueue(Other())
    assert old.drain(scheduled=True) == 0
    info = new.jobs.get(job_id)
    assert (info.state, info.attempts, len(info.history)) == ("scheduled", 0, 1)
    assert (info.run_at - info.created_at).total_seconds() <= 60
    assert "No worker has a handler for the job name 'Other'" in caplog.text
    with old.worker(), new.worker():
        assert new.jobs.wait(job_id, PATIENCE).attempts == 1


def test_two_services_on_one_queue_each_get_their_own_jobs(make_kit):
    ours, theirs = make_kit(records=[Other]), make_kit(handlers=[handler_for(Other)])
    with theirs.worker(), ours.worker():
        ours.jobs.enqueue_many([Task(), Other()] * 100)
        eventually(lambda: ours.jobs.count(state="succeeded") == 200)


def test_a_renamed_record_runs_the_jobs_of_its_old_name(make_kit):
    job_id = make_kit().jobs.enqueue(Task("a"))
    new = make_kit(handlers=[handler_for(RenamedTask, lambda job, ctx: repr(job))])
    new.drain()
    assert new.jobs.get(job_id).result == "RenamedTask(name='a')"


def test_a_job_with_a_new_field_waits_for_new_code_and_uses_no_retry(make_kit, caplog):
    old = make_kit(defaults={"retries": 0})
    new = make_kit(handlers=[handler_for(TaskWithLanguage, lambda job, ctx: job.language)])
    from_new = new.jobs.enqueue(TaskWithLanguage("a", "fr"))
    assert old.drain(scheduled=True) == 0
    assert (new.jobs.get(from_new).state, new.jobs.get(from_new).attempts) == ("scheduled", 0)
    assert "Task.language" in caplog.text
    from_old = old.jobs.enqueue(Task())
    new.drain(scheduled=True)
    assert [new.jobs.get(job_id).result for job_id in (from_new, from_old)] == ["fr", "en"]


def test_after_an_hour_an_unknown_field_fails_attempts(make_kit, monkeypatch):
    old, new = make_kit(defaults={"retries": 0}), make_kit(handlers=[handler_for(TaskWithLanguage)])
    job_id = new.jobs.enqueue(TaskWithLanguage("a", "fr"), delay=7200)
    for seconds, state in [(7201, "scheduled"), (3500, "scheduled"), (101, "failed")]:
        step_clock(monkeypatch, old, seconds)
        old.drain(raise_errors=False)
        assert old.jobs.get(job_id).state == state
    assert "Task.language" in old.jobs.get(job_id).error.message
