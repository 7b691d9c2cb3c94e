"""The route table, which every adapter registers as it stands."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, get_args

from jobkit_core.admin.actions import Action
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.pages import bulk, jobs, operations, reports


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
    Route("overview", "GET", "", reports.overview),
    Route("jobs", "GET", "/jobs", jobs.job_list),
    Route("job", "GET", "/jobs/{job_id}", jobs.job_details),
    *(
        Route(f"{action}_job", "POST", f"/jobs/{{job_id}}/{action}", partial(jobs.change_job, action=action))
        for action in get_args(Action)
    ),
    Route("change_jobs", "POST", "/bulk", bulk.change),
    Route("failures", "GET", "/failures", reports.failures),
    Route("queues", "GET", "/queues", operations.queues),
    Route("pause_queue", "POST", "/queues/pause", partial(operations.pause_queue, paused=True)),
    Route("resume_queue", "POST", "/queues/resume", partial(operations.pause_queue, paused=False)),
    Route("recurring", "GET", "/recurring", operations.schedules),
    Route("trigger_recurring", "POST", "/recurring/trigger", operations.trigger_schedule),
    Route("pause_recurring", "POST", "/recurring/pause", partial(operations.pause_schedule, paused=True)),
    Route("resume_recurring", "POST", "/recurring/resume", partial(operations.pause_schedule, paused=False)),
    Route("remove_recurring", "POST", "/recurring/remove", operations.remove_schedule),
    Route("batches", "GET", "/batches", reports.batches),
    Route("workers", "GET", "/workers", operations.workers),
    Route("job_types", "GET", "/types", reports.job_types),
]
