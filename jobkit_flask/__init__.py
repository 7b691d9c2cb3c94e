"""JobKit for Flask."""

from jobkit_core.model.errors import needing_extra

with needing_extra("flask", "flask"):
    from jobkit_flask.extension import JobKit
    from jobkit_flask.injection import current_jobs, inject

__all__ = ["JobKit", "current_jobs", "inject"]
