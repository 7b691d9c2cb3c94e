"""Jobs as the scripts take and return them.

A record is `run_at` in 18 digits, the job's places in the indexes, and then its contents: the version, the stamp of
a claim or `null`, and a JSON array of `UPDATE_FIELDS`. A claim changes only the first two, and leaves the rest to be
worked out here. A body is a JSON array of the other fields.
"""

from collections.abc import Sequence

from pydantic_core import from_json, to_json

from jobkit_core.model.job import ENQUEUED, PROCESSING, Job, fixed_values, update_values
from jobkit_core.stores.contract import PAGE_BYTES, Claim
from jobkit_core.stores.query import Query
from jobkit_core.stores.redis.indexes import places_for_life, places_now_and_once_claimed, what_places


def _id_and_record(job: Job, version: int) -> bytes:
    return b"%b\n%018d%b%d,null,%b" % (
        job.id.encode(),
        job.run_at if job.run_at > 0 else 0,
        places_now_and_once_claimed(what_places(job)),
        version,
        to_json(update_values(job)),
    )


def to_insert(jobs: Sequence[Job]) -> bytes:
    lines: list[bytes] = []
    for job in jobs:
        lines += (_id_and_record(job, job.version), to_json(fixed_values(job)), places_for_life(job))
    return b"\n".join(lines)


def to_update(jobs: Sequence[Job]) -> bytes:
    return b"\n".join([_id_and_record(job, job.version + 1) for job in jobs])


def to_delete(jobs: Sequence[Job]) -> bytes:
    return b"\n".join([b"%b\n%d\n%b" % (job.id.encode(), job.version, places_for_life(job)) for job in jobs])


def to_claim(claim: Claim) -> tuple[object, ...]:
    stamp = to_json((claim.now, claim.owner, claim.token))
    return claim.queue, claim.limit, claim.min_priority, to_json(list(claim.skip_names)), stamp, PAGE_BYTES


def clue_for(query: Query) -> tuple[bytes, str]:
    """Text that every match has in its body. With the second value, that is in lower case and may be in its record."""
    if query.text is not None:
        return to_json(query.needle)[1:-1], "fold"
    label = query.name or (query.states != (ENQUEUED,) and query.queue)
    return to_json(label) if label else b"", ""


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
