"""Why a job is not running, and the pages that its reasons link to: limits, lines and tenants."""

import logging
import threading
from dataclasses import dataclass

import pytest

from jobkit_core import Access, Concurrency, InOrder, Rate, job
from jobkit_core.dashboard.pages import limits
from jobkit_core.testing import Clock
from tests.dashboard.conftest import on_every_store, on_one_host, run
from tests.support.kits import PATIENCE, Task, eventually, handler_for, states

pytestmark = on_one_host


@job(limits=[Concurrency(1, key="tenant", name="exports")])
@dataclass
class Export:
    name: str = "export"


@job(limits=[InOrder(name="ledger")])
@dataclass
class Posting:
    name: str = "posting"


def reasons(browser, job_id):
    found = browser.get(f"/jobs/{job_id}").part("waiting").all("li")
    return {each["data-key"]: [link["href"] for link in each.all("a")] for each in found}


def test_each_unfinished_job_says_what_it_waits_for(mount):
    kit, browser = mount(defaults={"retries": 1})
    retrying, delayed = kit.jobs.enqueue(Task("KeyError: x")), kit.jobs.enqueue(Task(), delay=3600)
    done = kit.jobs.enqueue(Task())
    child = kit.jobs.enqueue(Task(), after=[done, delayed])
    kit.drain(raise_errors=False)
    kit.jobs.pause_queue("held")
    with kit.jobs.batch() as batch:
        paused, unserved = batch.enqueue(Task(), queue="held"), batch.enqueue(Task(), queue="far")
    with kit.worker(queues=["default", "held"]):
        assert [reasons(browser, each) for each in (retrying, delayed, child, batch.id, paused, unserved)] == [
            {"retry": []},
            {"time": []},
            {"parents": [f"/ops/jobs/{delayed}"]},
            {"children": [f"/ops/jobs?batch={batch.id}"]},
            {"paused_queue": ["/ops/queues#queue-held"]},
            {"no_worker": ["/ops/workers"]},
        ]
    assert not browser.get(f"/jobs/{done}").all(id="waiting")


@on_every_store
def test_a_limit_shows_its_use_and_backlog_and_can_be_changed(mount, url, viewer, caplog):
    release = threading.Event()
    kit, browser = mount(url=url, handlers=[handler_for(Export, lambda job, ctx: release.wait(PATIENCE))])
    *_, last = kit.jobs.for_tenant("acme").enqueue_many([Export()] * 3)
    caplog.set_level(logging.INFO, "jobkit.audit")
    with kit.worker():
        eventually(lambda: "1 of 1 2" in "".join(browser.get("/limits").rows))
        assert browser.get("/tenants").rows[0].startswith("acme in default 0 2 ")
        waiting = next(each.id for each in kit.jobs.find() if each.waiting_for)
        page = browser.get(f"/jobs/{waiting}").follow("The limit")
        page = page.press("Set", within="limit-exports-acme", typed={"n": "3"})
        assert page.notice == "Set exports for acme to 3." and "the code says 1" in page.text
        assert caplog.records[-1].audit["subject"] == {"name": "exports", "key": "acme", "n": 3}
        eventually(lambda: kit.jobs.count(state="processing") == 3)
        page.press("Reset", within="limit-exports-acme")
        assert {each.n for each in kit.jobs.limits()} == {1}
        viewer.access = Access(tenant="globex")
        assert "acme" not in browser.get("/limits").text + browser.get("/tenants").text
        release.set()
        kit.jobs.wait(last, PATIENCE)


