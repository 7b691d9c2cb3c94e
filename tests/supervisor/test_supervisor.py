import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.apps.jobs import Held, Leaking, Lethal, Quick, Stuck, names, pids, release
from tests.support.kits import PATIENCE, eventually, states
from tests.support.processes import is_gone
from tests.support.stores import only_on

NEVER = 3600
"""As a lease, it leaves every rescue to the supervisor."""

on_sqlite = only_on("sqlite")


def write_app(body=""):
    Path("mine.py").write_text(f"from tests.support.apps.plain import kit\n{body}\n")


@on_sqlite
def test_a_job_that_kills_its_process_fails_with_that_reason_and_200_others_succeed(start_worker, client):
    lethal = client.enqueue_many([Quick()] * 100 + [Lethal()] + [Quick()] * 100)[100]
    output = start_worker("--burst", lease=NEVER).finish()
    assert (client.get(lethal).error.type, client.count(state="succeeded")) == ("WorkerCrashed", 200)
    assert (names("started"), client.workers()) == (["lethal"] * 5, [])
    assert f"ERROR jobkit: Job Lethal {lethal} failed with WorkerCrashed" in output
    assert [f"takes over in {pause} s" in output for pause in (0, 0.25, 0.5)] == [True] * 3


@only_on("postgres")
def test_a_killed_child_is_replaced_and_its_job_rescued_without_waiting_for_the_lease(start_worker, client):
    supervisor = start_worker("--processes", "2", "--queues", "default,b", lease=NEVER, env={"TICKS": "1"})
    eventually(lambda: len(client.workers()) == 2)
    job_id = client.enqueue(Held())
    (victim,) = eventually(lambda: pids("started"))
    os.kill(victim, signal.SIGKILL)
    release("held")
    assert (client.wait(job_id, PATIENCE).attempts, "signal 9" in supervisor.output) == (1, True)
    eventually(lambda: len({each.pid for each in client.workers()} - {victim}) == len(client.workers()) == 2)
    supervisor.terminate()
    output = supervisor.finish()
    for line in ("store      postgresql:", "queues     default, b", "handlers   Quick, Held", "schedules  tick"):
        assert output.count(line) == 1
    assert client.workers() == []


@on_sqlite
def test_a_stuck_thread_is_shown_as_overdue_counts_as_a_timeout_and_gives_its_slot_back(start_worker, client):
    stuck, quick = client.enqueue(Stuck("stuck")), client.enqueue(Quick())
    start_worker("--concurrency", "1", lease=NEVER, shutdown_timeout=1)
    eventually(lambda: client.get(stuck).overdue)
    first, _ = eventually(lambda: len(pids("started")) == 2 and pids("started"))
    assert is_gone(first), "the second attempt began beside the first"
    info = client.wait(stuck, PATIENCE)
    assert (info.state, info.attempts, info.error.type, info.overdue) == ("failed", 2, "JobTimeout", False)
    assert client.wait(quick, PATIENCE).state == "succeeded"


@on_sqlite
def test_the_neighbour_of_a_cancelled_job_that_hangs_may_finish_while_a_new_process_works(start_worker, client):
    deaf, neighbour = client.enqueue_many([Held("deaf"), Held("neighbour")])
    start_worker("--concurrency", "2", lease=NEVER, shutdown_timeout=NEVER)
    old, _ = eventually(lambda: len(pids("started")) == 2 and pids("started"))
    client.cancel(deaf)
    assert client.wait(client.enqueue(Quick()), PATIENCE).result != old
    assert states(client, deaf, neighbour) == ["processing", "processing"]
    release("neighbour")
    assert (client.wait(deaf, PATIENCE).state, client.get(neighbour).result, is_gone(old)) == ("cancelled", old, True)


@on_sqlite
def test_a_process_is_replaced_after_its_share_of_jobs(start_worker, client):
    client.enqueue_many([Quick()] * 5)
    start_worker("--burst", "--max-jobs", "2").finish()
    ran = pids("ran")
    assert [ran.count(pid) for pid in dict.fromkeys(ran)] == [2, 2, 1]


@on_sqlite
def test_recycling_never_cuts_a_long_job_short(start_worker, client):
    long = client.enqueue(Held())
    start_worker("--max-jobs", "1", shutdown_timeout=0.1)
    (old,) = eventually(lambda: pids("started"))
    assert client.wait(client.enqueue(Quick()), PATIENCE).result != old
    release("held")
    assert (client.wait(long, PATIENCE).result, names("started")) == (old, ["held"])


@on_sqlite
def test_a_process_is_replaced_when_it_uses_too_much_memory(start_worker, client):
    supervisor = start_worker("--max-memory", " 0.2 GB")
    small, large = (client.wait(client.enqueue(Leaking(size)), PATIENCE).result for size in (1, 220))
    eventually(lambda: is_gone(large))
    assert small == large != client.wait(client.enqueue(Quick()), PATIENCE).result
    assert supervisor.output.count("over --max-memory") == 1


