"""Each interface that users call, at each size, and the targets that JobKit must meet on its own."""

import gc
import logging
import multiprocessing
from contextlib import closing
from functools import partial
from typing import NamedTuple

from benchmarks.contestants.with_jobkit import Queue
from benchmarks.contestants.workers import Workers
from benchmarks.interfaces import enqueueing, running, waiting
from benchmarks.interfaces.inputs import LARGE, SMALL
from benchmarks.interfaces.reading import CALLS, LONGEST_MS, PAGES
from benchmarks.interfaces.stock import Stock, forked_workers
from benchmarks.results import number
from benchmarks.servers import TITLES
from benchmarks.tables import FAILED, cell, judged, ratio, table, times

RUNS = 1
SIZES = {
    "100": (100, SMALL),
    "10,000": (10_000, SMALL),
    "a million": (1_000_000, SMALL),
    "100 of 50 kB": (100, LARGE),
    "10,000 of 50 kB": (10_000, LARGE),
}
MOST_LARGE = 100
REPEATS_THE_NEXT = "100 of 50 kB"  # in each case that times only `MOST_LARGE` jobs
STAGES = ["backlog", "history"]
STEADY, FRAMEWORK, SLEEPERS, TICKS = 100_000, 40_000, 1_000, 10_000
SLOTS = 2 * 10  # two workers at the default concurrency


class Use(NamedTuple):
    title: str
    kind: type
    most: int  # the jobs that are timed
    figures: tuple[str, ...] = ("drain",)
    mode: str = "sync"


FILL, BOTH = ("fill",), ("fill", "drain")
BARE, BARE_ASYNC = Use("sync handler", Queue, 5_000), Use("async handler", Queue, 5_000, mode="async")
FRAMEWORKS = {
    Use("Flask, no dependencies", running.UnderFlask, 5_000): BARE,
    Use("FastAPI, no dependencies", running.UnderFastApi, 5_000, mode="async"): BARE_ASYNC,
}
USES = [
    Use("`enqueue`", enqueueing.OneByOne, 500, FILL),
    Use("async `enqueue`", enqueueing.Awaited, 500, FILL),
    Use("64 async callers", enqueueing.Concurrent, 3_000, FILL),
    Use("`session=`", enqueueing.InSession, 300, FILL),
    Use("a route under gunicorn", enqueueing.GunicornRoute, 300, FILL),
    Use("a route under uvicorn", enqueueing.UvicornRoute, 300, FILL),
    Use("`idempotency_key`", enqueueing.IdempotencyKey, 500, FILL),
    Use("`unique_key`", enqueueing.UniqueKey, 500, BOTH),
    BARE,
    BARE_ASYNC,
    *FRAMEWORKS,
    Use("Flask, 3 dependencies", running.InjectedByFlask, 3_000),
    Use("FastAPI, 3 dependencies", running.InjectedByFastApi, 3_000, mode="async"),
    Use("3 filters", running.Filtered, 5_000, BOTH),
    Use("a concurrency limit on 100 keys", running.ConcurrencyLimited, 1_000),
    Use("a rate limit with room", running.RateLimited, 1_000),
    Use("one batch", running.OneBatch, 5_000, BOTH),
    Use("a chain of continuations", running.Chain, 1_000, BOTH),
    Use("100 queues", running.ManyQueues, 5_000),
    Use("21 priorities", running.MixedPriorities, 5_000),
]
NEIGHBOURS = {
    Use("beside limits, filters and a schedule on other jobs", running.BesideUnusedFeatures, FRAMEWORK): BARE,
    Use("beside a saturated key with a tenth as many waiting", running.BesideASaturatedKey, FRAMEWORK): BARE,
}
_VERBS = {"fill": "enqueue", "drain": "drain"}


def measure(results, options):
    logging.getLogger("jobkit").addHandler(logging.NullHandler())  # some jobs fail on purpose
    gc.freeze()  # or one read in many would pay for a collection of everything that this process imported
    multiprocessing.set_forkserver_preload([__name__, "psycopg", "redis", "sqlalchemy.dialects.postgresql"])
    results.measure(["imports"], waiting.time_imports, max(1, round(options.seconds(3))))
    for store in options.stores:
        _measure_steadiness(results, options, store)
        for size in SIZES:
            _measure_size(results, options, store, size)


def _measure_size(results, options, store, size):
    def case(title, take, *arguments):
        results.measure([store, size, title], take, *arguments)

    jobs, record_bytes = options.scaled(SIZES[size][0]), SIZES[size][1]
    most = jobs if record_bytes == SMALL else min(jobs, MOST_LARGE)
    with closing(Stock(store, jobs, record_bytes)) as stock:
        case("enqueue_many", stock.fill)
        case("reads of a backlog", stock.read, "backlog")
        case("drain", stock.drain)
        case("reads of a history", stock.read, "history")
        if size == "a million":
            case("kept", stock.use, Queue, "sync", options.scaled(STEADY), Workers)
        for use in USES if size != REPEATS_THE_NEXT else []:
            case(use.title, stock.use, use.kind, use.mode, min(most, options.scaled(use.most)))
        case("retention", stock.expire)
        case("scheduled", stock.use_alone, running.Scheduled, "sync", most)


