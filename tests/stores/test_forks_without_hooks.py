"""uWSGI forks in C, so that none of Python's fork hooks runs."""

from tests.support.apps.jobs import names
from tests.support.stores import on_durable_stores, only_on

PRELUDE = """
import asyncio, ctypes, os, sys, threading, time, traceback
from tests.support.apps.jobs import Quick, note
from tests.support.apps.plain import kit

jobs, async_jobs = kit.jobs, kit.async_jobs
libc = ctypes.PyDLL(None)  # keeps the GIL during the call
sys.setswitchinterval(600)  # a child would wait for ever for a thread that had asked for the GIL

def in_child(work):
    if pid := libc.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def finish(*pids):
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(pids)
"""


def run(spawn, url, program):
    return spawn("-c", PRELUDE + program, url=url, store_timeout=30).finish()


@on_durable_stores
def test_each_process_gets_the_answers_to_its_own_calls(spawn, url, client):
    program = """
def serve():
    for number in range(50):
        name = f"{os.getpid()}-{number}"
        job_id = jobs.enqueue(Quick(name))
        assert (jobs.get(job_id).id, jobs.count(text=name) > 0) == (job_id, True)
    kit.close()

jobs.get(jobs.enqueue(Quick()))
children = [in_child(serve) for _ in range(3)]
serve()
finish(*children)
"""
    run(spawn, url, program)
    assert client.count() == 201


@only_on("sqlite")
def test_a_child_waits_for_none_of_its_parents_threads(spawn, url, client):
    program = """
async def enqueue():
    await asyncio.wait_for(async_jobs.enqueue(Quick()), 20)

def probe():
    health = kit.health(20)
    assert health, health

asyncio.run(enqueue())
probe()
time.sleep(0.1)  # their threads are now idle
finish(in_child(lambda: asyncio.run(enqueue())), in_child(probe))
"""
    run(spawn, url, program)
    assert client.count() == 2


@only_on("sqlite")
def test_children_lose_nothing_when_their_parent_closes_the_file(spawn, url, client):
    program = """
def on_cue():
    wait, cue = os.pipe()
    pid = in_child(lambda: os.read(wait, 1) and note("id", jobs.enqueue(Quick())))
    return lambda: os.write(cue, b".") and finish(pid)

note("id", jobs.enqueue(Quick()))
children = [on_cue(), on_cue()]
kit.close()
for child in children:
    child()
"""
    run(spawn, url, program)
    assert sorted(job.id for job in client.find()) == sorted(names("id"))
    assert client.count() == 3


@only_on("sqlite")
def test_a_child_that_was_forked_in_the_middle_of_a_write_is_refused(spawn, url, client):
    program = """
from jobkit_core import ConfigurationError
writing, forked = threading.Event(), threading.Event()

def enqueue():
    try:
        jobs.enqueue(Quick())
    except ConfigurationError as error:
        print(error)

jobs.enqueue(Quick())
write = kit.runtime.store._connections.write
threading.Thread(target=lambda: write(lambda run: writing.set() or forked.wait(), atomic=True), daemon=True).start()
writing.wait()
finish(in_child(enqueue))
forked.set()
jobs.enqueue(Quick())
"""
    assert "--lazy-apps" in run(spawn, url, program)
    assert client.count() == 2
