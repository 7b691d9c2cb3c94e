import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.settings import WorkerSettings
from tests.support.kits import PATIENCE, Other, Task, eventually


def found(kit, tenant=None):
    return [(each.kind, each.subject) for each in needs_attention(kit.runtime.admin.scoped(tenant))]


def test_a_queue_is_unserved_until_a_worker_takes_it(make_kit):
    kit = make_kit()
    assert found(kit) == []
    kit.jobs.for_tenant("a").enqueue(Task(), queue="mail")
    kit.jobs.pause_queue("mail")
    with kit.worker(queues=["default"]):
        assert found(kit) == found(kit, "a") == [("unserved_queue", "mail"), ("paused_queue", "mail")]
        assert found(kit, "b") == []
    with kit.worker():
        assert found(kit) == [("paused_queue", "mail")]


def test_a_name_that_no_worker_handles(make_kit):
    kit = make_kit(records=[Other])
    kit.jobs.enqueue(Task(), delay=30)
    kit.jobs.for_tenant("a").enqueue(Other())
    with kit.worker():
        eventually(lambda: kit.jobs.count(state="scheduled") == 2 and found(kit) == [("unknown_name", "Other")])
        assert found(kit, "b") == []


def test_a_job_that_runs_past_its_timeout(make_kit):
    release = threading.Event()
    kit = make_kit(lambda job, ctx: release.wait(PATIENCE), defaults={"timeout": 0.05})
    job_id = kit.jobs.enqueue(Task())
    with kit.worker():
        eventually(lambda: found(kit) == [("overdue_job", job_id)])
        release.set()


def test_scheduled_jobs_that_nobody_makes_due(make_kit):
    kit = make_kit()
    job_id = kit.jobs.enqueue(Task(), at=datetime.now(UTC) + timedelta(hours=1))
    assert found(kit) == []
    store = kit.runtime.store
    store.update([replace(job, run_at=job.run_at - 2 * 3600 * 10**6) for job in store.get([job_id])])
    assert found(kit) == [("late_jobs", job_id)]


def test_a_worker_whose_lease_ran_out(make_kit):
    kit = make_kit(lease=0.2)
    lease = kit.runtime.build_worker(WorkerSettings(name="gone")).lease
    lease.beat()
    eventually(lambda: found(kit) == [("silent_worker", lease.owner)])
    assert found(kit, "a") == []
