"""Failed jobs, grouped by job name and error type."""

import time
from dataclasses import dataclass, replace

from pydantic_core import from_json

from jobkit_core.dashboard.forms import Cursor, checked
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.job import FAILED, Job
from jobkit_core.stores.query import Query

_STEP = 250
_READING = 0.08  # seconds


@dataclass(slots=True)
class Group:
    latest: Job
    error_type: str
    count: int = 0


def show(visit: Visit) -> Response:
    before = checked(Cursor, visit.request.query).before.data or None
    query = Query(states=(FAILED,), tenant=visit.tenant, before=before)
    groups: dict[tuple[str, str], Group] = {}
    deadline, resume_before = time.monotonic() + _READING, None
    while True:
        page = visit.store.page(query, _STEP)
        for job in page.jobs:
            error_type = from_json(job.error)["type"] if job.error else ""
            group = groups.setdefault((job.name, error_type), Group(job, error_type))
            group.count += 1
            if (job.finished_at or 0) > (group.latest.finished_at or 0):
                group.latest = job
        query = replace(query, before=page.resume)
        if not (page.resume and visit.store.count(query, cap=1)):
            break
        if time.monotonic() > deadline:
            resume_before = query.before
            break
    largest_first = sorted(groups.values(), key=lambda group: -group.count)
    return visit.page(
        "failures.html",
        groups=[(group, visit.backend.registry.info(group.latest)) for group in largest_first],
        grouped=sum(group.count for group in largest_first),
        before=before,
        resume_before=resume_before,
    )
