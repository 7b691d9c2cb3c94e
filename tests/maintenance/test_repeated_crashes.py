from tests.support.apps.jobs import Held, Quick, ledger, release
from tests.support.kits import PATIENCE, eventually
from tests.support.stores import only_on


@only_on("sqlite")
def test_jobs_that_three_kills_interrupted_restart_side_by_side_and_hold_up_no_other(start_lone_worker, client):
    ids = client.enqueue_many([Held()] * 3)

    def run_all_three():
        worker = start_lone_worker(lease=1)
        eventually(lambda: [pid for _, _, pid, _ in ledger("started")].count(worker.pid) == 3)
        return worker

    for _ in range(3):
        run_all_three().kill_with_children()
    run_all_three()
    assert client.wait(client.enqueue(Quick()), PATIENCE).state == "succeeded"
    release("held")
    assert [client.wait(job_id, PATIENCE).state for job_id in ids] == ["succeeded"] * 3
