import http.client
import logging
import os
import pty
import re
import sqlite3
import subprocess
import sys
from contextlib import closing as closed
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from flask import Flask

import jobkit_flask
from jobkit_core import Abort, JobKit, Recurring
from tests.support.apps.jobs import Quick
from tests.support.kits import Other, Task, eventually, handler_for, states
from tests.support.network import free_port
from tests.support.processes import ROOT
from tests.support.stores import on_durable_stores, only_on

on_sqlite = only_on("sqlite")
NO_JOB = "0" * 32
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[bold red]x[/nothing] :smile:"


def abort(job, ctx):
    logging.getLogger("app").warning("about %s", job.name)
    raise Abort(f"{job.name} broke")


@pytest.fixture
def kit(make_kit):
    return make_kit(abort, records=[Other])


def failed(kit, *names):
    ids = kit.jobs.enqueue_many(map(Task, names))
    kit.drain(raise_errors=False)
    return ids


@on_durable_stores
def test_jobs_are_listed_shown_retried_cancelled_and_deleted(kit, on_store):
    first, second = failed(kit, "first", "second")
    assert [each["id"] for each in on_store("jobs", "--state", " Failed ", "--json")] == [second, first]
    shown = on_store("show", f" {first.upper()} ")
    assert all(text in shown for text in ('{"name": "first"}', "Attempt 1 on", "about first", "Traceback"))
    assert on_store("retry", "--text", "FIRST broke") == "Retried 1 job.\n"
    assert states(kit.jobs, first, second) == ["enqueued", "failed"]
    assert "command line" in on_store("show", first, "--json")["history"][-1]["actor"]
    assert on_store("cancel", first, "--json") == {"matched": 1, "changed": 1}
    assert on_store("status", "--json")["counts"]["cancelled"] == 1
    assert (on_store("delete", "--all"), on_store("jobs")) == ("Deleted 2 jobs.\n", "No job matches.\n")


@on_sqlite
def test_a_list_says_how_to_go_on(kit, on_store):
    ids = kit.jobs.enqueue_many([Task()] * 3)
    kit.jobs.for_tenant("acme").enqueue(Other(), delay=600)
    assert f"--before {ids[1]}" in on_store("jobs", "--name", "Task", "--limit", 2)
    assert [each["id"] for each in on_store("jobs", "--before", ids[1], "--json")] == ids[:1]
    assert on_store("jobs", "--before", ids[1], "--count") == "1\n"
    assert len(on_store("jobs", "--all", "-n", 1, "--json")) == 4
    assert on_store("jobs", "--count", "--state", "enqueued,scheduled") == "4\n"
    assert re.search(r"scheduled +Other +default +0 .* due in 9m;", on_store("jobs", "--tenant", "acme"))


@on_sqlite
def test_an_action_touches_only_what_was_named(kit, on_store):
    broken, cancelled = failed(kit, "broken")[0], kit.jobs.enqueue(Task())
    kit.jobs.cancel(cancelled)
    later = kit.jobs.enqueue(Task(), delay=600)
    for wrong in (["cancel"], ["cancel", "--name", " "], ["cancel", "--state", ""], ["retry", broken, "--all"]):
        on_store(*wrong, code=2)
    assert NO_JOB in on_store("retry", broken, NO_JOB, code=1)
    assert f"Job {broken} is failed" in on_store("cancel", broken, code=1)
    assert on_store("cancel", cancelled) == "Cancelled 0 jobs of 1.\n"
    assert on_store("retry", "--all", "--dry-run", "--json") == {"matched": 1, "changed": 0}
    assert states(kit.jobs, broken, cancelled, later) == ["failed", "cancelled", "scheduled"]
    on_store("retry", "--name", "Task")
    assert states(kit.jobs, broken, cancelled, later) == ["enqueued", "cancelled", "scheduled"]


