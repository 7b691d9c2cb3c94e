"""The list of jobs, with its search."""

from dataclasses import replace

from jobkit_core.admin import scan
from jobkit_core.dashboard.context import MOST_COUNTED, PageContext
from jobkit_core.dashboard.forms import RETRIES, JobFilter, checked
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.rendering import number
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import FAILED, SCHEDULED, State
from jobkit_core.model.text import storable
from jobkit_core.stores import Order, Query

_PAGE_SIZE = 50

# How many seconds a page may look for jobs: at first, and when someone searches for a text or asks for more.
LIST_SECONDS = 0.04
SEARCH_SECONDS = 1.2


def job_list(ctx: PageContext) -> Response:
    form = checked(JobFilter, ctx.request.query)
    if (job_id := parse_id(form.q.data)) and ctx.admin.get([job_id]):
        return ctx.redirect(ctx.url(f"/jobs/{job_id}"))
    names = _known_names(ctx)
    form.name.data = _spelled_as_known(form.name.data or "", names)
    query, is_search = form.query(), bool(form.given.keys() - {"state"})
    whole = replace(query, before=None)
    if by_failure := whole == Query(states=(FAILED,), cause=query.cause):
        found = _latest_failures(ctx, whole, form.failed_at.data, query.before)
    else:
        found = ctx.admin.search(query, _PAGE_SIZE, SEARCH_SECONDS if query.text or query.before else LIST_SECONDS)
    counts = {} if is_search else view_counts(ctx)
    return ctx.render(
        "jobs.html",
        form=form,
        is_search=is_search,
        found=found,
        failed_at=by_failure and found.jobs and found.jobs[-1].finished_at,
        total=counts.get(form.state.data or "") or _total(ctx, query, found),
        jobs=ctx.infos(found.jobs),
        counts=counts,
        names=names if ctx.admin.tenant is None else [],
        suggestions=_suggestions(ctx, form.q.data or "", names),
    )


def _total(ctx: PageContext, query: Query, found: scan.Found) -> str:
    """How many jobs match, on all pages."""
    listed = len(found.jobs)
    if not (found.resume_before or query.before):
        return number(listed)
    if found.timed_out and not query.before:  # a count has less time, and would not get as far
        return f"{listed:,}+"
    return _quick_count(ctx, replace(query, before=None), at_least=listed)


def _latest_failures(ctx: PageContext, query: Query, failed_at: int | None, before: str | None) -> scan.Found:
    cursor = (failed_at, before) if failed_at and before else None
    jobs, resume = ctx.admin.page(replace(query, order=Order.FAILED, failed_before=cursor), _PAGE_SIZE + 1)
    shown = jobs[:_PAGE_SIZE]
    return scan.Found(shown, shown[-1].id if shown and (resume or jobs != shown) else None)


def view_counts(ctx: PageContext) -> dict[str, str]:
    counts = {state.value: _quick_count(ctx, Query(states=(state.value,))) for state in State if state != FAILED}
    counts[FAILED] = number(ctx.failed_count, MOST_COUNTED)
    return counts | {RETRIES: _quick_count(ctx, Query(states=(SCHEDULED,), retried=True))}


def _quick_count(ctx: PageContext, query: Query, at_least: int = 0) -> str:
    counted = ctx.admin.count_within(query, LIST_SECONDS / 2, MOST_COUNTED)
    return f"{max(counted.jobs, at_least):,}+" if counted.stopped_at else number(counted.jobs, MOST_COUNTED)


def _known_names(ctx: PageContext) -> list[str]:
    handled = (name for worker in ctx.admin.workers.registered() for name in worker.profile.job_names)
    return sorted({*ctx.admin.registry.by_name, *handled})


def _spelled_as_known(typed: str, names: list[str]) -> str:
    alike = [name for name in names if name.casefold() == typed.casefold()]
    return alike[0] if len(alike) == 1 else typed


def _suggestions(ctx: PageContext, text: str, names: list[str]) -> dict[str, str]:
    """People type a name, a queue or a correlation id into the text box too, so those filters are suggested."""
    if not text:
        return {}
    suggestions = {}
    if ctx.admin.count(Query(correlation_id=storable(text)), cap=1):
        suggestions["correlation_id"] = text
    if (name := _spelled_as_known(text, names)) in names:
        suggestions["name"] = name
    if ctx.admin.is_known_queue(text):
        suggestions["queue"] = text
    return suggestions
