import time

from tests.support.kits import PATIENCE, Task, eventually
from tests.support.stores import on_memory


@on_memory
def test_claims_grow_although_each_is_slow(make_kit, monkeypatch):
    kit = make_kit()
    store, sizes = kit.runtime.store, []
    claim = store.claim

    def slow_claim(request):
        time.sleep(0.15)
        sizes.append(request.limit)
        return claim(request)

    monkeypatch.setattr(store, "claim", slow_claim)
    kit.jobs.enqueue_many([Task()] * 500)
    with kit.worker(concurrency=10):
        eventually(lambda: kit.jobs.count(state="succeeded") == 500)
    assert max(sizes) > 50


@on_memory
def test_a_claim_that_outlasts_the_lease_still_starts_its_jobs_while_heartbeats_go_on(make_kit, monkeypatch):
    kit = make_kit(lease=1)
    store = kit.runtime.store
    claim = store.claim
    monkeypatch.setattr(store, "claim", lambda request: time.sleep(1.1) or claim(request))
    with kit.worker():
        assert kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE).state == "succeeded"
