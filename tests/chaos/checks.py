"""Compares the ledger with the store. Each check yields the broken promises that it finds."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from functools import cache
from itertools import combinations, permutations
from typing import NamedTuple

from tests.chaos.real_work import TIMEOUT
from tests.chaos.workflow_checks import WORKFLOW_CHECKS
from tests.chaos.workflows import FLOWS
from tests.chaos.workload import AT_ONCE, GRACE, LEASE, PER_SECOND, SLOTS, SLOWDOWN

MOST_MEMORY = 250 * 2**20
# These are far longer than what JobKit needs, so that a busy machine breaks no check.
TIME_TO_STORE = 1.5 * LEASE
TIME_TO_KILL = 10 * SLOWDOWN
TIME_TO_EXIT = 10  # what the supervisor grants a process that has stopped, for the app's own shutdown
TIME_TO_FOLLOW_THE_CLOCK = 50  # a process reads it every 15 seconds, and an outage can make it miss a reading or two


class Stored(NamedTuple):
    state: str
    result: object
    successes: int
    errors: list[str]  # the types in its history


@cache
def _lapses(life):
    return life.lapses()


def _next_lapse(run):
    # A worker may be frozen between its look at the lease and its first line in the ledger.
    return min((start for start, end in _lapses(run.life) if end > run.started_at - LEASE), default=math.inf)


def held_until(run):
    """When the attempt ended, its process did, or its lease lapsed."""
    return min(run.ended_at, run.life.ended_at, _next_lapse(run))


def kept_its_job(run):
    """Whether its lease held from its start to the end of its process."""
    return _next_lapse(run) >= run.life.ended_at


def in_a_failover(ledger, start, end):
    return any(start < until and end > since for since, until in ledger.failovers)


def claimed_in_a_failover(ledger, runs):
    """Such a claim may be lost. The job then runs again, even at once and under the same number."""
    return any(in_a_failover(ledger, run.started_at - LEASE, run.started_at) for run in runs)


def lost(ledger, stored, effects):
    for job_id, call in ledger.accepted.items():
        if job_id not in stored and not in_a_failover(ledger, *call):
            yield job_id
    for job_id, job in stored.items():
        if job.state == "succeeded" and job.result is not None and job_id not in ledger.runs:
            yield f"{job_id} succeeded without running"


def stranded(ledger, stored, effects):
    unfinished = ("scheduled", "awaiting", "enqueued", "processing")
    yield from (f"{job_id} is {job.state}" for job_id, job in stored.items() if job.state in unfinished)


def ran_after_a_rollback(ledger, stored, effects):
    yield from ledger.withdrawn.intersection([*stored, *ledger.runs])


def overlapped(ledger, stored, effects):
    for job_id, runs in ledger.runs.items():
        for one, other in () if claimed_in_a_failover(ledger, runs) else combinations(runs, 2):
            if max(one.started_at, other.started_at) < min(held_until(one), held_until(other)):
                yield f"{job_id}, claims {one.claim} and {other.claim}"


def taken_from_a_live_worker(ledger, stored, effects):
    """An attempt returned, and its worker worked on under an unbroken lease, yet the job ran again."""
    for job_id, runs in ledger.runs.items():
        # A stop may overtake the end of an async or isolated attempt, and an effect's commit may fail.
        if runs[0].name in ("Work", "Limited", "Paced", "Tick") and not claimed_in_a_failover(ledger, runs):
            for one, other in permutations(runs, 2):
                worked_until = min(one.life.ended_at, _next_lapse(one))
                if one.returned and one.claim < other.claim and other.started_at + LEASE < worked_until:
                    yield f"{job_id}, claims {one.claim} and {other.claim}"


def fenced_write_landed(ledger, stored, effects):
    for job_id, runs in ledger.runs.items():
        job = None if claimed_in_a_failover(ledger, runs) else stored.get(job_id)
        if job and (job.successes > 1 or (job.state == "succeeded" and job.result != max(run.claim for run in runs))):
            yield f"{job_id}: {job}, claims {[run.claim for run in runs]}"


def effect_not_exactly_once(ledger, stored, effects):
    claims = defaultdict(list)
    for job_id, claim in effects:
        claims[job_id].append(claim)
    for job_id, runs in ledger.runs.items():
        job = stored.get(job_id)
        if job and runs[0].name == "Effect" and claims[job_id] != [job.result] * (job.state == "succeeded"):
            yield f"{job_id}: {job}, effects of claims {claims[job_id]}"


def limit_exceeded(ledger, stored, effects):
    runs = [run for runs in ledger.runs.values() for run in runs if run.name in ("Limited", "Paced")]
    spans = [(run.started_at, held_until(run)) for run in runs if run.name == "Limited"]
    running = 0
    for at, change in sorted(edge for start, end in spans if start < end for edge in ((start, 1), (end, -1))):
        running += change
        if running > AT_ONCE and not in_a_failover(ledger, at - 2 * LEASE, at):
            yield f"{running} at once at {at}"
    starts = sorted(run.started_at for run in runs if run.name == "Paced")
    for first, at in enumerate(starts):
        # A rate's window is on the store's clock, so a step forward ends it early.
        stepped = any(-1 < at - step < TIME_TO_FOLLOW_THE_CLOCK for step in ledger.clock_steps)
        if stepped or in_a_failover(ledger, at - LEASE, at + 1):
            continue
        # A stalled worker notes its starts late, which can move a slotful of them into the next window.
        if (count := bisect_right(starts, at + 0.9) - first) > PER_SECOND + SLOTS:
            yield f"{count} starts in a second at {at}"


def doubled(ledger, stored, effects):
    ticks = Counter(runs[0].tick for runs in ledger.runs.values() if runs[0].name == "Tick")
    yield from (f"the tick at {tick}" for tick, jobs in ticks.items() if jobs > 1)
    # A job that is gone is for `lost` to judge.
    yield from (f"the key {key}" for key, ids in ledger.keyed.items() if sum(each in stored for each in ids) > 1)


def ran_too_early(ledger, stored, effects):
    for child, parents in ledger.parents.items():
        for run in ledger.runs.get(child, ()):
            for parent in () if claimed_in_a_failover(ledger, [run]) else parents:
                job = stored.get(parent)
                ends = [each.ended_at for each in ledger.runs.get(parent, ()) if job and each.claim == job.result]
                if not (ends and ends[0] <= run.started_at):
                    yield f"{child} before {parent}"


def _repeats(ledger):
    """The attempts that returned, in a process that a drill then ended, and whose job ran again all the same."""
    for job_id, runs in ledger.runs.items():
        for run in runs if len(runs) > 1 and runs[0].name != "Effect" else ():  # its commit may still fail
            ran_again = any(other.claim > run.claim for other in runs)
            had_time = _next_lapse(run) >= min(run.life.ended_at, run.ended_at + TIME_TO_STORE)
            if ran_again and run.returned and run.started_at > run.life.calm_since and had_time:
                yield job_id, run


def repeated_after_a_clean_stop(ledger, stored, effects):
    for job_id, run in _repeats(ledger):
        if run.life.stopped_at and run.ended_at < run.life.stopped_at + GRACE:
            yield f"{job_id}, a {run.name}"


def repeated_long_after_it_ended(ledger, stored, effects):
    for job_id, run in _repeats(ledger):
        if run.life.killed_at and run.ended_at < run.life.killed_at - TIME_TO_STORE:
            yield f"{job_id} ended {run.life.killed_at - run.ended_at:.1f} s before the kill"


def retry_used_without_cause(ledger, stored, effects):
    for job_id, runs in ledger.runs.items():
        errors = set(stored[job_id].errors if job_id in stored else ()) - {"MeantToFail", "WorkerCrashed"}
        match runs[0].name:
            case "Effect" | "Hanging" | "HangingWithGil" | "IsolatedHanging":  # these have checks of their own
                continue
            case name if name in FLOWS and ledger.workflows[job_id].transacts:  # its own database may be away
                continue
            case "Forking":
                errors.discard("OSError")  # a pool's locks are files, which a full disk refuses
            case "Late" if any(min(run.life.ended_at, _next_lapse(run)) < run.ended_at + LEASE for run in runs):
                errors.discard("JobTimeout")  # it was overdue, and a fault kept its outcome from the store
        if errors:
            yield f"{job_id}, a {runs[0].name}: {sorted(errors)}"


def descendant_survived(ledger, stored, effects):
    for each in ledger.descendants:
        if each.life.ended_at > each.parent.ended_at + TIME_TO_KILL:
            yield f"one of {each.job_id} outlived its worker by {each.life.ended_at - each.parent.ended_at:.0f} s"
        runs = ledger.runs.get(each.job_id, ())
        if all("Hanging" in run.name and (run.life is not each.parent or kept_its_job(run)) for run in runs):
            for run in runs:
                if run.attempt > 1 and each.life.ended_at > run.started_at + LEASE:
                    yield f"one of {each.job_id} ran beside the next attempt"


def stalled_call_repeated(ledger, stored, effects):
    for job_id, runs in ledger.runs.items():
        if runs[0].name == "Stalling" and len(runs) > 1:
            yield f"{job_id} started {len(runs)} times"


def hang_not_ended(ledger, stored, effects):
    """The first attempt must start once, be killed soon after its timeout, and count as failed."""
    for job_id, runs in ledger.runs.items():
        if "Hanging" in runs[0].name and (job := stored.get(job_id)):
            first = [run for run in runs if run.attempt == 1]
            # A busy machine can make any lease lapse. But to renew that of a stalled process is the supervisor's task.
            if runs[0].name != "HangingWithGil" and not all(map(kept_its_job, first)):
                continue
            lasted = max((run.life.ended_at - run.started_at for run in first), default=0)
            longest = TIMEOUT + TIME_TO_KILL + (TIME_TO_EXIT if runs[0].name == "Hanging" else 0)
            if len(first) > 1 or lasted > longest or not job.errors:
                yield f"{runs[0].name} {job_id}: {len(first)} first attempts, of up to {lasted:.0f} s, and {job}"


def not_isolated(ledger, stored, effects):
    runs = [(job_id, run) for job_id, runs in ledger.runs.items() for run in runs]
    lives = {run.life: [] for _, run in runs if run.name.startswith("Isolated")}
    for job_id, run in runs:
        lives.get(run.life, []).append((job_id, run))
    for together in lives.values():
        together.sort(key=lambda each: each[1].started_at)
        running = []
        for job_id, run in together:
            running = [*(other for other in running if other.ended_at > run.started_at), run]
            if len(running) > 1 and any(other.name.startswith("Isolated") for other in running):
                yield f"{job_id} made {[other.name for other in running]} in one process"


def too_much_memory(ledger, stored, effects):
    yield from (f"{life.peak_memory >> 20} MB" for life in ledger.lives if life.peak_memory > MOST_MEMORY)


CHECKS = [
    lost,
    stranded,
    ran_after_a_rollback,
    overlapped,
    taken_from_a_live_worker,
    fenced_write_landed,
    effect_not_exactly_once,
    limit_exceeded,
    doubled,
    ran_too_early,
    repeated_after_a_clean_stop,
    repeated_long_after_it_ended,
    retry_used_without_cause,
    descendant_survived,
    stalled_call_repeated,
    hang_not_ended,
    not_isolated,
    too_much_memory,
    *WORKFLOW_CHECKS,
]


def broken_promises(ledger, stored, effects):
    found = {check.__name__: list(check(ledger, stored, effects)) for check in CHECKS}
    return {name: cases for name, cases in found.items() if cases}


class Recovery(NamedTuple):
    seconds: float
    served: float  # those of them in which some worker's heartbeats were succeeding


def recoveries(ledger):
    """From a `kill -9` to the next start of each job that it interrupted, but for those that wait for a limit."""
    served = _merged(span for life in ledger.lives for span in life.served())
    for runs in ledger.runs.values():
        for run in runs if len(runs) > 1 and runs[0].name not in ("Limited", "Paced") else ():
            killed_at = run.life.killed_at
            later = [other.started_at for other in runs if other.claim > run.claim]
            if killed_at and later and held_until(run) >= killed_at:
                again = min(later)
                overlaps = (min(end, again) - max(start, killed_at) for start, end in served)
                yield Recovery(again - killed_at, sum(seconds for seconds in overlaps if seconds > 0))


def _merged(spans):
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
