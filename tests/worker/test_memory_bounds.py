"""Large jobs that come after many tiny ones, when a worker has grown used to long claims and pages."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from jobkit_core import JobKit
from tests.support.kits import PATIENCE, eventually, handler_for
from tests.support.stores import DURABLE_STORES, only_on

LARGE = "x" * 900_000
MOST_MEGABYTES = 250

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of memory from /proc.")
on_quick_stores = only_on(*(store for store in DURABLE_STORES if not store.startswith("mongo")))


@dataclass(frozen=True)
class Load:
    text: str = ""
    has_large_result: bool = False


def run(job, ctx):
    return LARGE + ctx.id if job.has_large_result else None


@pytest.fixture
def kit(url, closing):
    return closing(JobKit(url=url, handlers=[handler_for(Load, run)], store_timeout=PATIENCE))


@pytest.fixture
def peak_of(spawn, url):
    """Does some work in a process of its own, and returns the most megabytes that it held."""

    def peak_of(work, **settings):
        process = spawn(__file__, work.__name__, url=url, store_timeout=PATIENCE, **settings)
        return int(process.finish().split()[-1])

    return peak_of


def enqueue_large(kit, count=100, **terms):
    return [job_id for _ in range(count // 20) for job_id in kit.jobs.enqueue_many([Load(LARGE)] * 20, **terms)]


def work_off(kit):
    kit.worker().run(burst=True)


def work_until_empty(kit):
    with kit.worker():
        eventually(lambda: not kit.jobs.count())


@on_quick_stores
def test_large_jobs_after_tiny_ones_are_claimed_a_few_at_a_time(kit, peak_of):
    kit.jobs.enqueue_many([Load()] * 5000)
    enqueue_large(kit, 160)
    assert peak_of(work_off) < MOST_MEGABYTES
    assert kit.jobs.count(state="succeeded") == 5160


@only_on("sqlite")
def test_tiny_jobs_with_large_results_do_not_outrun_the_store(kit, peak_of):
    kit.jobs.enqueue_many([Load()] * 5000 + [Load(has_large_result=True)] * 160)
    assert peak_of(work_off) < MOST_MEGABYTES
    assert kit.jobs.count(state="succeeded") == 5160


@only_on("sqlite")
def test_large_jobs_come_due_and_expire_a_few_at_a_time(kit, peak_of):
    kit.jobs.enqueue_many([Load()] * 100, delay=0.001)
    enqueue_large(kit, delay=0.001)
    assert peak_of(work_until_empty, keep_succeeded=0) < MOST_MEGABYTES


@only_on("sqlite")
def test_a_child_is_released_without_holding_its_large_parents(kit, peak_of):
    child = kit.jobs.enqueue(Load(), after=enqueue_large(kit))
    assert peak_of(work_off) < MOST_MEGABYTES
    assert kit.jobs.get(child).state == "succeeded"


if __name__ == "__main__":
    from tests.worker import test_memory_bounds as here

    getattr(here, sys.argv[1])(JobKit(handlers=[handler_for(here.Load, run)]))
    # Unlike `getrusage`, this leaves out what the parent held at the fork.
    print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024)