def _measure_steadiness(results, options, store):
    def case(title, kind, mode, jobs, *how):
        results.measure([store, "alone", title], stock.use_alone, kind, mode, options.scaled(jobs), *how)

    stock = Stock(store, 0, SMALL)
    for use in [BARE, *NEIGHBOURS, *FRAMEWORKS, BARE_ASYNC]:
        case(use.title, use.kind, use.mode, FRAMEWORK)
    case("a tenth of a million", Queue, "sync", STEADY, Workers)
    case("sleepers", running.Sleeping, "sync", SLEEPERS, partial(forked_workers, count=2))
    results.measure([store, "alone", "idle"], waiting.start_and_idle, store, options.seconds(10))
    results.measure([store, "alone", "ticks"], waiting.tick_lateness, store, options.scaled(TICKS))


def report(results):
    by_store = {title: _sizes(results, store) for store, title in TITLES.items()}
    return {
        "steadiness": _steadiness(results),
        "interfaces": "\n\n".join(text for text in by_store.values() if text),
        "dashboard": _dashboard(results),
        "imports": table(
            ["a new process", "ms"], [[name, cell(results, ["imports"], name)] for name in waiting.STARTS]
        ),
    }


def _sizes(results, store):
    def row(title, timed, case, figure):
        return [title, timed, *(cell(results, [store, size, case], figure) for size in SIZES)]

    def slowest(size, names):
        cases = [[store, size, f"reads of a {stage}"] for stage in STAGES]
        return _slowest_read(results, cases, names)

    reads = {**{name: [name] for name in CALLS}, "the slowest dashboard page": PAGES}
    rows = [
        row("`enqueue_many`", "all", "enqueue_many", "fill"),
        row("drain", "all", "drain", "drain"),
        *(row(f"scheduled: {verb}", "all *", "scheduled", figure) for figure, verb in _VERBS.items()),
        ["drain, peak MB", "all", *(cell(results, [store, size, "drain"], "peak_mb") for size in SIZES)],
        row("retention", "all", "retention", "expired"),
        *(
            row(
                f"{use.title}: {_VERBS[figure]}" if use.figures != FILL else use.title,
                f"{use.most:,} *",
                use.title,
                figure,
            )
            for use in USES
            for figure in use.figures
        ),
        *([f"{title}, ms", "all", *(slowest(size, names) for size in SIZES)] for title, names in reads.items()),
    ]
    return table([f"{TITLES[store]}, jobs/s", "jobs timed", *SIZES], rows, 2)


def _slowest_read(results, cases, names):
    if any(map(results.failed, cases)):
        return FAILED
    slowest = max((results.median(case, name) or 0 for case in cases for name in names), default=0)
    return f"{'over ' * (slowest >= LONGEST_MS)}{number(slowest)}" if slowest else ""


def _dashboard(results):
    columns = {
        f"{title}, {stage}": [store, "a million", f"reads of a {stage}"]
        for store, title in TITLES.items()
        for stage in STAGES
    }
    columns = {title: case for title, case in columns.items() if cell(results, case, "/")}
    rows = [[f"`{path}`", *(_slowest_read(results, [case], [path]) for case in columns.values())] for path in PAGES]
    return table(["page, ms", *columns], rows)


def _steadiness(results):
    def column(store):
        def shown(case, figure, meets=lambda _: True, show=number, against=None):
            cases = [[store, *each] for each in (case, against) if each]
            values = [results.median(each, figure) for each in cases]
            value = ratio(*values) if against else values[0]
            return FAILED if any(map(results.failed, cases)) else judged(value, meets, times if against else show)

        def beside_bare(use, bare, *meets):
            return shown(("alone", use.title), "drain", *meets, against=("alone", bare.title))

        tenth, million, kept = ("alone", "a tenth of a million"), ("a million", "drain"), ("a million", "kept")
        ideal = SLOTS / running.SLEEP
        return {
            **{
                (f"{use.title}, of the bare kit's rate", "0.7x"): beside_bare(use, bare, lambda share: share >= 0.7)
                for use, bare in FRAMEWORKS.items()
            },
            ("a backlog of a million, of the rate on 100,000", "0.8x"): shown(million, "drain", _steady, against=tenth),
            ("100,000 with a million kept, of that rate", "0.8x"): shown(kept, "drain", _steady, against=tenth),
            ("peak MB, on 100,000", "100"): shown(tenth, "peak_mb", _small),
            ("peak MB, on a million", "100"): shown(million, "peak_mb", _small),
            ("peak MB, with a million kept", "100"): shown(kept, "peak_mb", _small),
            ("an idle worker's share of a core", "1%"): shown(
                ("alone", "idle"), "idle", lambda share: share < 0.01, "{:.1%}".format
            ),
            ("1,000 jobs of 100 ms on two workers, of the ideal time", "1.15x"): shown(
                ("alone", "sleepers"), "drain", lambda rate: ideal / rate <= 1.15, lambda rate: times(ideal / rate)
            ),
            **{(f"{use.title}, of the plain rate", ""): beside_bare(use, bare) for use, bare in NEIGHBOURS.items()},
            ("the last of 10,000 simultaneous ticks, ms late", ""): shown(("alone", "ticks"), "late"),
            ("a new worker process to its first job, ms", ""): shown(("alone", "idle"), "start"),
        }

    columns = {title: cells for store, title in TITLES.items() if any((cells := column(store)).values())}
    rows = [[*label, *(cells[label] for cells in columns.values())] for label in column("sqlite")]
    return table(["", "target", *columns], rows, 2)


def _steady(share):
    return share >= 0.8


def _small(megabytes):
    return megabytes < 100
