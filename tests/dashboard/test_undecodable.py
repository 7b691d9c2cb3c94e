"""`doctor` and the overview report stored arguments that the app's records no longer fit."""

import sys
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest

from jobkit_core import Access, JobKit, Recurring
from tests.cli.conftest import invoke
from tests.support.kits import Task
from tests.support.stores import on_durable_stores, only_on

on_sqlite = only_on("sqlite")

NewerTask = make_dataclass("Task", [("name", str), ("urgent", bool)])
OlderTask = make_dataclass("Task", [("name", int)])


@pytest.fixture
def doctor(url, closing, monkeypatch):
    """The findings about decoding of an app that has today's `Task`."""

    def findings(**options):
        kit = closing(JobKit(url=url, records=[Task], **options))
        monkeypatch.setitem(sys.modules, "app_under_test", SimpleNamespace(kit=kit, __name__="app_under_test"))
        checks = invoke("-A", "app_under_test:kit", "doctor", "--json", code=1)["checks"]
        return {each["topic"]: each["message"] for each in checks if each["topic"].startswith("undecodable")}

    return findings


@on_durable_stores
def test_doctor_finds_waiting_jobs_behind_many_sound_ones_and_paused_schedules(make_kit, doctor):
    make_kit().jobs.enqueue_many([Task()] * 150)
    other = make_kit(handlers=[], records=[NewerTask]).jobs
    record = NewerTask("x", urgent=True)
    other.enqueue(record, after=other.enqueue(record))
    other.enqueue(record, delay=30)
    other.enqueue(record, delay=30 * 86_400)
    other.cancel(other.enqueue(record))
    other.add_recurring(Recurring("nightly", record, cron="@yearly"))
    other.pause_recurring("nightly")
    found = doctor()
    assert "4 waiting jobs named 'Task'. Task.urgent" in found["undecodable_jobs"]
    assert "schedule 'nightly'. Task.urgent" in found["undecodable_schedules"]


@on_sqlite
def test_a_declared_schedule_that_the_next_worker_replaces_is_not_reported(make_kit, doctor):
    old = make_kit(handlers=[], records=[OlderTask], recurring=[Recurring("nightly", OlderTask(1), cron="@yearly")])
    old.jobs.trigger_recurring("nightly")
    assert doctor(recurring=[Recurring("nightly", Task(), cron="@yearly")]).keys() == {"undecodable_jobs"}


@on_sqlite
def test_whatever_a_serializer_raises_is_reported(make_kit, doctor):
    make_kit().jobs.enqueue(Task())
    serializer = SimpleNamespace(dumps=repr, loads=lambda cls, text: {}["key 2"])
    assert doctor(serializer=serializer)["undecodable_jobs"].endswith("KeyError: 'key 2'")


@on_sqlite
def test_the_overview_reports_them_to_their_own_tenant(mount, make_kit, url, viewer):
    acme = make_kit(handlers=[], records=[OlderTask]).jobs.for_tenant("acme")
    job_id = acme.enqueue(OlderTask(1), delay=86_400)
    acme.add_recurring(Recurring("nightly", OlderTask(1), cron="@yearly"))
    _, browser = mount(url=url)
    for viewer.access in (True, Access(tenant="acme")):
        attention = browser.get("/").part("attention")
        assert "cannot decode 1 waiting job" in attention.text and "the schedule 'nightly'" in attention.text
        assert attention.all("a", href=f"/ops/jobs/{job_id}")
    viewer.access = Access(tenant="globex")
    assert not browser.get("/").all(id="attention")
