import asyncio
import contextvars
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import pytest

from jobkit_core import ConfigurationError, Filter, Recurring, Snooze, State, job, signals
from tests.support.kits import PATIENCE, Other, Task, fail, handler_for
from tests.support.stores import on_memory

HOOKS = ["on_creating", "on_created", "on_performing", "on_performed", "on_state_changing", "on_state_changed"]

user = contextvars.ContextVar("user", default=None)


def recording(calls, name, order=50):
    hooks = {hook: lambda self, event, hook=hook: calls.append((hook, name)) for hook in HOOKS}
    return type(name, (Filter,), {"order": order, **hooks})


@pytest.mark.parametrize("through_worker", [False, True])
def test_hooks_run_ascending_on_the_way_in_and_descending_on_the_way_out(make_kit, through_worker):
    calls = []

    @job(filters=[recording(calls, "own"), recording(calls, "first", 1)()])
    @dataclass
    class Filtered:
        pass

    filters = [recording(calls, "last", 100), recording(calls, "global")()]
    kit = make_kit(handlers=[handler_for(Filtered, lambda job, ctx: calls.append("handle"))], filters=filters)
    kit.jobs.enqueue(Filtered())
    kit.worker().run(burst=True) if through_worker else kit.drain()

    def way(hook):
        names = ["first", "global", "own", "last"]
        return [(hook, name) for name in (names if hook.endswith("ing") else names[::-1])]

    assert calls == [
        *way("on_creating"),
        *way("on_created"),
        *way("on_state_changed"),
        *way("on_performing"),
        "handle",
        *way("on_performed"),
        *way("on_state_changing"),
        *way("on_state_changed"),
    ]


@on_memory
def test_on_creating_changes_or_refuses_the_job_on_every_way_in(make_kit):
    class Stamp(Filter):
        def on_creating(self, event):
            if event.record == Task("refused"):
                raise PermissionError
            event.headers["user"] = user.get()
            event.queue, event.priority, event.tenant = "stamped", 7, "acme"

    kit = make_kit(filters=[Stamp], recurring=[Recurring("daily", Task(), cron="@daily")])

    def enqueue():
        user.set("ada")
        kit.jobs.enqueue(Task())
        asyncio.run(kit.async_jobs.enqueue_many([Task()] * 200))
        kit.jobs.trigger_recurring("daily")
        with kit.jobs.batch() as batch:
            batch.enqueue(Task())
        with pytest.raises(PermissionError):
            kit.jobs.enqueue_many([Task(), Task("refused")])

    contextvars.copy_context().run(enqueue)
    found = [(each.headers, each.queue, each.priority, each.tenant) for each in kit.jobs.find(limit=None)]
    assert found == [({"user": "ada"}, "stamped", 7, "acme")] * 204


@on_memory
@pytest.mark.parametrize("async_handler", [False, True])
@pytest.mark.parametrize("async_filter", [False, True])
def test_the_perform_hooks_share_the_handlers_context_variables(make_kit, async_handler, async_filter):
    seen = []

    class SignIn(Filter):
        def on_performing(self, event):
            self.token = user.set(event.headers["user"])

        def on_performed(self, event):
            seen.append((event.result, user.get()))
            user.reset(self.token)

    class AsyncSignIn(SignIn):
        async def on_performing(self, event):
            await asyncio.sleep(0)
            super().on_performing(event)

        async def on_performed(self, event):
            super().on_performed(event)

    def run(job, ctx):
        assert async_handler or not threading.current_thread().name.endswith("loop")
        return user.set("changed").old_value

    async def run_async(job, ctx):
        return run(job, ctx)

    kit = make_kit(run_async if async_handler else run, filters=[AsyncSignIn if async_filter else SignIn])
    kit.jobs.enqueue(Task(), headers={"user": "ada"})
    kit.drain()
    assert seen == [("ada", "changed")]


@on_memory
@pytest.mark.parametrize(("action", "state"), [("skip", "succeeded"), ("raise", "scheduled")])
def test_on_performing_may_skip_or_fail_the_attempt(make_kit, action, state):
    calls = []

    class Gate(recording(calls, "gate")):
        def on_performing(self, event):
            event.skip() if action == "skip" else fail(event.record, event.ctx)

    filters = [recording(calls, "outer", 1), Gate, recording(calls, "inner", 99)]
    kit = make_kit(lambda job, ctx: calls.append(("handle", "handler")), filters=filters)
    job_id = kit.jobs.enqueue(Task())
    kit.drain(raise_errors=False)
    assert [name for hook, name in calls if "perform" in hook or hook == "handle"] == ["outer", "gate", "outer"]
    assert kit.jobs.get(job_id).state == state


