"""Changes to the ticked jobs, or to all that match. The first POST asks, with the number; the second acts."""

import time
from dataclasses import replace
from http import HTTPStatus
from typing import cast

from jobkit_core.admin import scan, wording
from jobkit_core.admin.actions import Action, Confirmed
from jobkit_core.dashboard.context import PageContext
from jobkit_core.dashboard.forms import BulkChange, checked
from jobkit_core.dashboard.messages import HttpError, Response
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import CANCELLED, FAILED, FINISHED, PROCESSING, SCHEDULED, UNFINISHED, State
from jobkit_core.stores import Query

# Seconds. gunicorn ends a worker whose request takes 30, so what is left by then is asked about again.
_COUNTING = 5.0
_ACTING = 20.0

_SHOWN = 5
_APPLIES_TO = {
    "retry": (SCHEDULED, FAILED, CANCELLED),
    "cancel": UNFINISHED,
    "delete": tuple(state.value for state in State if state != PROCESSING),
}


def change(ctx: PageContext) -> Response:
    form = checked(BulkChange, ctx.form)
    action = cast(Action, form.action.data)
    query = form.query()
    states = tuple(state for state in _APPLIES_TO[action] if state in query.every_state)
    if not states:
        return _back(ctx, form, wording.outcome(action, 0, 1))
    in_scope = _change_ticked if form.scope.data == "ticked" else _change_matching
    return in_scope(ctx, form, action, replace(query, states=states), form.counted_at.data or ctx.admin.now())


def _change_ticked(ctx: PageContext, form: BulkChange, action: Action, query: Query, counted_at: int) -> Response:
    ids = [job_id for each in ctx.form.getlist("id") if (job_id := parse_id(each))]
    if len(ids) < len(ctx.form.getlist("id")):
        raise HttpError(HTTPStatus.BAD_REQUEST, "Each id must be a job's id.")
    ticked = ctx.admin.get(ids)[::-1]
    if not ticked:
        return _back(ctx, form, "Those jobs are gone." if ids else "Tick at least one job first.")
    jobs = [job for job in ticked if job.state in query.states]
    if form.confirmed.data:
        jobs = Confirmed(len(jobs), counted_at).among(jobs, query)
        ctx.audit(action, [job.id for job in jobs])
        changed = ctx.admin.apply(action, jobs)
        return _back(ctx, form, _outcome(action, changed, len(jobs), len(ticked)))
    if jobs:
        selection = [("counted_at", counted_at), *(("id", job.id) for job in jobs)]
        examples = ctx.infos(jobs[:_SHOWN])
        return ctx.render("confirm.html", form=form, count=len(jobs), examples=examples, selection=selection)
    refused = [job for job in ticked if job.state not in _APPLIES_TO[action]]
    return _back(ctx, form, _outcome(action, 0, len(refused), len(ticked)))


def _change_matching(ctx: PageContext, form: BulkChange, action: Action, query: Query, counted_at: int) -> Response:
    # When it asks about the rest, the number leaves out the jobs that have finished since the first question.
    finished_before = counted_at + 1 if set(query.states) <= set(FINISHED) else None
    query = replace(query, after=form.after.data or None, finished_before=finished_before)
    if not (form.confirmed.data and form.counted.data):
        return _confirm_matching(ctx, form, query, counted_at)
    confirmed = Confirmed(form.counted.data, counted_at)
    deadline, matched, changed = time.monotonic() + _ACTING, 0, 0
    try:
        for matched, changed in ctx.admin.apply_to_matching(action, query, confirmed):
            if matched < confirmed.jobs and time.monotonic() > deadline:
                return _confirm_matching(ctx, form, query, counted_at, wording.outcome(action, changed, matched))
    finally:
        ctx.audit(action, {"matching": form.given, "changed": changed})
    return _back(ctx, form, _outcome(action, changed, matched, confirmed.jobs))


def _outcome(action: Action, changed: int, tried: int, chosen: int) -> str:
    return wording.with_left_alone(wording.outcome(action, changed, tried), chosen - tried)


def _confirm_matching(
    ctx: PageContext, form: BulkChange, query: Query, counted_at: int, done: str | None = None
) -> Response:
    found = ctx.admin.search(query, _SHOWN, _COUNTING / 2)
    if not found.jobs:
        partly = "No job that this applies to was found in time. Narrow the search."
        return _back(ctx, form, done or (partly if found.resume_before else "No job that matches can take that."))
    query = scan.up_to(query, found.jobs[0])
    counted = ctx.admin.count_within(query, _COUNTING / 2)
    bounds = {"before": query.before, "after": counted.stopped_at or query.after, "counted_at": counted_at}
    return ctx.render(
        "confirm.html",
        form=form,
        count=counted.jobs,
        examples=ctx.infos(found.jobs),
        selection=[*bounds.items(), ("counted", counted.jobs)],
        done=done,
        partial=bool(counted.stopped_at),
    )


def _back(ctx: PageContext, form: BulkChange, notice: str) -> Response:
    return ctx.redirect(ctx.url("/jobs", **form.given), notice)
