"""Throughput, failure rate and durations by job name."""

from jobkit_core.admin.statistics import by_name
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.visit import Visit

_HOURS = 24


def show(visit: Visit) -> Response:
    figures = by_name(visit.store, visit.tenant, _HOURS)
    return visit.page("job_types.html", types=sorted(figures.items(), key=lambda item: (-item[1].attempts, item[0])))