@on_sqlite
def test_one_signal_to_the_whole_group_still_grants_the_grace(start_worker, client):
    job_id = client.enqueue(Held())
    supervisor = start_worker("--processes", "2")
    eventually(lambda: names("started") and len(client.workers()) == 2)
    os.killpg(supervisor.pid, signal.SIGINT)
    eventually(lambda: len(client.workers()) == 1)
    release("held")
    assert "Traceback" not in supervisor.finish()
    assert (client.get(job_id).state, client.workers()) == ("succeeded", [])


@on_sqlite
def test_a_killed_supervisor_leaves_no_orphan_and_no_job_behind(start_worker, client):
    job_id = client.enqueue(Held())
    supervisor = start_worker("--processes", "2", lease=NEVER, shutdown_timeout=NEVER)
    eventually(lambda: names("started") and len(client.workers()) == 2)
    children = psutil.Process(supervisor.pid).children(recursive=True)
    supervisor.kill()
    eventually(lambda: all(is_gone(child.pid) for child in children))
    assert (client.get(job_id).state, client.get(job_id).attempts, client.workers()) == ("enqueued", 0, [])


def test_a_stop_lets_a_slow_receiver_hear_of_every_job(spawn, sqlite_url):
    write_app(
        "import time\nfrom jobkit_core import signals\nfrom tests.support.apps.jobs import Quick, note\n"
        "@signals.job_succeeded.connect\ndef hear(sender, job):\n    time.sleep(0.1)\n    note('heard', job.id)\n"
        "kit.jobs.enqueue_many([Quick()] * 40)"
    )
    supervisor = spawn("-m", "jobkit_core", "-A", "mine:kit", "worker", url=sqlite_url)
    eventually(lambda: len(names("ran")) == 40)
    supervisor.terminate()
    supervisor.finish()
    assert (len(names("ran")), len(names("heard"))) == (40, 40)


def test_reload_follows_the_code_and_outlasts_a_syntax_error(spawn, sqlite_url):
    write_app("print('first version')")
    supervisor = spawn("-m", "jobkit_core", "worker", "--app", "mine:kit", "--reload", url=sqlite_url)
    eventually(lambda: "serves all queues" in supervisor.output)
    write_app("print(")
    eventually(lambda: "SyntaxError" in supervisor.output and "Waiting for a change" in supervisor.output)
    write_app("print('second version')")
    eventually(lambda: "second version" in supervisor.output)
    supervisor.terminate()
    assert supervisor.finish().count("first version") == 1


@pytest.mark.parametrize(
    ("body", "settings", "said"),
    [
        ("import not_installed", {}, 'mine.py", line 2'),
        ("import os; os._exit(3)", {}, "exit code 3"),
        ("", {"url": "sqlite:///mine.py/store.db"}, "is unavailable"),
        ("", {"url": "memory://"}, "cannot share memory://"),
    ],
)
def test_a_worker_that_cannot_start_says_why_once_and_fails(spawn, body, settings, said):
    write_app(body)
    assert spawn("-m", "jobkit_core", "-A", "mine:kit", "worker", "-p", "2", **settings).finish(1).count(said) == 1


def test_a_burst_whose_app_fails_to_shut_down_ends_with_an_error(spawn):
    Path("mine.py").write_text(
        "import multiprocessing, fastapi, jobkit_fastapi\n"
        "multiprocessing.set_start_method('spawn')\n"
        "async def lifespan(app):\n    yield\n    raise OSError('no goodbye')\n"
        "app = fastapi.FastAPI(lifespan=lifespan)\njobkit_fastapi.JobKit(app)"
    )
    assert "OSError: no goodbye" in spawn("-m", "jobkit_core", "-A", "mine", "worker", "--burst").finish(1)


def test_a_signal_stops_a_process_whose_jobs_keep_the_interpreter_busy(spawn):
    Path("mine.py").write_text(
        "from tests.support.apps.jobs import note\nfrom tests.support.kits import *\n"
        "def spin(job, ctx):\n    note('started', job.name)\n    while not ctx.cancelled:\n        pass\n"
        "kit = JobKit(handlers=[handler_for(Task, spin)], url='memory://', shutdown_timeout=0)\n"
        "kit.jobs.enqueue_many([Task()] * 4)"
    )
    supervisor = spawn("-m", "jobkit_core", "-A", "mine", "worker", "--burst")
    eventually(lambda: len(names("started")) == 4)
    os.killpg(supervisor.pid, signal.SIGTERM)
    assert "is stopping, with 4 jobs running" in supervisor.finish()


def test_a_process_that_does_not_exit_shows_what_holds_it_and_is_killed(spawn, sqlite_url):
    write_app(
        "import threading\ndef never_ends():\n    threading.Event().wait()\nthreading.Thread(target=never_ends).start()"
    )
    supervisor = spawn("-m", "jobkit_core", "-A", "mine:kit", "worker", "--burst", url=sqlite_url, shutdown_timeout=0)
    _, warning, stacks = supervisor.finish().partition("has stopped but does not exit")
    assert warning
    assert "in never_ends" in stacks
