"""What a million jobs that cannot run cost the others, and an idle worker."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from benchmarks.contestants.harness import TEXT, checked, chunks, connected, expect, until, until_drained
from benchmarks.contestants.tally import new_tally
from benchmarks.contestants.with_jobkit import Queue, handler_of
from benchmarks.contestants.worker import Worker
from benchmarks.servers import empty_store
from benchmarks.tables import figures_by_store
from benchmarks.workloads.draining import fill_and_drain
from jobkit_core import Concurrency, Handler, JobKit, job

BLOCKED, SUSPENDED, OTHERS = 800_000, 200_000, 40_000
IDLE_SECONDS = 30  # the kernel reports CPU time in ticks of 10 ms, and an idle worker takes seconds to use one
FIGURES = {
    "plain": "drain before, jobs/s",
    "drain": "drain beside them, jobs/s",
    "share": "share",
    "idle": "an idle worker, % of a core",
    "idle_mb": "an idle worker, peak MB",
    "parking": "seconds for a worker to block and suspend them",
    "parking_mb": "that worker's peak MB",
}
_WEEK = 7 * 86_400


@job(limits=[Concurrency(1, key=lambda job: job.number % 100, name="held")])
@dataclass(frozen=True)
class Blocked:
    number: int


@dataclass(frozen=True)
class Suspended:
    number: int


class BlockedHandler(Handler[Blocked]):
    def handle(self, job, ctx):
        raise AssertionError("Its limit is 0.")


class BesideWaitingJobs(Queue):
    def make_kit(self, ran):
        class SuspendedHandler(Handler[Suspended]):
            def handle(self, job, ctx):
                ran(job.number)
                if job.number % 2:
                    ctx.steps.sleep("a week", _WEEK)
                else:
                    ctx.steps.receive("approval", timeout=_WEEK)

        return JobKit(handlers=[handler_of(ran), BlockedHandler, SuspendedHandler], url=self.url)


async def park(queue, blocked, suspended):
    """The blocked jobs come first, so the worker has met them all by the time that the others are suspended."""
    queue.jobs.set_limit("held", 0)
    for record, count in (Blocked, blocked), (Suspended, suspended):
        for chunk in chunks(count):
            queue.jobs.enqueue_many(map(record, chunk))
    with new_tally(suspended) as tally, Worker(queue, tally) as worker:
        began = monotonic()
        await until(lambda: tally.first_at, "the first job to be suspended", watch=worker.watch, patience=300)
        await until_drained(queue, tally, worker)
        figures = {"parking": monotonic() - began, "parking_mb": worker.peak_mb()}
        tally.check()
    waiting = {"enqueued": blocked, "scheduled": suspended // 2, "awaiting": suspended - suspended // 2}
    for state, count in waiting.items():
        expect(queue.jobs.count(state=state), count, f"{state} jobs")
    return figures


async def idle(queue, seconds):
    async with checked(queue, 1) as tally:
        queue.enqueue(0, TEXT)
        with Worker(queue, tally) as worker:
            await until_drained(queue, tally, worker)
            await asyncio.sleep(seconds / 5)
            before = worker.cpu_seconds()
            await asyncio.sleep(seconds)
            worker.watch()
            return {"idle": 100 * (worker.cpu_seconds() - before) / seconds, "idle_mb": worker.peak_mb()}


async def beside_waiting_jobs(store, options):
    async def drain():
        return (await fill_and_drain(BesideWaitingJobs(server.url(), "sync"), options.scaled(OTHERS)))["drain"]

    with empty_store(store) as server:
        plain = await drain()
        async with connected(BesideWaitingJobs(server.url(), "sync")) as queue:
            figures = await park(queue, options.scaled(BLOCKED), options.scaled(SUSPENDED))
            figures |= await idle(queue, options.seconds(IDLE_SECONDS))
        rate = await drain()
    return {"plain": plain, "drain": rate, "share": rate / plain, **figures}


def measure(results, options):
    for store in options.stores:
        results.measure(["waiting", store], beside_waiting_jobs, store, options, once=True)


def report(results):
    return figures_by_store(results, "waiting", FIGURES)