def test_a_limit_of_zero_is_reported_and_a_bad_number_is_refused(mount, viewer):
    kit, browser = mount(handlers=[handler_for(Export)])
    page = browser.get("/limits")
    assert [page.press("Set", typed={"n": n}).status for n in ("", "-1", "1.5", "x")] == [400] * 4
    page.press("Set", typed={"n": "0"})
    assert "The limit 'exports' is set to 0" in browser.get("/").part("attention").text
    kit.jobs.set_limit("exports", None), kit.jobs.set_limit("exports", 0, key="acme")
    for tenant, is_told in [("acme", True), ("globex", False)]:
        viewer.access = Access(tenant=tenant)
        assert ("set to 0" in browser.get("/").text) == is_told and not browser.get("/limits").buttons


def test_a_line_that_a_failed_job_holds_is_reported_and_can_be_freed(mount, url):
    kit, browser = mount(url=url, handlers=[handler_for(Posting, run)])
    failed, behind = kit.jobs.enqueue(Posting("KeyError: x")), kit.jobs.enqueue(Posting())
    kit.drain(raise_errors=False)
    assert browser.get("/").part("attention").all("a", href=f"/ops/jobs/{failed}")
    assert "1 job behind it" in browser.get("/limits").part("held").text
    assert "each holds a line" in browser.get("/failures").text
    browser.get(f"/jobs/{behind}").follow("The job ahead").press("Cancel")
    kit.drain()
    assert states(kit.jobs, failed, behind) == ["cancelled", "succeeded"] and not browser.get("/limits").all(id="held")


def test_tenants_are_ranked_by_backlog_with_their_oldest_wait(mount):
    kit, browser = mount()
    clock = Clock(kit)
    oldest = kit.jobs.for_tenant("small").enqueue(Task())
    clock.advance(3000)
    for queue in ("default", "mail"):
        kit.jobs.for_tenant("large").enqueue_many([Task()] * 2, queue=queue)
    clock.advance(600)
    page = browser.get("/tenants")
    assert page.rows == ["large in default, mail 4 0 10m", "small in default 1 0 1h"]
    assert page.follow("small").job_ids == [oldest]


def test_backlogs_that_were_not_counted_to_their_end_say_so(mount, monkeypatch):
    monkeypatch.setattr(limits, "_QUICK", limits._QUICK._replace(jobs=120))
    kit, browser = mount(handlers=[handler_for(Export)])
    kit.jobs.set_limit("exports", 0)
    kit.jobs.for_tenant("a").enqueue_many([Export()] * 130)
    kit.drain()
    for page in map(browser.get, ("/limits", "/tenants")):
        assert " 120+ " in page.rows[-1] and " 130 " in page.follow("Count for longer").rows[-1]


@job(limits=[Rate(1, per=3600, key="tenant", name="api")])
@dataclass
class Call:
    name: str = "call"


@pytest.fixture
def among_many_keys(mount, monkeypatch):
    """Forty tenants have used their rate, and a page reads three keys."""
    monkeypatch.setattr(limits, "_QUICK", limits._QUICK._replace(keys=3))
    kit, browser = mount(handlers=[handler_for(Call)])
    for tenant in range(40):
        kit.jobs.for_tenant(f"t{tenant}").enqueue(Call())
    kit.drain()
    return kit, browser


def test_of_too_many_keys_those_in_which_jobs_wait_are_shown(among_many_keys):
    kit, browser = among_many_keys
    for tenant in ("t7", "t8"):
        kit.jobs.for_tenant(tenant).enqueue(Call())
    kit.drain()
    page = browser.get("/limits")
    assert [row.split()[1] for row in page.rows[1:3]] == ["t7", "t8"]
    assert "Not everything was counted" in page.text


def test_a_blocked_job_links_to_its_own_key_among_too_many(among_many_keys):
    kit, browser = among_many_keys
    blocked = {f"t{tenant}": kit.jobs.for_tenant(f"t{tenant}").enqueue(Call()) for tenant in range(5)}
    kit.drain()
    for tenant, job_id in blocked.items():
        (row,) = browser.get(f"/jobs/{job_id}").follow("The limit").rows
        assert row.startswith(f"api {tenant} Rate, in any 1h 1 of 1 1 ")
