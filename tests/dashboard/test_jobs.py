import logging
import threading
from dataclasses import replace

import pytest

from jobkit_core import Access
from jobkit_core.admin import scan
from jobkit_core.dashboard.pages import bulk, jobs
from jobkit_core.model.ids import new_ids
from tests.dashboard.conftest import on_every_store, on_one_host
from tests.support.kits import PATIENCE, Other, Task, eventually, states
from tests.support.stores import only_on


@on_one_host
@on_every_store
def test_search_and_grouped_retry_on_every_store(mount, url):
    kit, browser = mount(url=url)
    key = kit.jobs.enqueue(Task("KeyError: Invoice 7"), queue="mail", correlation_id="req-1")
    value = kit.jobs.enqueue(Task("ValueError: not a KeyError"))
    other = kit.jobs.for_tenant("a").enqueue(Other("KeyError: 100%"))
    fine = kit.jobs.enqueue(Task("fine"))
    kit.drain(raise_errors=False)
    for search, expected in [
        ({}, [fine, other, value, key]),
        ({"state": " FAILED "}, [other, value, key]),
        ({"q": " invoice 7 "}, [key]),
        ({"q": "0%"}, [other]),
        ({"q": "traceback"}, [other, value, key]),
        ({"name": "other"}, [other]),
        ({"queue": "mail"}, [key]),
        ({"correlation_id": "req-1"}, [key]),
        ({"error_type": "KeyError"}, [other, key]),
        ({"q": "fine", "state": "failed"}, []),
    ]:
        assert browser.get("/jobs", **search).job_ids == expected, search
    assert browser.get("/jobs", q=f" {key.upper()} ").response.url.path == f"/ops/jobs/{key}"
    for typed, expected in [("req-1", [key]), ("OTHER", [other])]:
        assert browser.get("/jobs", q=typed).follow("Did you mean").job_ids == expected
    groups = browser.get("/failures")
    assert sorted(row.split()[:3] for row in groups.rows) == [
        ["1", "Other", "KeyError"],
        ["1", "Task", "KeyError"],
        ["1", "Task", "ValueError"],
    ]
    groups.press("Retry all", within="group-Task%20KeyError").press("Retry 1 job")
    assert states(kit.jobs, key, value, other) == ["enqueued", "failed", "failed"]


@on_one_host
@on_every_store
def test_a_tenants_pages_on_every_store(mount, url, viewer):
    kit, browser = mount(url=url)
    for tenant in ("a", "a ", "A"):
        with kit.jobs.for_tenant(tenant).batch(f"of {tenant!r}") as batch:
            batch.enqueue(Task("KeyError: x"), correlation_id="shared")
            batch.enqueue(Task(), queue="held")
    kit.jobs.pause_queue("held")
    kit.drain(raise_errors=False)
    viewer.access = Access(tenant="a")
    counts = "Enqueued 1 Processing 0 Scheduled 0 Retries 0 Awaiting 1 Succeeded 0 Failed 1 Cancelled 0"
    assert browser.get("/").part("counts").text == counts
    for path in ("/failures", "/queues", "/batches", "/types", "/jobs?correlation_id=shared", "/jobs?q=keyerror"):
        assert len(browser.get(path).rows) == 1, path
    assert len(browser.get("/batches").follow("Members").job_ids) == 2


def test_the_retries_view_leaves_out_jobs_that_only_wait(mount):
    kit, browser = mount(defaults={"retries": 1})
    retrying, waiting = kit.jobs.enqueue(Task("KeyError: x")), kit.jobs.enqueue(Task(), delay=60)
    kit.drain(raise_errors=False)
    page = browser.get("/jobs").follow("Retries 1")
    assert page.job_ids == [retrying]
    page.press("Run all now").press("Run 1 job now")
    assert states(kit.jobs, retrying, waiting) == ["enqueued", "scheduled"]


def test_pages_of_a_list_hold_each_job_once(mount):
    kit, browser = mount()
    ids = kit.jobs.enqueue_many([Task()] * 100)[::-1]
    first = browser.get("/jobs", state="enqueued")
    second = first.follow("Older")
    assert (first.job_ids, second.job_ids) == (ids[:50], ids[50:])
    assert "100 match" in second.text and not second.all("a", rel="next")


