"""How Redis stores and indexes jobs, and how the scripts take and return them.

A job is stored as a record and a body. The body is a JSON array of the fields that never change. The record is
`run_at` in 18 digits, the job's memberships of indexes, and its contents: the version, a claim's stamp or `null`, and a
JSON array of `UPDATE_FIELDS`. A claim rewrites only the version and the stamp, which `jobs_in` applies to the job.

A membership is a JSON array. With `[index]`, the sorted set's member is the job's id. With `[index, prefix, suffix]`,
it is `prefix`, `run_at` in 18 digits, the id and `suffix`, so that the index sorts by time.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

from pydantic_core import from_json, to_json

from jobkit_core.model.job import ENQUEUED, MAX_PRIORITY, PROCESSING, SCHEDULED, Job, fixed_values, update_values
from jobkit_core.stores.contract import PAGE_BYTES, Claim
from jobkit_core.stores.query import INDEXES, Query

_ANY_JOB = Query()

_indexed_values = attrgetter(
    "state", "name", "queue", "priority", "tenant", "batch_id", "unsettled", "parked_on", "unique_key"
)


def _id_and_record(job: Job, version: int) -> bytes:
    return b"%b\n%018d%b%d,null,%b" % (
        job.id.encode(),
        job.run_at if job.run_at > 0 else 0,
        _changing_memberships(_indexed_values(job)),
        version,
        to_json(update_values(job)),
    )


def to_insert(jobs: Sequence[Job]) -> bytes:
    lines: list[bytes] = []
    for job in jobs:
        lines += (_id_and_record(job, job.version), to_json(fixed_values(job)), _fixed_memberships(job))
    return b"\n".join(lines)


def to_update(jobs: Sequence[Job]) -> bytes:
    return b"\n".join([_id_and_record(job, job.version + 1) for job in jobs])


def to_delete(jobs: Sequence[Job]) -> bytes:
    return b"\n".join([b"%b\n%d\n%b" % (job.id.encode(), job.version, _fixed_memberships(job)) for job in jobs])


def to_claim(claim: Claim) -> tuple[object, ...]:
    stamp = to_json((claim.now, claim.owner, claim.token))
    return claim.queue, claim.limit, claim.min_priority, to_json(list(claim.skip_names)), stamp, PAGE_BYTES


def jobs_in(reply: list[bytes]) -> list[Job]:
    values = iter(from_json(b"[%b]" % b",".join(reply)))
    jobs = []
    for version, stamp, changing, body in zip(values, values, values, values, strict=True):
        job = Job(*changing, *body)
        job.version = version
        if stamp:
            job.state = PROCESSING
            job.started_at, job.owner, job.token = stamp
        jobs.append(job)
    return jobs


@lru_cache(1024)
def _changing_memberships(values: tuple[Any, ...]) -> bytes:
    """The job's memberships now and, if it is enqueued, those after a claim. A tab ends each list."""
    once_claimed = _memberships((PROCESSING, *values[1:])) if values[0] == ENQUEUED else b""
    return b"%b\t%b\t" % (_memberships(values), once_claimed)


def _memberships(values: tuple[Any, ...]) -> bytes:
    state, name, queue, priority, tenant, batch_id, unsettled, parked_on, unique_key = values
    memberships = [
        [f"enqueued:{queue}" if state == ENQUEUED else f"state:{state}"],
        state == ENQUEUED and [f"ready:{queue}", f"{MAX_PRIORITY - priority:03d}", name],
        state == SCHEDULED and ["due", "", ""],
        tenant and [f"tenant:{state}:{tenant}"],
        batch_id and [f"batch:{state}:{batch_id}"],
        unsettled and ["unsettled"],
        parked_on and [f"parked:{parked_on}"],
        unique_key and [f"key:{unique_key}"],
    ]
    return to_json([each for each in memberships if each])


def _fixed_memberships(job: Job) -> bytes:
    """Those that last until the job is deleted."""
    if not (job.parents or job.correlation_id or job.idempotency_key):
        return b"[]"
    memberships = [
        job.correlation_id and [f"correlation:{job.correlation_id}"],
        job.idempotency_key and [f"key:{job.idempotency_key}"],
        *([f"parent:{parent}"] for parent in job.parent_ids),
    ]
    return to_json([each for each in memberships if each])


def key_indexes(job: Job) -> list[str]:
    return [f"key:{key}" for key in (job.idempotency_key, job.unique_key) if key]


def indexes_for(query: Query) -> tuple[list[str], bool]:
    """The indexes that hold every match, and whether they hold nothing else between the query's bounds on ids."""
    states, field = query.every_state, query.narrowest_field

    def covering(indexes: list[str], *covered: str) -> tuple[list[str], bool]:
        unset = {name: getattr(_ANY_JOB, name) for name in ("before", "after", "order", *covered)}
        return indexes, replace(query, **unset) == _ANY_JOB

    if field == "unsettled":
        return covering(["unsettled"], field)
    if field in ("batch_id", "tenant"):
        return covering([f"{INDEXES[field]}:{state}:{getattr(query, field)}" for state in states], field, "states")
    if field:
        return covering([f"{INDEXES[field]}:{getattr(query, field)}"], field)
    if query.queue and query.states == (ENQUEUED,):
        return covering([f"enqueued:{query.queue}"], "queue", "states")
    if query.queue:
        return [f"enqueued:{query.queue}" if state == ENQUEUED else f"state:{state}" for state in states], False
    return covering([f"state:{state}" for state in states], "states")


def prefilter(query: Query) -> tuple[bytes, str]:
    """Text that every match has in its body, so the script can skip other jobs. For "fold", see `operations.range`."""
    if query.text is not None:
        return to_json(query.needle)[1:-1], "fold"
    label = query.name or (query.states != (ENQUEUED,) and query.queue)
    return to_json(label) if label else b"", ""
