"""Random graphs of jobs and batches, under random failures, cancels and retries."""

import random
from contextlib import ExitStack

import pytest

from tests.support.kits import Task, eventually, fail
from tests.support.stores import on_memory

UNFINISHED = ["scheduled", "awaiting", "enqueued", "processing"]


class Graph:
    def __init__(self, jobs, seed):
        self.jobs = jobs
        self.random = random.Random(seed)
        self.conditions = {}  # id: [(parent, on)]
        self.members = {}
        self.cancelled = set()

    def grow(self, into=None, depth=0, inherited=()):
        pick = self.random
        options = {}
        if self.conditions and pick.random() < 0.7:
            parents = pick.sample(list(self.conditions), min(len(self.conditions), pick.randint(1, 3)))
            parents = [each for each in parents if each not in dict(inherited)]
            options = {"after": parents, "on": pick.choice(["succeeded", "succeeded", "failed", "finished"])}
        conditions = [*inherited, *((parent, options["on"]) for parent in options.get("after", ()))]
        if depth < 2 and pick.random() < 0.3:
            with (into or self.jobs).batch(**options) as batch:
                self.members[batch.id] = [self.grow(batch, depth + 1, conditions) for _ in range(pick.randint(0, 3))]
            job_id = batch.id
        else:
            job_id = (into or self.jobs).enqueue(Task(pick.choice(["good", "good", "flaky", "bad"])), **options)
        self.conditions[job_id] = conditions
        return job_id

    def meddle(self):
        job_id = self.random.choice(list(self.conditions))
        if self.random.random() < 0.6:
            self.jobs.retry(job_id)
        elif self.jobs.cancel(job_id):
            self._note_cancel(job_id)

    def _note_cancel(self, job_id):
        self.cancelled.add(job_id)
        for member in self.members.get(job_id, ()):
            self._note_cancel(member)

    def check(self):
        found = {each.id: each for each in self.jobs.find(limit=None)}
        assert found.keys() == self.conditions.keys()
        for job_id, info in found.items():
            assert info.state.finished
            starts = [entry.at for entry in info.history if entry.state == "processing"]
            for parent, on in self.conditions[job_id] if starts else ():
                wanted = ("succeeded", "failed", "cancelled") if on == "finished" else (on,)
                assert any(entry.state in wanted and entry.at <= starts[0] for entry in found[parent].history)
            all_met = all(on in ("finished", found[parent].state) for parent, on in self.conditions[job_id])
            if job_id in self.members:
                complete = all(found[member].state == "succeeded" for member in self.members[job_id])
                assert complete or info.state != "succeeded"
                assert info.state == "succeeded" or not (complete and all_met) or job_id in self.cancelled
            else:
                assert starts or not all_met or job_id in self.cancelled


def run(job, ctx):
    if job.name == "bad" or (job.name == "flaky" and ctx.attempt == 1):
        fail(job, ctx)


@pytest.fixture
def kit(make_kit, caplog):
    caplog.set_level("CRITICAL", "jobkit")
    return make_kit(run, defaults={"retries": 0})


@on_memory
@pytest.mark.parametrize("seed", range(60))
def test_step_by_step(kit, seed):
    graph = Graph(kit.jobs, seed)
    graph.grow()
    for _ in range(50):
        graph.random.choice([graph.grow, graph.meddle, graph.meddle, lambda: kit.drain(raise_errors=False)])()
    kit.drain(raise_errors=False)
    graph.check()


@pytest.mark.parametrize("seed", range(3))
def test_under_racing_workers(kit, seed):
    graph = Graph(kit.jobs, seed)
    graph.grow()
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(kit.worker())
        for _ in range(100):
            graph.random.choice([graph.grow, graph.meddle, graph.meddle])()
        eventually(lambda: kit.jobs.count(state=UNFINISHED) == 0)
    kit.drain(raise_errors=False)  # a last re-arming may have come after that count
    graph.check()
