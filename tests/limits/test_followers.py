"""A worker prefetches the quick jobs of a line, and their order must hold however the job ahead of them ends."""

import random
import threading
from collections import defaultdict

import pytest

from jobkit_core import Abort, InOrder, Snooze
from jobkit_core.limits import lines
from jobkit_core.model import transitions
from jobkit_core.model.job import SUCCEEDED
from jobkit_core.stores import Order, Query
from jobkit_core.stores.suite import claim_of
from jobkit_core.worker import fetcher, followers
from tests.support.kits import PATIENCE, Task, eventually, step_clock
from tests.support.stores import on_durable_stores, on_memory

BY_KEY = {"limits": [InOrder(key=lambda job: job.name.split()[0])]}
LENGTH = 60


@pytest.fixture(autouse=True)
def _any_machine_is_quick(monkeypatch):
    monkeypatch.setattr(followers, "_QUICK", PATIENCE * 1_000_000)
    monkeypatch.setattr("jobkit_core.worker.prefetch._SHORTEST_WINDOW", 2.0)


class Line:
    """One line. The first job that has several prefetched behind it waits for `gate`. Its number is `stop`."""

    def __init__(self, make_kit, gate, then=lambda: None):
        self.ran, self.stopped, self.stop = [], threading.Event(), None

        def run(job, ctx):
            self.ran.append(number := int(job.name.split()[1]))
            if self.stop is None and self.processing() > 3:
                self.stop = number
                self.stopped.set()
                gate.wait(PATIENCE)
                then()

        self.kit = make_kit(run, defaults=BY_KEY, concurrency=1)
        self.ids = self.kit.jobs.enqueue_many(Task(f"a {number}") for number in range(LENGTH))

    def processing(self):
        return self.kit.jobs.count(state="processing")

    def wait_for_the_end(self):
        assert self.kit.jobs.wait(self.ids[-1], PATIENCE).state == "succeeded"


@pytest.fixture
def _never_stale(monkeypatch):
    monkeypatch.setattr(fetcher, "_HAND_BACK_AFTER", PATIENCE)


@on_durable_stores
def test_order_holds_on_two_workers_through_retries_and_snoozes(make_kit):
    chance, events = random.Random(7), defaultdict(list)
    names = [f"{key} {number}" for number in range(40) for key in "abcdef"]
    troubles = {name: chance.choice([RuntimeError("Not yet."), Snooze(0)]) for name in chance.sample(names, 12)}

    def run(job, ctx):
        key, number = job.name.split()
        events[key].append(int(number))
        if trouble := left.pop(job.name, None):
            raise trouble

    left = dict(troubles)
    one, other = (make_kit(run, defaults={**BY_KEY, "retry_delays": [0]}, concurrency=2) for _ in range(2))
    for tenant, keys in {"acme": "abc", "bolt": "def"}.items():
        one.jobs.for_tenant(tenant).enqueue_many(Task(name) for name in names if name[0] in keys)
    with one.worker(), other.worker():
        eventually(lambda: one.jobs.count(state="succeeded") == len(names))
    attempts = [name.split() for name in [*names, *troubles]]
    assert events == {key: sorted(int(number) for each, number in attempts if each == key) for key in "abcdef"}


@on_memory
def test_the_jobs_behind_a_slow_one_go_back_to_their_line(make_kit, gate, monkeypatch):
    monkeypatch.setattr(fetcher, "_HAND_BACK_AFTER", 0.25)  # of a window
    line = Line(make_kit, gate)
    with line.kit.worker():
        assert line.stopped.wait(PATIENCE)
        eventually(lambda: line.processing() == 1)
        assert line.kit.jobs.get(line.ids[line.stop + 1]).waiting_for.kind == "order"
        gate.set()
        line.wait_for_the_end()
    assert line.ran == [*range(LENGTH)]


@on_memory
@pytest.mark.usefixtures("_never_stale")
def test_a_failed_job_holds_the_jobs_that_were_prefetched_behind_it(make_kit, gate):
    def abort():
        raise Abort("No.")

    gate.set()
    line = Line(make_kit, gate, abort)
    with line.kit.worker():
        eventually(lambda: line.kit.jobs.count(state="failed") and not line.processing())
        assert [each.held_by for each in line.kit.jobs.limits()] == [line.ids[line.stop]]
        assert line.ran == [*range(line.stop + 1)]
        line.kit.jobs.retry(line.ids[line.stop])
        line.wait_for_the_end()
    assert line.ran == sorted([*range(LENGTH), line.stop])


@on_memory
@pytest.mark.usefixtures("_never_stale")
def test_a_stopping_worker_leaves_the_line_to_the_next(make_kit, gate):
    line = Line(make_kit, gate)
    worker = line.kit.worker()
    running = threading.Thread(target=worker.run)
    running.start()
    assert line.stopped.wait(PATIENCE)
    worker.stop()
    eventually(lambda: line.processing() == 1)
    gate.set()
    running.join()
    assert (line.processing(), line.ran) == (0, [*range(line.stop + 1)])
    line.kit.drain()
    assert line.ran == [*range(LENGTH)]


def test_jobs_that_all_have_the_turn_after_a_crash_run_in_order(make_kit):
    ran = []
    kit = make_kit(lambda job, ctx: ran.append(job.name), defaults=BY_KEY)
    names = [f"a {number}" for number in range(6)]
    kit.jobs.enqueue_many(map(Task, names))
    store = kit.runtime.store
    leader = claim_the_first(store)
    behind = lines.claim_followers(store, [leader], 4)[0][leader.id]
    assert len(behind) == 4
    assert not store.update([transitions.put_back(job, store.now()) for job in (leader, *behind)])
    assert (kit.drain(), ran) == (6, names)


def test_a_line_moves_on_though_a_late_success_passed_no_turn(make_kit, monkeypatch):
    kit = make_kit(defaults=BY_KEY)
    kit.jobs.enqueue_many([Task("a 1"), Task("a 2")])
    store = kit.runtime.store
    success = transitions.Outcome(SUCCEEDED, store.now())
    assert not store.update([transitions.conclude(claim_the_first(store), store.now(), success, is_followed=True)])
    step_clock(monkeypatch, kit, 11)
    assert kit.drain() == 1


def claim_the_first(store):
    first = store.find(Query(states=("enqueued",), order=Order.OLDEST), 1)[0]
    return store.claim(claim_of(first, limit=1, owner="gone", now=store.now()))[0]
