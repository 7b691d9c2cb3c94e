import threading
import time

import pytest

from tests.support.apps.jobs import HANDLERS, Held, names, release
from tests.support.kits import PATIENCE, Task, eventually, step_clock
from tests.support.stores import on_memory, only_on


@only_on("sqlite", "postgres")
def test_a_step_forward_takes_no_job_from_a_healthy_worker(make_kit, monkeypatch):
    """Each process follows a step at its own next reading of the store's clock."""
    ran, proceed = [], threading.Event()
    busy = make_kit(lambda job, ctx: ran.append(job) or proceed.wait(PATIENCE), lease=4)
    witness = make_kit(handlers=[], lease=4)
    job_id = busy.jobs.enqueue(Task())
    with busy.worker(), witness.worker():
        eventually(lambda: ran)
        time.sleep(4.5)  # the witness has now been healthy for a lease
        step_clock(monkeypatch, witness, 45)
        stepped_at = witness.jobs.workers()[1].seen_at
        eventually(
            lambda: max(each.seen_at for each in witness.jobs.workers()).timestamp() > stepped_at.timestamp() + 48
        )
        proceed.set()
        assert (len(busy.jobs.wait(job_id, PATIENCE).history), len(ran)) == (3, 1)


@only_on("sqlite")
@pytest.mark.parametrize("seconds", [-3600, 3600])
def test_after_a_step_a_dead_workers_job_is_rescued(start_lone_worker, make_kit, monkeypatch, seconds):
    kit = make_kit(handlers=HANDLERS, lease=2)
    job_id = kit.jobs.enqueue(Held())
    killed = start_lone_worker(lease=2)
    eventually(lambda: names("started"))
    killed.kill_with_children()
    release("held")
    step_clock(monkeypatch, kit, seconds)
    with kit.worker():
        assert kit.jobs.wait(job_id, 30).state == "succeeded"


@on_memory
def test_after_a_step_back_a_cancel_reaches_a_running_job(make_kit, monkeypatch):
    started = threading.Event()
    kit = make_kit(lambda job, ctx: started.set() or eventually(lambda: ctx.cancelled), shutdown_timeout=0)
    job_id = kit.jobs.enqueue(Task())
    with kit.worker():
        assert started.wait(PATIENCE)
        step_clock(monkeypatch, kit, -3600)
        kit.jobs.cancel(job_id)
        assert kit.jobs.wait(job_id, 20).state == "cancelled"
