"""One job: what it is, what happened to it, and what it belongs to."""

from typing import NamedTuple

from jobkit_core.admin import wording
from jobkit_core.admin.bulk import Action, verb_for
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.pages.batches import members_of
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.history import HistoryEntry
from jobkit_core.model.job import PROCESSING
from jobkit_core.stores.query import Query

_MOST_RELATIVES = 20


class Event(NamedTuple):
    """An attempt has both `start` and `end`, or while it runs only `start`. Any other change has only `end`."""

    start: HistoryEntry | None
    end: HistoryEntry | None


def show(visit: Visit, job_id: str) -> Response:
    job, info = visit.job(job_id), visit.backend.registry.info
    visit.audit("view", job.id)
    shown = info(job)
    children = visit.store.find(Query(parent_id=job.id, tenant=visit.tenant), _MOST_RELATIVES + 1)
    return visit.page(
        "job.html",
        job=shown,
        notes=job.read_notes(),
        waits_for_limit=bool(job.parked_on),
        timeline=_timeline(shown.history),
        members=members_of(visit, job) if job.is_batch else None,
        batch=[info(each) for each in visit.jobs([job.batch_id] if job.batch_id else [])],
        parents=[info(each) for each in visit.jobs(job.parent_ids[:_MOST_RELATIVES])],
        more_parents=max(0, len(job.parent_ids) - _MOST_RELATIVES),
        children=[info(each) for each in children[:_MOST_RELATIVES]],
        more_children=len(children) > _MOST_RELATIVES,
    )


def change(visit: Visit, job_id: str, *, action: Action) -> Response:
    job = visit.job(job_id)
    visit.audit(action, job.id)
    changed = verb_for(visit.backend, action)([job], visit.actor)
    notice = wording.outcome(action, changed, 1)
    if changed and action == "delete":
        return visit.redirect(visit.url("/jobs", state=job.state), notice)
    if changed and job.state == PROCESSING:
        notice = "The job was asked to stop."
    return visit.redirect(visit.url(f"/jobs/{job.id}"), notice)


def _timeline(history: list[HistoryEntry]) -> list[Event]:
    """Newest first."""
    events: list[Event] = []
    for entry in history:
        if entry.state == PROCESSING:
            events.append(Event(entry, None))
        elif events and events[-1].end is None:
            events[-1] = events[-1]._replace(end=entry)
        else:
            events.append(Event(None, entry))
    return events[::-1]
