"""Counts, the graph, and what needs attention."""

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.dashboard.forms import GraphRange, checked
from jobkit_core.dashboard.graphs import RANGES, graph
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.pages.jobs import view_counts
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.job import FAILED
from jobkit_core.stores.query import Query

_LATEST_FAILURES = 5


def show(visit: Visit) -> Response:
    chosen = checked(GraphRange, visit.request.query).range.data or "live"
    failed = visit.store.find(Query(states=(FAILED,), tenant=visit.tenant), _LATEST_FAILURES)
    return visit.page(
        "overview.html",
        counts=view_counts(visit),
        ranges=RANGES,
        chosen=chosen,
        graph=graph(visit.store, visit.tenant, RANGES[chosen]),
        findings=needs_attention(visit.backend, visit.tenant),
        failed=[visit.backend.registry.info(job) for job in failed],
    )
