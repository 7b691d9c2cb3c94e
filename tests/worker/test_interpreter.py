import gc
import sys

from jobkit_core import Filter
from tests.support.kits import Task, eventually
from tests.support.stores import on_memory


def settings():
    return gc.get_threshold(), round(sys.getswitchinterval(), 6)


@on_memory
def test_enqueueing_and_a_background_worker_leave_the_interpreter_alone(make_kit):
    usual, seen = settings(), set()

    class Looks(Filter):
        def on_creating(self, event):
            seen.add(settings())

    kit = make_kit(lambda job, ctx: seen.add(settings()), filters=[Looks()])
    kit.jobs.enqueue_many([Task()] * 5000)
    with kit.worker():
        eventually(lambda: kit.jobs.count(state="succeeded") == 5000)
    assert seen == {usual}


def test_a_worker_in_the_foreground_tunes_it_while_a_backlog_lasts(spawn):
    spawn(
        "-c",
        "from tests.worker.test_interpreter import *\nfrom tests.support.kits import JobKit, handler_for\n"
        "usual, seen = settings(), set()\n"
        "def run(job, ctx):\n"
        "    seen.add(settings())\n"
        "    if seen == {usual}:\n        ctx.jobs.enqueue_many([Task()] * 2)\n"
        "kit = JobKit(url='memory://', handlers=[handler_for(Task, run)])\n"
        "kit.jobs.enqueue(Task())\nkit.worker().run(burst=True)\n"
        "assert len(seen) > 1 and settings() == usual",
    ).finish()
