"""Schedules, and what can be done to one."""

from http import HTTPStatus

from jobkit_core.dashboard.forms import PageNumber, checked
from jobkit_core.dashboard.messages import Refusal, Response
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.ids import parse_id
from jobkit_core.recurring.ticks import Schedule, schedule_key

_PAGE_SIZE = 100


def show(visit: Visit) -> Response:
    page = checked(PageNumber, visit.request.query).page.data or 1
    schedules = visit.backend.schedules.list(visit.tenant)
    shown = schedules[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    if page > 1 and not shown:
        raise Refusal(HTTPStatus.NOT_FOUND, "There are not that many schedules.")
    last_jobs = visit.jobs([each.last_job_id for each in shown if each.last_job_id])
    return visit.page(
        "recurring.html",
        schedules={schedule_key(each.tenant, each.id): each for each in shown},
        last_states={job.id: job.state for job in last_jobs},
        page=page,
        has_more=len(schedules) > page * _PAGE_SIZE,
    )


def trigger(visit: Visit) -> Response:
    schedule = _chosen(visit, "trigger_recurring")
    job_id = visit.backend.firing.trigger(schedule, visit.actor)
    return visit.redirect(visit.url(f"/jobs/{job_id}"), f"Triggered {schedule.id}.")


def switch(visit: Visit, *, paused: bool) -> Response:
    schedule = _chosen(visit, "pause_recurring" if paused else "resume_recurring")
    visit.backend.schedules.set_paused(schedule.key, paused)
    return visit.redirect(visit.url("/recurring"), f"{'Paused' if paused else 'Resumed'} {schedule.id}.")


def remove(visit: Visit) -> Response:
    schedule = _chosen(visit, "remove_recurring")
    visit.backend.schedules.remove(schedule.key)
    return visit.redirect(visit.url("/recurring"), f"Removed {schedule.id}.")


def _chosen(visit: Visit, action: str) -> Schedule:
    key = parse_id(visit.form.first("schedule"))  # a key has the form of an id
    schedule = visit.backend.schedules.get(key) if key else None
    if schedule is None or visit.tenant not in (None, schedule.tenant):
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such schedule. It may have been removed.")
    visit.audit(action, {"schedule": schedule.id, "tenant": schedule.tenant})
    return schedule
