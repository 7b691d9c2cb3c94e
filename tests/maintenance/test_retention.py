import pytest

from tests.support.kits import Task, eventually
from tests.support.stores import on_memory
from tests.workflows.test_continuations import fail_if_bad


def remaining(kit):
    return sorted(each.args.get("name", "batch") for each in kit.jobs.find())


def test_succeeded_and_cancelled_jobs_expire_and_failed_ones_stay_unless_told(make_kit):
    kit = make_kit(fail_if_bad, defaults={"retries": 0}, keep_succeeded=0.2)
    kit.jobs.enqueue_many([Task("bad"), *[Task()] * 1500])
    kit.jobs.cancel(kit.jobs.enqueue(Task()))
    kit.jobs.enqueue(Task("later"), delay=3600)
    with kit.worker():
        eventually(lambda: remaining(kit) == ["bad", "later"])


def test_failed_jobs_expire_on_their_own_period(make_kit):
    kit = make_kit(fail_if_bad, defaults={"retries": 0}, keep_failed=0)
    kit.jobs.enqueue_many([Task("bad"), Task("good")])
    with kit.worker():
        eventually(lambda: remaining(kit) == ["good"])


def test_a_job_stays_while_a_child_or_its_batch_needs_it(make_kit):
    kit = make_kit(keep_succeeded=0)
    later = kit.jobs.enqueue(Task("later"), delay=3600)
    with kit.jobs.batch() as batch:
        batch.enqueue(Task("member"))
        batch.enqueue(Task("child"), after=[kit.jobs.enqueue(Task("parent")), later])
    kit.jobs.enqueue(Task("unneeded"))
    kit.drain()
    with kit.worker():
        eventually(lambda: "unneeded" not in remaining(kit))
        assert remaining(kit) == ["batch", "child", "later", "member", "parent"]
        kit.jobs.retry(later)
        eventually(lambda: remaining(kit) == [])


@on_memory
@pytest.mark.parametrize(
    ("jobs", "characters", "longest_page"), [(9000, 10, range(2000, 5000)), (300, 50_000, range(42))]
)
def test_small_jobs_expire_faster_than_they_are_claimed_and_large_ones_a_few_at_a_time(
    make_kit, monkeypatch, jobs, characters, longest_page
):
    kit = make_kit(keep_succeeded=0)
    kit.jobs.enqueue_many([Task("x" * characters)] * jobs)
    kit.drain()
    store, pages = kit.runtime.store, []
    delete = store.delete
    monkeypatch.setattr(store, "delete", lambda page: pages.append(len(page)) or delete(page))
    with kit.worker():
        eventually(lambda: kit.jobs.count() == 0)
    assert (sum(pages), max(pages) in longest_page) == (jobs, True)
