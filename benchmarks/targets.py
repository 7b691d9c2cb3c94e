"""The real workloads' figures, from every part, against their targets."""

from typing import NamedTuple

from benchmarks.parts import costs, imports, steps, workloads
from benchmarks.results import number
from benchmarks.tables import FAILED, MISSED, by_store, cell, times


class Target(NamedTuple):
    title: str
    case: tuple[str, ...]  # the part, and the words after the store
    figure: str = "share"
    unit: str = "x"
    least: float | None = None
    most: float | None = None

    def show(self, value):
        return times(value) if self.unit == "x" else number(value) + self.unit

    def bound(self):
        if self.least or self.most:
            return f"{'≥' if self.least else '≤'} {self.least or self.most:,g}{self.unit}"
        return ""


def _share(title, workload, least=None):
    return Target(title, ("workloads", workload), least=least)


_FOURTH = "workloads", workloads.FOURTH_TENANT
TARGETS = [
    _share("a function job", "function job", 0.95),
    _share("under Flask", "Flask", 0.7),
    _share("under FastAPI", "FastAPI", 0.7),
    _share("under FastAPI, with three dependencies", "FastAPI with 3 dependencies"),
    _share("10 tenants", "10 tenants", 0.8),
    _share("10,000 tenants", "10,000 tenants", 0.5),
    _share("unique keys", "unique keys", 0.5),
    _share("a concurrency limit on 100 keys", "concurrency limit on 100 keys", 0.5),
    _share("`InOrder` on 1,000 keys", "InOrder on 1,000 keys", 0.5),
    _share("attempts, when every job fails once", "retry storm"),
    Target("a backlog of a million, to one of 100,000", ("million",), least=0.8),
    Target("beside a million waiting jobs", ("waiting",), least=0.9),
    Target("a new tenant's wait behind 150,000 jobs", _FOURTH, "wait", " ms", most=250),
    Target("three busy tenants' shares differ from even by", _FOURTH, "uneven", "%", most=10),
    Target("mixed service: slots in use", ("mixed",), "use", "%"),
    Target("mixed service: small tenants' p99 wait", ("mixed",), "p99", " ms"),
    Target("a chain of continuations", ("workloads", workloads.CHAIN), "drain", "/s", 1000),
    Target("a chain, just after a million jobs", ("million",), "chain", "/s", 1000),
    Target("one workflow of 10,000 steps", ("steps", steps.LONGEST, "JobKit sync"), "steps", "/s"),
    Target("`find` by a rare name, on a million jobs", ("million",), "rare name", " ms", most=200),
    Target("the slowest dashboard page there", ("million",), "slowest page", " ms", most=200),
    Target("a worker that drains a million jobs", ("million",), "peak_mb", " MB", most=100),
    Target("an idle worker's CPU, beside a million waiting", ("waiting",), "idle", "%", most=1),
    Target("an idle worker's round trips", ("costs", costs.IDLE), "round_trips", "/s", most=3),
    Target("a lone job's round trips, with its enqueue", ("costs", costs.LONE), "round_trips", "", most=3),
    Target("a lone job's server CPU", ("costs", costs.LONE), "cpu", " µs", most=800),
]
IMPORT = Target("", ("imports",), imports.OVER_FLASK, " ms", most=200)


def _least(results, store, target):
    """A chain must also keep up with the steps of DBOS."""
    if "chain" not in (target.figure, target.case[-1]):
        return target.least or 0
    dbos = [each for each in steps.PEERS[store] if each.title == "DBOS"]
    rates = [results.median(steps.case(store, shape, each), "steps") or 0 for each in dbos for shape in steps.STEPS]
    return max([target.least, *rates])


def _judged(results, case, target, least=0):
    if (value := results.median(case, target.figure)) is None:
        return FAILED if results.failed(case) else ""
    return target.show(value) + ("" if least <= value <= (target.most or value) else f" {MISSED}")


def real_workloads(results):
    def shown(store, target):
        part, *words = target.case
        return _judged(results, [part, store, *words], target, _least(results, store, target))

    return by_store("", {target: [target.title, target.bound()] for target in TARGETS}, shown, "target")


def import_time(results):
    time, whole = _judged(results, IMPORT.case, IMPORT), cell(results, IMPORT.case, imports.WHOLE_APP)
    return time and (
        f"Importing `jobkit_flask` adds to Flask's own import: {time} (target {IMPORT.bound()}). The rest loads with "
        f"the kit,\nso {imports.WHOLE_APP} starts in {whole} ms."
    )
