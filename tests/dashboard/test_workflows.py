"""A job's steps, its graph of relatives, and the messages that it waits for."""

import logging
import re

import pytest

from jobkit_core import Access
from tests.dashboard.conftest import on_one_host
from tests.support.kits import Other, Task, handler_for

pytestmark = on_one_host


def test_the_graph_has_a_node_for_each_state_of_many_children(mount):
    kit, browser = mount()
    parent = kit.jobs.enqueue(Task(), delay=60)
    children = kit.jobs.enqueue_many([Other()] * 10_000, after=parent)
    kit.jobs.cancel(children[0])
    page = browser.get(f"/jobs/{parent}")
    nodes = page.part("workflow").all("a")
    assert [(node.text, node["class"].split()[1]) for node in nodes] == [
        ("9,999 jobs Awaiting", "awaiting"),
        ("1 job Cancelled", "cancelled"),
    ]
    assert len(page.part("workflow").all("path")) == 2 and browser.open(nodes[1]["href"]).job_ids == children[:1]


def test_a_finished_batch_stays_live_until_its_continuation_has_finished(mount):
    kit, browser = mount()
    with kit.jobs.batch() as batch:
        batch.enqueue(Task())
    kit.jobs.enqueue(Other(), after=batch.id, delay=60)
    for scheduled in (False, True):
        kit.drain(scheduled=scheduled)
        assert ("data-live" in browser.get(f"/jobs/{batch.id}").all("body")[0].attributes) != scheduled


def test_steps_show_their_results_take_a_message_and_are_retried_from_one(mount, url, viewer, caplog):
    ran = []

    def workflow(job, ctx):
        ctx.steps.run("extract", lambda: ran.append("extract") or {"pages": 2})
        ctx.steps.call("embed", [Other(), Other()])
        approval = ctx.steps.receive("approval")
        ctx.steps.run("publish", lambda: ran.append(approval))
        assert ran.count(approval) == 2, "The index is away."

    kit, browser = mount(url=url, handlers=[handler_for(Task, workflow), handler_for(Other)])
    job_id = kit.jobs.for_tenant("a").enqueue(Task())
    kit.drain()
    viewer.access = Access(actor="ops", tenant="a", can_enqueue=True)
    page = browser.get(f"/jobs/{job_id}")
    extract, embed, approval = (each.text for each in page.part("steps").all("li"))
    assert "pages=2" in extract and "2 child jobs" in embed and "so far" in approval
    assert page.follow("Other").part("caller").all("a", href=f"/ops/jobs/{job_id}")

    form = page.follow("Send it")
    assert "not JSON" in form.press("Send", typed={"payload": "yes"}).part("field-payload").text
    caplog.set_level(logging.INFO, "jobkit.audit")
    assert form.press("Send", typed={"payload": '"yes"'}).notice == "Sent a message on approval."
    assert caplog.records[0].audit["subject"] == {"job": job_id, "topic": "approval"}
    kit.drain(raise_errors=False)

    page = browser.get(f"/jobs/{job_id}").press("Retry from here", typed={"from_step": "publish"})
    kit.drain()
    assert page.notice == "Retried from publish." and ran == ["extract", "yes", "yes"]


def test_a_message_needs_can_enqueue_and_the_viewers_own_job(mount, viewer):
    kit, browser = mount()
    ours, theirs = (kit.jobs.for_tenant(tenant).enqueue(Task()) for tenant in "ab")
    viewer.access = Access(tenant="a", can_enqueue=True)
    action, fields = browser.get(f"/jobs/{ours}/message", topic="x").form("Send")
    assert browser.post(action.replace(ours, theirs), fields).status == 404
    viewer.access = Access(tenant="a")
    assert browser.post(action, fields).status == 403


def test_a_long_list_of_steps_comes_in_pages(mount):
    kit, browser = mount(lambda job, ctx: [ctx.steps.run(f"step {n}", int, n) for n in range(60)])
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    latest = browser.get(f"/jobs/{job_id}")
    pages = (latest.follow("Earlier steps"), latest)
    assert [each["data-key"] for page in pages for each in page.part("steps").all("li")] == [
        f"step {n}" for n in range(60)
    ]


@pytest.fixture
def caller(mount):
    """A job that waits for three delayed children."""
    calls = handler_for(Task, lambda job, ctx: ctx.steps.call("embed", [Other()] * 3, delay=3600))
    kit, browser = mount(handlers=[calls, handler_for(Other)])
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    return kit, browser, job_id


@pytest.mark.parametrize(
    ("filters", "called"), [({"name": "Task"}, "4 jobs"), ({"state": "awaiting"}, "3 jobs"), ({}, "")]
)
def test_a_cancel_counts_the_children_of_steps_and_their_batch_once(caller, monkeypatch, filters, called):
    monkeypatch.setattr("jobkit_core.admin.service.PAGE", 1)
    kit, browser, job_id = caller
    question = browser.get("/jobs", **filters).press("Cancel all")
    assert re.findall(r"That includes (.*?) that a step has called", question.text) == [called] * bool(called)
    assert question.press("Cancel 5 jobs").notice == "Cancelled 5 jobs."
    assert kit.jobs.count(state="cancelled") == 5
    kit.jobs.retry(job_id)
    kit.drain(scheduled=True)
    assert kit.jobs.count(state="succeeded") == 5


def test_a_delete_warns_of_the_children_of_steps_that_it_cancels(caller):
    kit, browser, job_id = caller
    assert "children of its steps are cancelled" in browser.get(f"/jobs/{job_id}").text
    question = browser.get("/jobs", name="Task").press("Delete all")
    assert "It also cancels 4 jobs" in question.text
    question.press("Delete 1 job")
    assert kit.jobs.count(state="cancelled") == 4