@on_memory
def test_on_performed_may_handle_an_error_or_raise_one(make_kit):
    class Judge(Filter):
        def on_performed(self, event):
            if event.error is None:
                raise ValueError(f"bad result {event.result}")
            event.handled = isinstance(event.error, RuntimeError)

    kit = make_kit(handlers=[handler_for(Task, fail), handler_for(Other, lambda job, ctx: 7)], filters=[Judge])
    handled, raised = kit.jobs.enqueue(Task()), kit.jobs.enqueue(Other())
    with pytest.raises(ValueError, match="bad result 7"):
        kit.drain()
    assert [(each.state, each.error is None) for each in map(kit.jobs.get, (handled, raised))] == [
        ("succeeded", True),
        ("scheduled", False),
    ]


@on_memory
@pytest.mark.parametrize(
    ("state", "delay", "expected"),
    [("failed", None, ("failed", 0)), (State.SCHEDULED, 7200, ("scheduled", 2)), ("processing", 0, ("scheduled", 1))],
)
def test_on_state_changing_replaces_the_next_state(make_kit, state, delay, expected):
    seen = []

    class Decide(Filter):
        def on_state_changing(self, event):
            seen.append((event.state, event.delay, str(event.error)))
            event.state, event.delay = state, delay

    kit = make_kit(fail, filters=[Decide], defaults={"retry_delays": [3600]})
    job_id = kit.jobs.enqueue(Task())
    kit.drain(raise_errors=False)
    info = kit.jobs.get(job_id)
    assert seen == [("scheduled", 3600, "task broke")]
    assert (info.state, round((info.run_at - info.created_at).total_seconds() / 3600)) == expected


def test_on_state_changed_follows_a_job_through_every_state(make_kit):
    seen = []

    class Follow(Filter):
        def on_state_changed(self, event):
            assert kit.jobs.get(event.id).state == event.state
            if event.record == Task("child"):
                seen.append((event.old_state, event.state))

    kit = make_kit(lambda job, ctx: job.name == "child" and fail(job, ctx), filters=[Follow()])
    child = kit.jobs.enqueue(Task("child"), after=kit.jobs.enqueue(Task()))
    kit.drain(raise_errors=False)
    kit.jobs.cancel(child)
    way = ["awaiting", "enqueued", "processing", "scheduled", "cancelled"]
    assert seen == list(pairwise(way))


@on_memory
def test_an_observer_that_raises_is_logged_and_changes_nothing(make_kit, caplog):
    calls = []

    class Broken(Filter):
        def on_created(self, event):
            raise RuntimeError

        on_state_changed = on_created

    def broken(sender, job):
        raise SystemExit

    kit = make_kit(filters=[Broken, recording(calls, "outer", 1)])
    with signals.job_succeeded.connected_to(broken), kit.worker():
        for _ in range(2):
            assert kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE).attempts == 1
    assert (calls.count(("on_state_changed", "outer")), len(caplog.records)) == (4, 8)


@on_memory
def test_only_the_perform_hooks_may_be_async(make_kit):
    class Late(Filter):
        async def on_created(self, event): ...

    with pytest.raises(ConfigurationError, match="on_created must be a plain def"):
        make_kit(filters=[Late])


def test_signals_tell_each_step_once(make_kit):
    def run(job, ctx):
        if not ctx.snoozes:
            raise Snooze(0)
        return job.name == "good" or fail(job, ctx)

    kit, heard = make_kit(run, defaults={"retries": 1, "retry_delays": [0]}), {}
    names = ["job_enqueued", "job_started", "job_succeeded", "job_retrying", "job_failed", "job_cancelled"]
    with ExitStack() as stack:
        for name in [*names, "worker_started", "worker_stopped"]:

            def hear(sender, job=None, worker=None, name=name):
                heard.setdefault(job.args["name"] if job else worker.name, []).append(name.partition("_")[2])

            stack.enter_context(getattr(signals, name).connected_to(hear, kit))
        kit.jobs.enqueue_many([Task("good"), Task("bad")])
        kit.jobs.cancel(kit.jobs.enqueue(Task("unwanted")))
        kit.worker(name="main").run(burst=True)
    assert {name: sorted(steps) for name, steps in heard.items()} == {
        "good": ["enqueued", "started", "started", "succeeded"],
        "bad": ["enqueued", "failed", "retrying", "started", "started", "started"],
        "unwanted": ["cancelled", "enqueued"],
        "main": ["started", "stopped"],
    }
