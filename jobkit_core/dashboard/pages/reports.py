"""The pages that sum jobs up: the overview with its graph, failures by cause, batches, and statistics by job name."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic_core import from_json

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.admin.statistics import COARSE, FINE, HOUR, Series
from jobkit_core.dashboard.context import PageContext
from jobkit_core.dashboard.forms import Cursor, GraphRange, JobFilter, checked
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.pages.jobs import LIST_SECONDS, SEARCH_SECONDS, members_of, view_counts
from jobkit_core.model.job import AWAITING, BATCH_NAME, CANCELLED, FAILED, SUCCEEDED, Job
from jobkit_core.model.times import to_datetime
from jobkit_core.stores import Query

_LATEST_FAILURES = 5
_BATCHES_SHOWN = 25
_FAILURES_PER_READ = 250
_READING = 0.08  # seconds for which failures are read


class Range(NamedTuple):
    label: str
    bar: str
    series: Series
    step: int
    steps: int


_RANGES = {
    "live": Range("last 5 minutes", "5 seconds", FINE, FINE.slot, 60),
    "day": Range("last 24 hours", "15 minutes", COARSE, COARSE.slot, 96),
    "week": Range("last 7 days", "2 hours", COARSE, 2 * HOUR, 84),
}


def overview(ctx: PageContext) -> Response:
    chosen = checked(GraphRange, ctx.request.query).range.data or "live"
    return ctx.render(
        "overview.html",
        counts=view_counts(ctx),
        ranges=_RANGES,
        chosen=chosen,
        graph=_graph(ctx, _RANGES[chosen]),
        findings=needs_attention(ctx.admin),
        failed=ctx.infos(ctx.admin.find(Query(states=(FAILED,)), _LATEST_FAILURES)),
    )


def _graph(ctx: PageContext, span: Range) -> dict[str, object]:
    counts = ctx.admin.outcomes_over_time(span.series, span.step, span.steps)
    bars = [(to_datetime(start), outcomes) for start, outcomes in counts.items()]
    top = _round_top(max(outcomes.total() for outcomes in counts.values()))
    return {"range": span, "bars": bars, "totals": sum(counts.values(), Counter()), "top": top}


def _round_top(highest: int) -> int:
    """A round number whose half is whole too."""
    power = 10 ** (len(str(highest)) - 1)
    return int(next(top for factor in (1, 2, 3, 4, 6, 8, 10) if (top := factor * power) >= highest and top % 2 == 0))


@dataclass(slots=True)
class FailureGroup:
    latest: Job
    error_type: str
    count: int = 0


def failures(ctx: PageContext) -> Response:
    before = checked(Cursor, ctx.request.query).before.data or None
    query, deadline = Query(states=(FAILED,), before=before), time.monotonic() + _READING
    groups: dict[tuple[str, str], FailureGroup] = {}
    while True:
        page = ctx.admin.page(query, _FAILURES_PER_READ)
        for job in page.jobs:
            error_type = from_json(job.error)["type"] if job.error else ""
            group = groups.setdefault((job.name, error_type), FailureGroup(job, error_type))
            group.count += 1
            group.latest = max(group.latest, job, key=lambda each: each.finished_at or 0)
        query = replace(query, before=page.resume)
        has_more = page.resume and ctx.admin.count(query, cap=1)
        if not has_more or time.monotonic() > deadline:
            break
    largest_first = sorted(groups.values(), key=lambda group: -group.count)
    return ctx.render(
        "failures.html",
        rows=[(group, ctx.admin.registry.info(group.latest)) for group in largest_first],
        grouped=sum(group.count for group in largest_first),
        before=before,
        resume_before=page.resume if has_more else None,
    )


def batches(ctx: PageContext) -> Response:
    """One list for each state, so that an open batch shows first however old it is."""
    form = checked(JobFilter, ctx.request.query)
    chosen, before = form.state.data, form.before.data or None
    query, seconds = Query(name=BATCH_NAME, before=before), SEARCH_SECONDS if chosen else LIST_SECONDS / 2
    lists = {}
    for state in (AWAITING, FAILED, CANCELLED, SUCCEEDED):
        if chosen in ("", state):
            found = ctx.admin.search(replace(query, states=(state,)), _BATCHES_SHOWN, seconds)
            lists[state] = found, [(ctx.admin.registry.info(job), members_of(ctx, job)) for job in found.jobs]
    return ctx.render("batches.html", lists=lists, chosen=chosen)


def job_types(ctx: PageContext) -> Response:
    by_name = ctx.admin.statistics_by_name(hours=24)
    return ctx.render("job_types.html", rows=sorted(by_name.items(), key=lambda item: (-item[1].attempts, item[0])))
