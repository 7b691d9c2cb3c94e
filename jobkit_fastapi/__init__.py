"""JobKit for FastAPI."""

from jobkit_core.model.errors import needing_extra

with needing_extra("fastapi", "fastapi"):
    from jobkit_fastapi.extension import JobKit
    from jobkit_fastapi.middleware import AsyncJobs, Jobs, get_async_jobs, get_jobs

__all__ = ["AsyncJobs", "JobKit", "Jobs", "get_async_jobs", "get_jobs"]