@on_sqlite
@pytest.mark.parametrize(("answer", "cancelled"), [("y", 2500), ("n", 0)])
def test_on_a_terminal_a_bulk_action_asks_and_shows_its_progress(kit, url, answer, cancelled):
    kit.jobs.enqueue_many([Task()] * 2500)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "jobkit_core", "--url", url, "cancel", "--all"]
    variables = {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        os.write(ours, f"{answer}\n".encode())
        screen = b""
        with suppress(OSError):  # how a terminal reports its end
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert (b"Cancel 2,500 jobs?" in screen, b"2500/2500" in screen) == (True, bool(cancelled))
    assert kit.jobs.count(state="cancelled") == cancelled


@on_sqlite
def test_status_and_doctor_name_a_queue_that_no_worker_serves(kit, on_store):
    kit.jobs.enqueue(Task(), queue="reports")
    with kit.worker(name="mail", queues="emails"):
        said = "No worker serves the queue 'reports'"
        assert said in on_store("status") and said in on_store("doctor", code=1)
        status = on_store("status", "--json")
    assert [(each["name"], each["depth"]) for each in status["queues"]] == [("emails", 0), ("reports", 1)]
    assert (status["workers"][0]["name"], status["attention"][0]["subject"]) == ("mail", "reports")


@on_sqlite
def test_metrics_are_printed_as_text_and_as_json(kit, on_store):
    kit.jobs.enqueue(Task())
    assert 'jobkit_queue_depth{queue="default"} 1.0' in on_store("metrics")
    assert {"name": "jobkit_queue_depth", "labels": {"queue": "default"}, "value": 1} in on_store("metrics", "--json")


def test_metrics_without_their_extra_name_it(spawn):
    program = "import sys; sys.modules['prometheus_client'] = None; from jobkit_core.cli import main; main(['metrics'])"
    assert spawn("-c", program).finish(1).endswith("jobkit-core[prometheus].\n")


@on_sqlite
def test_queues_are_paused_and_resumed(kit, on_store):
    kit.jobs.enqueue(Task())
    assert "check its spelling" in on_store("pause", " default ", "defualt").splitlines()[1]
    assert kit.drain() == 0
    assert [each["changed"] for each in on_store("resume", "default", "other", "--json")] == [True, False]
    assert kit.drain(raise_errors=False) == 1


@on_sqlite
def test_schedules_are_listed_and_steered(jobkit, client, url):
    client.add_recurring(Recurring("nightly", Quick(), cron="0 3 * * *", timezone="Europe/Paris"))
    assert "0 3 * * * (Europe/Paris)" in jobkit("recurring", "--url", url)
    assert jobkit("--url", url, "recurring", "pause", "nightly", "--json")["changed"]
    assert jobkit("--url", url, "recurring", "list", "--json")[0]["paused"]
    assert jobkit("--url", url, "recurring", "resume", "nightly", "--json")["changed"]
    assert "no schedule 'nighty'" in jobkit("--url", url, "recurring", "pause", "nighty", code=1)
    assert client.get(jobkit("--url", url, "recurring", "trigger", "nightly", "--json")["job_id"]).name == "Quick"
    jobkit("--url", url, "recurring", "remove", "nightly")
    assert client.list_recurring() == []


def test_a_schedule_in_code_is_triggered_but_not_removed(jobkit, write_module, closing):
    write_module(
        "mine.py",
        "from jobkit_core import *\nfrom tests.support.kits import Task\n"
        "kit = JobKit(records=[Task], recurring=[Recurring('hourly', Task(), every=3600)])",
    )
    job_id = jobkit("-A", "mine", "recurring", "trigger", "hourly", "--json")["job_id"]
    assert closing(sys.modules["mine"].kit).jobs.get(job_id).name == "Task"
    assert "command line" in jobkit("-A", "mine", "show", job_id, "--json")["history"][0]["actor"]
    assert "declared in code" in jobkit("-A", "mine", "recurring", "remove", "hourly", code=1)


@on_sqlite
def test_job_text_cannot_act_on_the_terminal(kit, on_store):
    job_id = kit.jobs.enqueue(Task(HOSTILE), queue=HOSTILE, correlation_id=HOSTILE, headers={HOSTILE: HOSTILE})
    kit.drain(raise_errors=False)
    kit.jobs.enqueue(Task(), queue=HOSTILE)
    kit.jobs.add_recurring(Recurring(HOSTILE, Task(), every=60))
    outputs = [on_store(*each, color=True) for each in (["jobs"], ["show", job_id], ["status"], ["recurring"])]
    for output in [*outputs, on_store("doctor", code=1, color=True)]:
        assert "[bold red]x[/nothing] :smile:" in output
        assert all(line.isprintable() for line in re.sub("\x1b\\[\\d+m", "", output).split("\n"))
    assert on_store("show", job_id, "--json")["args"] == {"name": HOSTILE}


def test_job_text_cannot_act_on_the_terminal_through_a_workers_log(spawn, sqlite_url, closing):
    Path("mine.py").write_text(
        "from jobkit_core import JobKit\nfrom tests.support.kits import *\n"
        "kit = JobKit(handlers=[handler_for(Task, fail)])"
    )
    closing(JobKit(url=sqlite_url, records=[Task])).jobs.enqueue(Task(HOSTILE))
    output = spawn("-m", "jobkit_core", "-A", "mine", "worker", "--burst", url=sqlite_url).finish()
    assert ("\\x1b[2J" in output, "\x1b" in output) == (True, False)


@pytest.mark.parametrize(
    "command", ["status", "jobs", f"show {NO_JOB}", "recurring", "doctor", "dashboard", "metrics", "pause default"]
)
def test_a_mistyped_path_creates_no_file(jobkit, tmp_path, command):
    assert "typo.db" in jobkit("--url", "sqlite:///data/typo.db", *command.split(), code=1)
    assert list(tmp_path.iterdir()) == []


def test_looking_at_an_app_creates_no_store(jobkit, write_module):
    write_module("mine.py", "from jobkit_core import JobKit\nkit = JobKit()")
    assert "jobkit migrate" in jobkit("--app", "mine:kit", "status", code=1)
    assert not Path("jobkit.db").exists()
    jobkit("--app", "mine:kit", "migrate")
    assert "No worker is running" in jobkit("status")


@pytest.mark.parametrize("command", ["status", "doctor", "migrate"])
def test_an_unreachable_store_fails_without_showing_its_password(jobkit, command):
    url = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/jobs"
    output = jobkit(command, code=1, env={"JOBKIT_URL": url, "JOBKIT_STORE_TIMEOUT": "0.2"})
    assert ("is unavailable" in output, "hunter2" in output) == (True, False)


@on_durable_stores
def test_migrate_prepares_a_store_for_an_app_that_may_not_create_it(on_store, make_kit):
    on_store("--namespace", "mail", "migrate")
    on_store("--namespace", "mail", "migrate")
    make_kit(namespace="mail", create_schema=False).jobs.enqueue(Task())
    assert on_store("jobs", "--namespace", "mail", "--count") == "1\n"


@only_on("redis")
def test_migrate_and_doctor_cover_the_outbox(on_store, sqlite_url):
    outbox = {"env": {"JOBKIT_OUTBOX_URL": sqlite_url}}
    assert "not a SQL database" in on_store("migrate", "--sql", code=1)
    assert [each["store"] for each in on_store("migrate", "--sql", "--json", **outbox)] == [sqlite_url]
    on_store("migrate")
    assert sqlite_url in on_store("doctor", "--strict", code=1, **outbox).partition("problem")[2]
    on_store("migrate", **outbox)
    assert f"The outbox {sqlite_url} answers" in on_store("doctor", "--strict", code=1, **outbox)


@on_sqlite
def test_the_printed_sql_makes_a_working_store(on_store, make_kit):
    statements = on_store("migrate", "--sql")
    assert not Path("store.db").exists()
    with closed(sqlite3.connect("store.db")) as connection:
        connection.executescript(statements)
    kit = make_kit(create_schema=False)
    kit.jobs.enqueue(Task())
    assert kit.drain() == 1


@on_sqlite
def test_the_dashboard_answers_only_on_loopback_and_to_its_own_name(kit, spawn, url, on_store):
    job_id = kit.jobs.enqueue(Task())
    server = spawn("-m", "jobkit_core", "--url", url, "dashboard", "--port", 0)
    port = int(eventually(lambda: re.search(r"127.0.0.1:(\d+)", server.output))[1])

    def get(host):
        with closed(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", f"/jobs/{job_id}", headers={"Host": host})
            response = connection.getresponse()
            return response.status, job_id.encode() in response.read()

    assert [get(host) for host in (f"127.0.0.1:{port}", "LOCALHOST:9000")] == [(200, True)] * 2
    assert [get(host) for host in ("example.com", "localhost.example.com", "")] == [(403, False)] * 3
    listening = [each.laddr.ip for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert "another --port" in on_store("dashboard", "--port", port, code=1)
    server.terminate()
    server.finish()


def test_flask_jobkit_acts_on_its_app():
    app = Flask(__name__)
    kit = jobkit_flask.JobKit(app, handlers=[handler_for(Task)], url="memory://")
    job_id = kit.jobs.enqueue(Task())
    run = app.test_cli_runner().invoke
    assert (run(args=["jobkit", "cancel", job_id]).exit_code, states(kit.jobs, job_id)) == (0, ["cancelled"])
    assert run(args=["jobkit", "show", NO_JOB]).exit_code == 1
    assert "Name it with --app" in run(args=["jobkit", "worker"]).output


@on_sqlite
def test_flask_jobkit_runs_a_worker(spawn, url, client):
    job_id = client.enqueue(Quick())
    spawn("-m", "flask", "--app", "tests.support.apps.with_flask", "jobkit", "worker", "--burst", url=url).finish()
    assert client.get(job_id).state == "succeeded"
