"""Changes to the ticked jobs, or to all that match. The first POST asks, with the number; the second acts."""

import time
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import cast

from jobkit_core.admin import scan, wording
from jobkit_core.admin.bulk import Action, Confirmed, apply_to_matching, verb_for
from jobkit_core.dashboard.forms import BulkChange, checked
from jobkit_core.dashboard.messages import Refusal, Response
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import CANCELLED, FAILED, FINISHED, PROCESSING, SCHEDULED, UNFINISHED, Job, State
from jobkit_core.stores.query import Query

# Seconds. gunicorn ends a worker whose request takes 30, so what is left by then is asked about again.
_COUNTING = 5.0
_ACTING = 20.0

_SHOWN = 5
_APPLIES_TO = {
    "retry": (SCHEDULED, FAILED, CANCELLED),
    "cancel": UNFINISHED,
    "delete": tuple(state.value for state in State if state != PROCESSING),
}


def change(visit: Visit) -> Response:
    form = checked(BulkChange, visit.form)
    action = cast(Action, form.action.data)
    query = form.query(visit.tenant)
    states = tuple(state for state in _APPLIES_TO[action] if state in query.every_state)
    if not states:
        return _back(visit, form, wording.outcome(action, 0, 1))
    in_scope = _change_ticked if form.scope.data == "ticked" else _change_matching
    return in_scope(visit, form, action, replace(query, states=states), form.counted_at.data or visit.store.now())


def _change_ticked(visit: Visit, form: BulkChange, action: Action, query: Query, counted_at: int) -> Response:
    ids = [job_id for each in visit.form.getlist("id") if (job_id := parse_id(each))]
    if len(ids) < len(visit.form.getlist("id")):
        raise Refusal(HTTPStatus.BAD_REQUEST, "Each id must be a job's id.")
    ticked = visit.jobs(ids)[::-1]
    if not ticked:
        return _back(visit, form, "Those jobs are gone." if ids else "Tick at least one job first.")
    jobs = [job for job in ticked if job.state in query.states]
    if form.confirmed.data:
        jobs = Confirmed(len(jobs), counted_at).among(jobs, query)
        visit.audit(action, [job.id for job in jobs])
        changed = verb_for(visit.backend, action)(jobs, visit.actor)
        return _back(visit, form, _outcome(action, changed, len(jobs), len(ticked)))
    if jobs:
        return _ask(visit, form, len(jobs), jobs, [("counted_at", counted_at), *(("id", job.id) for job in jobs)])
    refused = [job for job in ticked if job.state not in _APPLIES_TO[action]]
    return _back(visit, form, _outcome(action, 0, len(refused), len(ticked)))


def _change_matching(visit: Visit, form: BulkChange, action: Action, query: Query, counted_at: int) -> Response:
    # When it asks about the rest, the number leaves out the jobs that have finished since the first question.
    finished_before = counted_at + 1 if set(query.states) <= set(FINISHED) else None
    query = replace(query, after=form.after.data or None, finished_before=finished_before)
    if not (form.confirmed.data and form.counted.data):
        return _ask_of_matching(visit, form, query, counted_at)
    confirmed = Confirmed(form.counted.data, counted_at)
    pages = apply_to_matching(visit.backend, action, query, actor=visit.actor, confirmed=confirmed)
    deadline, seen, changed = time.monotonic() + _ACTING, 0, 0
    try:
        for page_seen, page_changed in pages:
            seen, changed = seen + page_seen, changed + page_changed
            if seen < confirmed.jobs and time.monotonic() > deadline:
                return _ask_of_matching(visit, form, query, counted_at, wording.outcome(action, changed, seen))
    finally:
        visit.audit(action, {"matching": form.given, "changed": changed})
    return _back(visit, form, _outcome(action, changed, seen, confirmed.jobs))


def _outcome(action: Action, changed: int, tried: int, chosen: int) -> str:
    return wording.with_left_alone(wording.outcome(action, changed, tried), chosen - tried)


def _ask_of_matching(
    visit: Visit, form: BulkChange, query: Query, counted_at: int, done: str | None = None
) -> Response:
    found = scan.search(visit.store, query, _SHOWN, _COUNTING / 2)
    if not found.jobs:
        partly = "No job that this applies to was found in time. Narrow the search."
        return _back(visit, form, done or (partly if found.resume_before else "No job that matches can take that."))
    query = scan.up_to(query, found.jobs[0])
    counted = scan.count(visit.store, query, _COUNTING / 2)
    bounds = {"before": query.before, "after": counted.stopped_at or query.after, "counted_at": counted_at}
    selection = [*bounds.items(), ("counted", counted.jobs)]
    return _ask(visit, form, counted.jobs, found.jobs, selection, done=done, partial=bool(counted.stopped_at))


def _ask(
    visit: Visit,
    form: BulkChange,
    count: int,
    examples: list[Job],
    selection: Sequence[tuple[str, object]],
    *,
    done: str | None = None,
    partial: bool = False,
) -> Response:
    shown = [visit.backend.registry.info(job) for job in examples[:_SHOWN]]
    return visit.page(
        "confirm.html", form=form, count=count, examples=shown, selection=selection, done=done, partial=partial
    )


def _back(visit: Visit, form: BulkChange, notice: str) -> Response:
    return visit.redirect(visit.url("/jobs", **form.given), notice)
