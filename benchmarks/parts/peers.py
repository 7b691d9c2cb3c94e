"""JobKit beside other queues, on the same store in the same run."""

from typing import NamedTuple

from benchmarks.entrants import JOBKIT, JOBKIT_ASYNC, PEERS, run_trial
from benchmarks.results import number
from benchmarks.servers import TITLES, empty_store
from benchmarks.tables import FAILED, cell, ratio, table, times, verdict

RUNS = 5


class Target(NamedTuple):
    title: str
    trial: str
    figure: str
    multiples: dict[str, float]  # of the best peer's speed
    mode: str = "sync"


TARGETS = [
    Target("drain, sync handler", "drain", "drain", {"postgresql": 2, "redis": 4, "sqlite": 5}),
    Target("drain, async handler", "drain", "drain", {"postgresql": 2, "redis": 4, "sqlite": 5}, "async"),
    Target("one caller enqueueing", "enqueue", "one", {"postgresql": 1.3, "redis": 1.2, "sqlite": 1}),
    Target("64 async callers enqueueing", "enqueue", "concurrent", {"postgresql": 2, "redis": 2, "sqlite": 2}),
    Target("bulk enqueue", "drain", "bulk", {"postgresql": 1.2, "redis": 4, "sqlite": 6}),
    Target("latency p50", "latency", "latency", {"postgresql": 1, "redis": 1, "sqlite": 2}),
]
COLUMNS = {
    "drain": ("drain", "drain"),
    "one caller": ("enqueue", "one"),
    "64 callers": ("enqueue", "concurrent"),
    "bulk": ("drain", "bulk"),
    "latency p50, ms": ("latency", "latency"),
}


class Standing(NamedTuple):
    store: str
    target: Target
    ours: float
    peer: str
    theirs: float
    lead: float


def case(store, trial, entrant):
    return store, trial, entrant.title, entrant.mode


def measure(results, options):
    def take(store, trial, entrant):
        size = {
            "drain": {"jobs": options.scaled(entrant.jobs)},
            "enqueue": {"seconds": options.seconds(1)},
            "latency": {"samples": options.scaled(100)},
        }
        with empty_store(store) as server:
            return run_trial(options, entrant, server.url(), trial, **size[trial])

    for store in options.stores:
        for trial in "drain", "enqueue", "latency":
            ours = [JOBKIT, JOBKIT_ASYNC] if trial == "drain" else [JOBKIT]
            for entrant in ours + (PEERS[store] if options.peers_python else []):
                results.measure(case(store, trial, entrant), take, store, trial, entrant)


def standings(results):
    for store, peers in PEERS.items():
        for target in TARGETS:
            ours = results.median(case(store, target.trial, JOBKIT._replace(mode=target.mode)), target.figure)
            # The only peer on SQLite has no bulk enqueue.
            trial, figure = ("enqueue", "one") if (store, target.figure) == ("sqlite", "bulk") else target[1:3]
            rivals = {peer.title: results.median(case(store, trial, peer), figure) for peer in peers}
            rivals = {title: value for title, value in rivals.items() if value}
            if ours and rivals:
                best = (min if figure == "latency" else max)(rivals, key=rivals.get)
                lead = ratio(rivals[best], ours) if figure == "latency" else ratio(ours, rivals[best])
                yield Standing(store, target, ours, best, rivals[best], lead)


def report(results):
    def against_best(store, target, ours, peer, theirs, lead):
        unit, wanted = " ms" if target.figure == "latency" else "/s", target.multiples[store]
        unsure = any(results.failed(case(store, target.trial, each)) for each in PEERS[store])
        outcome = f"a peer {FAILED}" if unsure else verdict(lead >= wanted)
        figures = [number(ours) + unit, number(theirs) + unit, times(lead), f"{wanted:g}x", outcome]
        return [TITLES[store], target.title, peer, *figures]

    def measured(store, entrant):
        figures = [cell(results, case(store, trial, entrant), name, spread=True) for trial, name in COLUMNS.values()]
        peak = results.figure(case(store, "drain", entrant), "peak_mb")
        return [TITLES[store], entrant.title, entrant.mode, *figures, f"{peak.highest:.0f}" if peak else ""]

    everyone = [measured(store, each) for store, peers in PEERS.items() for each in [JOBKIT, JOBKIT_ASYNC, *peers]]
    headings = ["store", "measure", "best peer", "JobKit", "that peer", "lead", "target", ""]
    return {
        "targets": table(headings, [against_best(*each) for each in standings(results)], 3),
        "peers": table(["store", "queue", "handler", *COLUMNS, "peak MB"], everyone, 3),
    }