def test_a_search_that_runs_out_of_time_says_how_far_it_looked_and_goes_on(mount, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK", 10)
    monkeypatch.setattr(jobs, "SEARCH_SECONDS", 0)
    kit, browser = mount()
    ids = kit.jobs.enqueue_many(Task("hay" if n % 20 else "needle") for n in range(60))
    page = browser.get("/jobs", q="needle")
    assert "No match so far" in page.text and "Looked through" in page.text
    found = []
    while page.all("a", rel="next"):
        page = page.follow("Keep looking")
        found += page.job_ids
    assert found == ids[::20][::-1]


@on_one_host
def test_a_short_queue_lists_its_jobs_at_once_behind_a_newer_backlog(mount, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK", 10)
    monkeypatch.setattr(jobs, "LIST_SECONDS", 0)
    kit, browser = mount()
    ids = kit.jobs.enqueue_many([Task()] * 3, queue="mail")
    kit.jobs.enqueue_many([Task()] * 60)
    assert browser.get("/queues").follow("mail").job_ids == ids[::-1]


@on_one_host
def test_a_count_that_runs_out_of_time_is_at_least_what_is_listed(mount, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK", 10)
    monkeypatch.setattr(jobs, "LIST_SECONDS", 0)
    kit, browser = mount()
    kit.jobs.enqueue_many([Task()] * 3, queue="mail")
    kit.jobs.enqueue_many([Task()] * 60)
    assert "3+ match" in browser.get("/jobs", queue="mail").follow("Keep looking").text


@on_one_host
@on_every_store
def test_every_cause_has_its_exact_count_and_the_newest_failure_is_the_last_to_fail(mount, url):
    kit, browser = mount(url=url, defaults={"retries": 10, "retry_delays": [0]})
    store, oldest = kit.runtime.store, kit.jobs.enqueue(Task("OSError: late"), delay=60)
    counts = {"KeyError": 700, "ValueError": 200, "OSError": 59}
    ids = [kit.jobs.enqueue(Task(f"{error}: x")) for error in counts]
    kit.drain(raise_errors=False)
    for job in store.get(ids):
        assert job.attempts == 11
        copies = counts[kit.jobs.get(job.id).error.type] - 1
        store.insert([replace(job, id=job_id) for job_id in new_ids(copies)])
    kit.drain(scheduled=True, raise_errors=False)
    groups = browser.get("/failures")
    assert [row.split()[:3:2] for row in groups.rows] == [["700", "KeyError"], ["200", "ValueError"], ["60", "OSError"]]
    first = groups.follow("Task OSError")
    assert browser.get("/").job_ids[0] == browser.get("/jobs", state="failed").job_ids[0] == first.job_ids[0] == oldest
    assert len({*first.job_ids, *first.follow("Older").job_ids}) == 60 and "60 matches" in first.text


@on_one_host
@pytest.mark.parametrize("lines", [200, 300], ids=["stored whole", "stored cut"])
def test_a_long_message_leaves_the_traceback_in_sight(mount, lines):
    kit, browser = mount()
    job_id = kit.jobs.enqueue(Task("OSError: " + "<p>Bad gateway</p>\n" * lines))
    kit.drain(raise_errors=False)
    error = browser.get(f"/jobs/{job_id}").part("error")
    assert len(error.all("pre")[0].text.partition("raise error(message)")[2]) in range(100, 300)
    assert error.all("p")[0].text.count("Bad gateway") >= 200
    assert "1 match " in browser.get("/jobs").text


@pytest.mark.parametrize(("label", "after"), [("Retry", "enqueued"), ("Delete", None)])
def test_ticked_jobs_change_only_after_the_confirmation(mount, label, after):
    kit, browser = mount()
    ids = kit.jobs.enqueue_many([Task("KeyError: x")] * 3)
    kit.drain(raise_errors=False)
    listed = browser.get("/jobs", state="failed")
    assert listed.press(label).notice == "Tick at least one job first."
    question = listed.press(label, tick=ids[:2])
    assert kit.jobs.count(state="failed") == 3
    done = question.press(f"{label} 2 jobs")
    assert done.job_ids == [ids[2]] and done.notice.endswith(" 2 jobs.")
    assert [job.state for job in kit.jobs.find()] == ["failed", *[after] * 2 * bool(after)]


def test_all_that_match_means_those_that_were_counted(mount):
    kit, browser = mount()
    late = kit.jobs.enqueue(Task("KeyError: x"), delay=60)
    kit.jobs.enqueue_many([Task("KeyError: x")] * 2)
    kit.drain(raise_errors=False)
    question = browser.get("/jobs", state="failed").press("Delete all")
    new = kit.jobs.enqueue(Task("KeyError: x"))
    kit.drain(scheduled=True, raise_errors=False)
    assert question.press("Delete 2 jobs").job_ids == [late, new]


def test_a_change_that_takes_too_long_asks_about_the_rest(mount, monkeypatch):
    monkeypatch.setattr(bulk, "_ACTING", 0)
    monkeypatch.setattr("jobkit_core.admin.service.PAGE", 3)
    kit, browser = mount()
    kit.jobs.enqueue_many([Task()] * 5)
    page = browser.get("/jobs").press("Cancel all").press("Cancel 5 jobs")
    assert "Cancelled 3 jobs." in page.text
    assert page.press("Cancel 2 jobs").notice == "Cancelled 2 jobs."


@on_one_host
@only_on("sqlite")
def test_forty_thousand_failures_are_searched_and_retried_in_one_action(mount, url, viewer):
    kit, browser = mount(url=url)
    store, viewer.access = kit.runtime.store, Access(actor="ops")
    kit.jobs.enqueue(Task("OSError: the mail server is down"))
    unrelated = kit.jobs.enqueue(Task("KeyError: x"))
    kit.drain(raise_errors=False)
    (failed,) = store.get([job.id for job in kit.jobs.find(text="mail server")])
    copies = [failed.copy() for _ in range(39_999)]
    for number, copy in enumerate(copies, 1):
        copy.id = f"{int(failed.id, 16) - (number << 80):032x}"
    store.insert(copies)
    done = browser.get("/jobs", state="failed", q="Mail Server").press("Retry all").press("Retry 40,000 jobs")
    assert done.notice == "Retried 40,000 jobs."
    assert (kit.jobs.count(state="enqueued"), states(kit.jobs, unrelated)) == (40_000, ["failed"])
    assert kit.jobs.get(copies[-1].id).history[-1].actor == "ops"


def test_a_job_shows_its_attempts_and_who_retried_it(mount, viewer):
    def run(job, ctx):
        logging.getLogger("app").warning("calling the bank, try %d", ctx.attempt)
        if ctx.attempt == 1:
            raise TimeoutError("the bank is slow")
        return {"receipt": 17}

    kit, browser = mount(run)
    viewer.access = Access(actor="ops")
    job_id = kit.jobs.enqueue(Task("pay"), headers={"locale": "sv"})
    kit.drain(raise_errors=False)
    page = browser.get("/").follow("Task")
    assert 'raise TimeoutError("the bank is slow")' in page.part("error").text
    assert (page.part("arguments").text, page.part("headers").text) == (
        'Arguments { "name": "pay" }',
        'Headers { "locale": "sv" }',
    )
    page.press("Retry")
    kit.drain()
    page = browser.get(f"/jobs/{job_id}")
    second, retried, first, created = (event.text for event in page.part("timeline").all("li"))
    assert second.startswith("Attempt 2 succeeded") and "try 2" in second and "on drain:" in second
    assert retried.startswith("Enqueued Retried by ops") and created.startswith("Enqueued")
    assert first.startswith("Attempt 1 failed") and "Traceback" in first and "try 1" in first
    assert '"receipt": 17' in page.part("result").text and not page.all(id="error")
    assert (page.press("Delete").notice, kit.jobs.count()) == ("Deleted 1 job.", 0)


def test_a_running_job_shows_its_progress_and_can_be_stopped(mount, viewer):
    release = threading.Event()

    def run(job, ctx):
        ctx.progress(40, "page 2 of 5")
        release.wait(PATIENCE)

    kit, browser = mount(run)
    viewer.access = Access(actor="ops")
    job_id = kit.jobs.enqueue(Task())
    with kit.worker(name="night", concurrency=3):
        eventually(lambda: kit.jobs.get(job_id).progress)
        workers = browser.get("/workers")
        assert workers.job_ids == [job_id] and "night:" in workers.text and "Slots in use 1 of 3" in workers.text
        viewer.access = Access(tenant="a")
        assert "night:" not in browser.get("/workers").text
        viewer.access = Access(actor="ops")
        page = workers.follow("Task")
        assert page.part("progress").text == "Progress 40% · page 2 of 5" and "Attempt 1 is running" in page.text
        assert browser.get("/jobs").press("Delete", tick=[job_id]).notice.startswith("Nothing was changed. A running")
        assert page.press("Cancel").notice == "Asked 1 running job to stop."
        release.set()
        kit.jobs.wait(job_id, PATIENCE)
    assert "Cancelled by ops" in browser.get(f"/jobs/{job_id}").part("timeline").text


def test_relatives_and_batches_link_to_each_other(mount):
    kit, browser = mount()
    with kit.jobs.batch("Import") as batch:
        member = batch.enqueue(Task("KeyError: x"))
        batch.enqueue(Task())
        batch.enqueue(Task(), delay=60)
    child = kit.jobs.enqueue(Other(), after=member)
    kit.drain(raise_errors=False)
    (row,) = browser.get("/batches").part("awaiting").rows
    assert row.startswith("Import") and "2 of 3 finished · 1 failed" in row
    listed = browser.get("/batches").follow("Import").follow("Failed members")
    assert listed.job_ids == [member]
    page = browser.get(f"/jobs/{member}")
    assert page.part("batch").all("a", href=f"/ops/jobs/{batch.id}")
    page = page.follow("Other")
    assert page.response.url.path.endswith(child) and "Retry that parent" in page.text
    assert page.part("parents").all("a", href=f"/ops/jobs/{member}")
