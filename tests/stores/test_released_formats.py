"""Every later release must open these stores, and finish their jobs."""

import pytest

from jobkit_core import State
from tests.support import snapshot_features, snapshots
from tests.support.kits import PATIENCE, Task
from tests.support.snapshot_features import LATER, Page
from tests.support.stores import only_on


@pytest.mark.parametrize("format", snapshots.recorded_formats())
@only_on(*snapshots.KINDS)
def test_a_recorded_store_opens_and_its_jobs_finish(make_kit, url, format):
    snapshots.load(format, url)
    kit = make_kit(snapshots.run, defaults=snapshots.DEFAULTS, keep_succeeded=None, lease=2, store_timeout=100)
    jobs = kit.jobs
    named = {job.args["name"]: job for job in jobs.find(name="Task")}
    assert {name: job.state for name, job in named.items()} == {state: state for state in State}
    assert (named["succeeded"].result, named["failed"].error.message) == ("succeeded \U0001f600", "It broke")
    assert jobs.enqueue(Task(), idempotency_key="once") == named["succeeded"].id
    assert jobs.enqueue(Task(), unique_key="later") == named["scheduled"].id
    assert (jobs.count(), jobs.for_tenant("acme").count()) == (9, 3)
    assert [(each.id, each.paused) for each in jobs.list_recurring()] == [("nightly", True)]
    assert [queue.name for queue in jobs.queues() if queue.paused] == ["paused"]
    assert [each.id for each in jobs.for_tenant("acme").list_recurring()] == []
    assert list(kit.runtime.store.causes().values()) == [1]

    jobs.resume_queue("paused")
    assert all(jobs.retry(named[state].id) for state in ("failed", "cancelled", "scheduled"))
    with kit.worker():
        assert {jobs.wait(job.id, 2 * PATIENCE).state for job in jobs.find()} == {"succeeded"}


@pytest.mark.parametrize("format", snapshots.recorded_formats()[1:])
@only_on(*snapshots.KINDS)
def test_recorded_steps_lines_limits_and_keys_carry_on(make_kit, url, format):
    snapshots.load(format, url, snapshots.FEATURES)
    ran = []
    kit = make_kit(handlers=snapshot_features.handlers(ran), store_timeout=100)
    jobs, acme = kit.jobs, kit.jobs.for_tenant("acme")
    named = {job.args["name"]: job for job in jobs.find() if "name" in job.args}
    waits = {name: job.waiting_for.kind for name, job in named.items() if job.waiting_for}
    flows = {"asleep": "time", "calling": "children", "receiving": "message"}
    assert waits == flows | {"a 2": "order", "a 3": "order", "blocked": "limit", "debounced": "time"}
    limits = {each.name: (each.key, each.n, each.waiting, each.held_by) for each in jobs.limits() if each.waiting}
    assert limits == {"hooks": ("a", 1, 2, named["a 1"].id), "exports": ("blocked", 0, 1, None)}
    assert [(each.id, each.paused) for each in acme.list_recurring()] == [("friday", True)]
    assert jobs.enqueue(Page("other"), unique_key="held") == named["keyed"].id
    assert jobs.enqueue(Page("latest"), debounce=LATER) == named["debounced"].id

    acme.send(named["receiving"].id, "awaited", 2)
    jobs.resume_queue("children")
    jobs.set_limit("exports", None, key="blocked")
    assert all(jobs.retry(named[name].id) for name in ("asleep", "a 1", "debounced"))
    kit.drain()
    assert sorted(ran) == ["a 1", "a 2", "a 3", "blocked", "keyed", "latest", "one", "two"]
    assert [name for name in ran if name.startswith("a ")] == ["a 1", "a 2", "a 3"]
    results = {"asleep": None, "calling": ["one", "two"], "receiving": [1, 2, 3]}
    assert {name: acme.get(named[name].id).result for name in flows} == {
        name: ["whole \U0001f600", result] for name, result in results.items()
    }
