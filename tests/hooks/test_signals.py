from jobkit_core import signals
from tests.support.kits import Task
from tests.support.stores import on_memory

pytestmark = on_memory


def test_a_workers_receiver_may_take_the_sender_alone(make_kit):
    kit, heard = make_kit(), []
    with (
        signals.worker_started.connected_to(lambda sender: heard.append(sender)),
        signals.worker_stopped.connected_to(lambda sender, worker: heard.append(worker.name)),
        kit.worker(name="one"),
    ):
        pass
    assert heard == [kit, "one"]


def test_a_finished_batch_shows_its_progress(make_kit):
    kit, heard = make_kit(), {}
    with signals.job_succeeded.connected_to(lambda sender, job: heard.update({job.id: job.progress})):
        with kit.jobs.batch() as batch:
            batch.enqueue(Task())
        kit.drain()
    assert heard[batch.id] == kit.jobs.get(batch.id).progress
    assert heard[batch.id].percent == 100
