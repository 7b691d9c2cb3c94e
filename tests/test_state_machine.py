"""Drives the public API on each store, beside a small model of what it should do."""

import itertools
from dataclasses import dataclass

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.kits import Task, fail

FINISHED = ("succeeded", "failed", "cancelled")
queues = st.sampled_from(["a", "b"])
keys = st.sampled_from([None, None, "x", "y"])


@dataclass
class Expected:
    state: str
    queue: str
    failures: int
    unique_key: str | None
    idempotency_key: str | None
    parent: str | None  # until it has succeeded
    blocked: bool = False
    attempts: int = 0
    tries_left: int = 2


class Model:
    def __init__(self):
        self.jobs = {}
        self.paused = set()

    def settle(self):
        for job in self.jobs.values():  # parents come before their children
            if job.unique_key and job.state in FINISHED:
                job.unique_key = None
            if job.parent and (job.state == "awaiting" or job.blocked):
                state = self.jobs[job.parent].state
                job.blocked = state in ("failed", "cancelled")
                job.state = state if job.blocked else "enqueued" if state == "succeeded" else "awaiting"
                job.parent = None if state == "succeeded" else job.parent
                job.unique_key = None if job.blocked else job.unique_key

    def drain(self, scheduled):
        attempts = 0
        while True:
            for job in self.jobs.values() if scheduled else ():
                job.state = "enqueued" if job.state == "scheduled" else job.state
            due = [job for job in self.jobs.values() if job.state == "enqueued" and job.queue not in self.paused]
            if not due:
                return attempts
            for job in due:
                attempts, job.attempts, job.tries_left = attempts + 1, job.attempts + 1, job.tries_left - 1
                job.state = "succeeded" if job.attempts > job.failures else "scheduled" if job.tries_left else "failed"
                job.unique_key = None
            self.settle()


class Machine(RuleBasedStateMachine):
    ids = Bundle("ids")

    def __init__(self, kit):
        super().__init__()
        self.kit, self.model = kit, Model()

    def teardown(self):
        self.kit.close()

    def _enqueue(self, queue, failures, state, parent=None, unique_key=None, idempotency_key=None, **options):
        job_id = self.kit.jobs.enqueue(
            Task(str(failures)),
            queue=queue,
            after=parent,
            unique_key=unique_key,
            idempotency_key=idempotency_key,
            **options,
        )
        holders = [
            held
            for held, job in self.model.jobs.items()
            if (unique_key and job.unique_key == unique_key)
            or (idempotency_key and job.idempotency_key == idempotency_key)
        ]
        assert job_id in holders if holders else job_id not in self.model.jobs
        self.model.jobs.setdefault(job_id, Expected(state, queue, failures, unique_key, idempotency_key, parent))
        return job_id

    @rule(target=ids, queue=queues, failures=st.integers(0, 3), later=st.booleans(), unique=keys, idempotent=keys)
    def enqueue(self, queue, failures, later, unique, idempotent):
        state = "scheduled" if later else "enqueued"
        return self._enqueue(queue, failures, state, None, unique, idempotent, delay=3600 * later)

    @rule(target=ids, parent=ids, queue=queues, failures=st.integers(0, 3), unique=keys)
    def follow(self, parent, queue, failures, unique):
        return self._enqueue(queue, failures, "awaiting", parent, unique) if parent in self.model.jobs else parent

    @rule(scheduled=st.booleans())
    def drain(self, scheduled):
        assert self.kit.drain(scheduled, raise_errors=False) == self.model.drain(scheduled)

    @rule(job_id=ids)
    def cancel(self, job_id):
        job = self.model.jobs.get(job_id)
        if changes := bool(job and job.state not in FINISHED):
            job.state = "cancelled"
        assert self.kit.jobs.cancel(job_id) == changes

    @rule(job_id=ids)
    def retry(self, job_id):
        job = self.model.jobs.get(job_id)
        if changes := bool(job and job.state in ("scheduled", "failed", "cancelled") and not job.blocked):
            job.tries_left = job.tries_left if job.state == "scheduled" else 2
            job.state = "awaiting" if job.parent else "enqueued"
        assert self.kit.jobs.retry(job_id) == changes

    @rule(job_id=ids)
    def delete_a_job_that_nothing_waits_for(self, job_id):
        if not any(job.parent == job_id for job in self.model.jobs.values()):
            assert self.kit.jobs.delete(job_id) == bool(self.model.jobs.pop(job_id, None))

    @rule(queue=queues, paused=st.booleans())
    def pause(self, queue, paused):
        (self.kit.jobs.pause_queue if paused else self.kit.jobs.resume_queue)(queue)
        (self.model.paused.add if paused else self.model.paused.discard)(queue)

    @invariant()
    def the_store_agrees_with_the_model(self):
        self.model.settle()
        found = [(job.id, job.state, job.attempts) for job in reversed(self.kit.jobs.find())]
        assert found == [(job_id, job.state, job.attempts) for job_id, job in self.model.jobs.items()]


def test_the_api_behaves_as_the_model_does(make_kit, url, caplog):
    caplog.set_level("CRITICAL", "jobkit")
    numbers = itertools.count()

    def run(job, ctx):
        return ctx.attempt > int(job.name) or fail(job, ctx)

    def new_machine():
        return Machine(make_kit(run, defaults={"retries": 1}, namespace=f"run{next(numbers)}"))

    examples = 100 if url == "memory://" else 2 if url.startswith("mongodb") else 12
    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(new_machine, settings=settings(max_examples=examples, stateful_step_count=40, **options))
