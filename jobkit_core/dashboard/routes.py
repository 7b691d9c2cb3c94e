"""The route table, which every mount registers as it stands."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, get_args

from jobkit_core.admin.bulk import Action
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.pages import (
    batches,
    bulk,
    failures,
    job,
    job_types,
    jobs,
    overview,
    queues,
    recurring,
    workers,
)


class Route(NamedTuple):
    """`pattern` has no trailing slash, and matches with or without one. A GET changes nothing."""

    name: str
    method: Literal["GET", "POST"]
    pattern: str
    page: Callable[..., Response]

    def arguments(self, path: str) -> list[str]:
        """The segments of a path that stand for the pattern's placeholders."""
        segments = zip(reversed(self.pattern.split("/")), reversed(path.rstrip("/").split("/")), strict=False)
        return [segment for placeholder, segment in segments if placeholder.startswith("{")][::-1]


ROUTES = [
    Route("overview", "GET", "", overview.show),
    Route("jobs", "GET", "/jobs", jobs.show),
    Route("job", "GET", "/jobs/{job_id}", job.show),
    *(
        Route(f"{action}_job", "POST", f"/jobs/{{job_id}}/{action}", partial(job.change, action=action))
        for action in get_args(Action)
    ),
    Route("change_jobs", "POST", "/bulk", bulk.change),
    Route("failures", "GET", "/failures", failures.show),
    Route("queues", "GET", "/queues", queues.show),
    Route("pause_queue", "POST", "/queues/pause", partial(queues.switch, paused=True)),
    Route("resume_queue", "POST", "/queues/resume", partial(queues.switch, paused=False)),
    Route("recurring", "GET", "/recurring", recurring.show),
    Route("trigger_recurring", "POST", "/recurring/trigger", recurring.trigger),
    Route("pause_recurring", "POST", "/recurring/pause", partial(recurring.switch, paused=True)),
    Route("resume_recurring", "POST", "/recurring/resume", partial(recurring.switch, paused=False)),
    Route("remove_recurring", "POST", "/recurring/remove", recurring.remove),
    Route("batches", "GET", "/batches", batches.show),
    Route("workers", "GET", "/workers", workers.show),
    Route("job_types", "GET", "/types", job_types.show),
]
