"""What a job costs its server. SQLite has no server, and so no round trips."""

import asyncio
from contextlib import suppress

import psutil

from benchmarks.contestants.harness import TEXT, WARM_UP_JOBS, checked, connected, time_calls, trickle, until_drained
from benchmarks.contestants.with_jobkit import Queue
from benchmarks.proxy import Proxy
from benchmarks.servers import TITLES, empty_store
from benchmarks.tables import cell, table
from benchmarks.workloads.draining import fill_and_drain, forked_worker
from benchmarks.workloads.features import Waiting

FIGURES = {
    "round_trips": "round trips",
    "wire": "bytes on the wire",
    "stored": "bytes stored",
    "log": "WAL or AOF bytes",
    "cpu": "server CPU, µs",
}
BULK, WAITING, SINGLE, LONE, IDLE = "bulk", "waiting", "single", "lone", "idle"
STEPS = {
    BULK: "a job, enqueued and run in bulk",
    WAITING: "the same, if its handler waits 1 ms",
    SINGLE: "one `enqueue`, with no worker",
    LONE: "a job, enqueued and run alone",
    IDLE: "a second of an idle worker",
}


class PostgresMeter:
    def __init__(self, server):
        self._ask = lambda query: int(server.execute(f"SELECT {query}"))
        self.process = psutil.Process(
            self._ask("pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
        ).parent()

    def sizes(self):
        return {
            "stored": self._ask("pg_database_size('postgres')"),
            "log": self._ask("pg_current_wal_insert_lsn() - '0/0'"),
        }


class RedisMeter:
    def __init__(self, server):
        self._server, self.process = server, psutil.Process(server.process.pid)
        server.execute("CONFIG", "SET", "auto-aof-rewrite-percentage", 0)  # a rewrite would hide what was appended

    def sizes(self):
        info = self._server.execute("INFO")
        return {"stored": info["used_memory"], "log": info["aof_current_size"]}


METERS = {"postgresql": PostgresMeter, "redis": RedisMeter}


def _cpu_microseconds(server_process):
    """With its children's, ended ones too."""
    seconds = 0
    for process in [*server_process.children(), server_process]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds * 1e6


async def cost_of(store, step, options):
    async def per(count, work, too_few_for=()):
        sizes = meter.sizes()
        before = {**sizes, **proxy.traffic(), "cpu": _cpu_microseconds(meter.process)}
        await work
        after = {"cpu": _cpu_microseconds(meter.process), **proxy.traffic(), **meter.sizes()}
        return {figure: (after[figure] - before[figure]) / count for figure in FIGURES if figure not in too_few_for}

    many, some, few, seconds = *map(options.scaled, (50_000, 2_000, 200)), options.seconds(5)
    with empty_store(store) as server, Proxy(server) as proxy:
        meter = METERS[store](server)
        async with connected(Queue(proxy.url, "sync")) as queue:
            if step == BULK:
                return await per(many, fill_and_drain(Queue(proxy.url, "sync"), many))
            if step == WAITING:
                return await per(many // 5, fill_and_drain(Waiting(proxy.url, "sync"), many // 5))
            if step == SINGLE:
                return await per(some, time_calls(lambda number: queue.enqueue(number, TEXT), calls=some))
            jobs = WARM_UP_JOBS + (few if step == LONE else 0)
            async with checked(queue, jobs) as tally:
                with forked_worker(queue, tally) as worker:
                    await trickle(queue, range(WARM_UP_JOBS), tally, worker)
                    if step == LONE:
                        costs = await per(few, trickle(queue, range(WARM_UP_JOBS, jobs), tally, worker), ["stored"])
                    else:
                        await asyncio.sleep(seconds / 5)
                        costs = await per(seconds, asyncio.sleep(seconds), ["stored", "cpu"])
                    await until_drained(queue, tally, worker)
            return costs


def measure(results, options):
    for store in options.stores:
        for step in STEPS if store in METERS else []:
            results.measure(["costs", store, step], cost_of, store, step, options, once=True)


def report(results):
    rows = [
        [TITLES[store], title, *(cell(results, ["costs", store, step], figure) for figure in FIGURES)]
        for store in METERS
        for step, title in STEPS.items()
    ]
    return table(["store", "cost of", *FIGURES.values()], rows, 2)
