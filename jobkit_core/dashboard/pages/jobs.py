"""The list of jobs, with its search."""

from dataclasses import replace

from jobkit_core.admin import scan
from jobkit_core.dashboard.formats import number
from jobkit_core.dashboard.forms import RETRIES, JobFilter, checked
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.visit import MOST_COUNTED, Visit
from jobkit_core.model.ids import parse_id
from jobkit_core.model.job import SCHEDULED, State
from jobkit_core.model.text import storable
from jobkit_core.stores.query import Query

PAGE_SIZE = 50

# How long to go on looking, in seconds.
GLANCE = 0.04
_SEARCH = 1.2


def show(visit: Visit) -> Response:
    form = checked(JobFilter, visit.request.query)
    if (job_id := parse_id(form.q.data)) and visit.jobs([job_id]):
        return visit.redirect(visit.url(f"/jobs/{job_id}"))
    names = _known_names(visit)
    form.name.data = _spelled_as_known(form.name.data or "", names)
    query, is_search = form.query(visit.tenant), bool(form.given.keys() - {"state"})
    found = scan.search(visit.store, query, PAGE_SIZE, _SEARCH if is_search else GLANCE)
    if not (found.resume_before or query.before):
        total = number(len(found.jobs))
    elif query.before or not found.jobs:
        total = _count_at_a_glance(visit, replace(query, before=None))
    else:
        total = _count_at_a_glance(visit, scan.up_to(query, found.jobs[0]))
    return visit.page(
        "jobs.html",
        form=form,
        is_search=is_search,
        found=found,
        total=total,
        jobs=[visit.backend.registry.info(job) for job in found.jobs],
        counts={} if is_search else view_counts(visit),
        names=names if visit.tenant is None else [],
        other_readings=_other_readings(visit, form.q.data or "", names),
    )


def view_counts(visit: Visit) -> dict[str, str]:
    counts = {state.value: number(visit.count(state.value), MOST_COUNTED) for state in State}
    return counts | {RETRIES: _count_at_a_glance(visit, Query(states=(SCHEDULED,), tenant=visit.tenant, retried=True))}


def _count_at_a_glance(visit: Visit, query: Query) -> str:
    counted = scan.count(visit.store, query, GLANCE / 2, MOST_COUNTED)
    return f"{counted.jobs:,}+" if counted.stopped_at else number(counted.jobs, MOST_COUNTED)


def _known_names(visit: Visit) -> list[str]:
    handled = (name for member in visit.backend.workers.members() for name in member.profile.job_names)
    return sorted({*visit.backend.registry.by_name, *handled})


def _spelled_as_known(typed: str, names: list[str]) -> str:
    alike = [name for name in names if name.casefold() == typed.casefold()]
    return alike[0] if len(alike) == 1 else typed


def _other_readings(visit: Visit, text: str, names: list[str]) -> dict[str, str]:
    """People type a name, a queue or a correlation id into the one search box too."""
    if not text:
        return {}
    store, tenant, readings = visit.store, visit.tenant, {}
    if store.count(Query(correlation_id=storable(text), tenant=tenant), cap=1):
        readings["correlation_id"] = text
    if (name := _spelled_as_known(text, names)) in names:
        readings["name"] = name
    declared = {job_type.options.queue for job_type in visit.backend.registry.job_types}
    if tenant is None and text in declared.union(head.queue for head in store.heads()):
        readings["queue"] = text
    return readings
