"""What each feature costs a drain, as a share of the plain drain of as many jobs, measured in the same round."""

import asyncio
from functools import cache
from typing import NamedTuple

from benchmarks.contestants.with_jobkit import Queue
from benchmarks.servers import TITLES
from benchmarks.tables import cell, table
from benchmarks.workloads import features, hosts
from benchmarks.workloads.draining import on_empty_store
from benchmarks.workloads.fairness import fourth_tenant


class Workload(NamedTuple):
    kind: type
    mode: str = "sync"
    jobs: int = 40_000
    once: bool = True


WORKLOADS = {
    "function job": Workload(features.Function, once=False),
    "Flask": Workload(hosts.UnderFlask),
    "Flask with 3 dependencies": Workload(hosts.InjectedByFlask),
    "one tenant": Workload(features.OneTenant),
    "10 tenants": Workload(features.TenTenants),
    "10,000 tenants": Workload(features.ManyTenants),
    "concurrency limit on 100 keys": Workload(features.ConcurrencyLimited),
    "InOrder on 1,000 keys": Workload(features.Ordered),
    "rate limit with room": Workload(features.RateLimited, jobs=15_000),
    "unique keys": Workload(features.UniqueKeys, jobs=15_000),
    "retry storm": Workload(features.Storm, jobs=15_000),
    "FastAPI": Workload(hosts.UnderFastApi, "async", 20_000),
    "FastAPI with 3 dependencies": Workload(hosts.InjectedByFastApi, "async", 20_000),
}
CHAIN, FOURTH_TENANT = "chain", "fourth tenant"
CHAIN_JOBS, TENANT_BACKLOG = 1_000, 50_000
FIGURES = {
    "fill": "enqueue, jobs/s",
    "drain": "drain, runs/s",
    "plain": "plain drain",
    "share": "share",
    "wait": "wait, ms",
    "uneven": "uneven, %",
}


def measure(results, options):
    def drain(store, kind, mode, jobs):
        return asyncio.run(on_empty_store(store, kind, mode, options.scaled(jobs)))

    @cache
    def plain(store, mode, jobs):
        return drain(store, Queue, mode, jobs)["drain"]

    def beside_plain(store, kind, mode, jobs):
        rate, figures = plain(store, mode, jobs), drain(store, kind, mode, jobs)
        return {**figures, "plain": rate, "share": figures["drain"] / rate}

    for store in options.stores:
        for title, (kind, mode, jobs, once) in WORKLOADS.items():
            results.measure(["workloads", store, title], beside_plain, store, kind, mode, jobs, once=once)
        results.measure(["workloads", store, CHAIN], drain, store, features.Chain, "sync", CHAIN_JOBS, once=True)
        backlog = options.scaled(TENANT_BACKLOG)
        results.measure(["workloads", store, FOURTH_TENANT], fourth_tenant, store, backlog, once=True)


def report(results):
    rows = [
        [TITLES[store], title, *(cell(results, ["workloads", store, title], figure, spread=True) for figure in FIGURES)]
        for store in TITLES
        for title in [*WORKLOADS, CHAIN, FOURTH_TENANT]
    ]
    return table(["store", "workload", *FIGURES.values()], rows, 2)
