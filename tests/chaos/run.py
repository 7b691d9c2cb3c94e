"""One fault run, from an empty store to a verdict."""

import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psycopg
from sqlalchemy import create_engine, select

from tests.chaos import checks, producer
from tests.chaos.app import new_kit
from tests.chaos.clock import own_clock
from tests.chaos.cluster import Cluster
from tests.chaos.drills import Drills
from tests.chaos.faults import CLOCK_STEPS, Faults
from tests.chaos.ledger import Ledger
from tests.chaos.workflows import FLOWS, MESSAGES, send
from tests.chaos.workload import LEASE, effects
from tests.support.sql import sync_url

UNFINISHED = ["scheduled", "awaiting", "enqueued", "processing"]
CLOCKS_THAT_STEP = ("postgresql://", "redis://", "mysql://")  # SQLite reads the machine's, and MongoDB may be emulated


@dataclass
class Verdict:
    broken: dict[str, list[str]]
    accepted: int
    faults: Counter
    repeats: int
    crashed_out: int
    recoveries: list[checks.Recovery]
    peak_memory: int
    workflows: int  # that came to their last step


def fault_run(
    url,
    server,
    folder,
    *,
    seed,
    jobs,
    faults,
    pause=1.0,
    only=None,
    leave_out=(),
    producers=2,
    supervised=2,
    without="",
    patience=60,
    small_disk=None,
    open_transaction=False,
    more_faults=lambda cluster: [],
):
    """`server` is `None` for SQLite. A job is stranded if `patience` seconds pass with no job finishing.

    `only` and `leave_out` name faults and drills. `supervised` of the three workers run under `jobkit worker`.
    `more_faults` returns bound methods, which come once in each round and are waited out.
    """
    pick, ledger, happened = random.Random(seed), Ledger(), Counter()
    is_sql = url.startswith(("sqlite", "postgresql", "mariadb", "mysql"))
    per_round = round(jobs / (faults * pause) * producer.ROUND / producers)
    production = [per_round, *["in_a_transaction"] * is_sql, *["for_supervised_workers"] * bool(supervised)]
    if open_transaction:
        leave_out = (*leave_out, "restart_store", "kill_store")

    def is_wanted(name):
        return (only is None or name in only) and name not in leave_out

    with ExitStack() as stack:
        steps_clock = url.startswith(CLOCKS_THAT_STEP) and any(map(is_wanted, CLOCK_STEPS))
        clock = stack.enter_context(own_clock(server)) if steps_clock else None
        kit = new_kit(url=url, store_timeout=60)
        stack.callback(kit.close)
        kit.jobs.count()
        engine = stack.enter_context(_effects_database(url)) if is_sql else None
        if open_transaction:
            stack.enter_context(_one_transaction(url))
        with Cluster(url, server, ledger, folder, pick, production, producers, supervised, without) as cluster:
            overlapping, drills = Faults(cluster, pick, clock, small_disk), Drills(cluster, kit.jobs, pick)
            coming = _in_rounds(overlapping, drills, more_faults(cluster), pick, is_wanted)
            cluster.tend_until(lambda: len(ledger.runs) >= 20, "jobs ran")
            while happened.total() < faults or len(ledger.accepted) < jobs:
                cluster.await_work()
                (fault := next(coming))()
                happened[fault.__name__] += 1
                if fault.__self__ is overlapping:
                    cluster.tend(pause * pick.uniform(0.5, 1.5))
            cluster.heal()
            cluster.stop_producing()
            _send_the_rest(kit.jobs, ledger)
            if ledger.clock_steps:
                # A job that waits for an instant rightly waits for the clock, as do those behind it or a rate.
                if not _wait_for_none(["enqueued", "processing"], kit.jobs, cluster, patience, but_blocked=True):
                    cluster.surprises["stranded"].append("jobs waited for a clock that had stepped back")
                overlapping.catch_up_clock()
            _wait_for_none(UNFINISHED, kit.jobs, cluster, patience)
        stored = _stored(kit.jobs)
        applied = []
        if engine:
            engine.dispose()
            with engine.connect() as connection:
                applied = connection.execute(select(effects)).all()
    return Verdict(
        {**cluster.surprises, **checks.broken_promises(ledger, stored, applied)},
        len(ledger.accepted),
        happened,
        sum(
            len(runs) - len({run.attempt for run in runs}) for runs in ledger.runs.values() if runs[0].name not in FLOWS
        ),
        sum(job.state == "failed" and job.errors[-1:] == ["WorkerCrashed"] for job in stored.values()),
        list(checks.recoveries(ledger)),
        max(life.peak_memory for life in ledger.lives),
        sum(bool(flow.gave["last"]) for flow in ledger.workflows.values()),
    )


def _in_rounds(faults, drills, more, pick, is_wanted):
    """Each common kind comes once in a round. The drills and the rare kinds come in the first, and every fourth."""
    first, rare, common = (
        [kind for kind in kinds if is_wanted(kind.__name__)]
        for kinds in (drills.all(), faults.rare(), faults.common() + more)
    )
    if not (first or rare or common):
        raise ValueError("This store has none of the faults that were asked for.")
    while True:
        yield from first
        for kinds in (common + rare, common, common, common):
            yield from pick.sample(kinds, len(kinds))


@contextmanager
def _effects_database(url):
    engine = create_engine(sync_url(url))
    effects.create(engine)
    yield engine
    engine.dispose()


@contextmanager
def _one_transaction(url):
    """It keeps PostgreSQL from vacuuming. If anything ended it early, the commit raises."""
    with psycopg.connect(url) as connection:
        connection.execute("SELECT pg_current_xact_id()")
        yield
        connection.commit()


def _send_the_rest(jobs, ledger):
    """What was acknowledged is not sent again, as that could wake a job that had slept past it."""
    for job in [job for name in FLOWS for job in jobs.find(name=name, state=UNFINISHED, limit=None)]:
        sent = ledger.workflows[job.id].sent
        for number in range(MESSAGES):
            at = sent.get(str(number))
            if (not at or checks.in_a_failover(ledger, at - LEASE, at)) and send(jobs, job.id, number):
                sent[str(number)] = time.monotonic()


def _wait_for_none(states, jobs, cluster, patience, but_blocked=False):
    fewest, since = float("inf"), time.monotonic()
    while time.monotonic() - since < patience:
        jobs.pause_recurring("tick")
        cluster.tend(1)
        blocked = sum(each.waiting for each in jobs.limits()) if but_blocked else 0
        left = max(0, jobs.count(state=states) - blocked)
        if left == fewest == 0:
            return True
        if left < fewest:
            fewest, since = left, time.monotonic()
    return False


def _stored(jobs):
    stored, before = {}, None
    while page := jobs.find(limit=5000, before=before):
        before = page[-1].id
        for job in page:
            successes = sum(entry.state == "succeeded" for entry in job.history)
            errors = [entry.error.type for entry in job.history if entry.error]
            stored[job.id] = checks.Stored(str(job.state), job.result, successes, errors)
    return stored
