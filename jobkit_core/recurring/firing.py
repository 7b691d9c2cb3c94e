"""Turns due schedules into jobs.

Every worker does this. A tick's job has an id that derives from the schedule and the instant, and it is
stored before the schedule moves on, so a race or a crash can neither double a tick nor lose it.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from jobkit_core.api.options import JobOptions
from jobkit_core.concurrency.threads import run_now
from jobkit_core.enqueue.creator import Creator
from jobkit_core.enqueue.drafts import Draft, Terms
from jobkit_core.model import history, ids, transitions
from jobkit_core.model.job import ANY_END, FINISHED, SCHEDULED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.recurring import ticks
from jobkit_core.recurring.schedules import Schedules
from jobkit_core.recurring.ticks import KIND, Schedule
from jobkit_core.registry import JobType, Registry
from jobkit_core.stores.contract import PAGE, Entry, Store, in_pages, pages_by_id, without_contents
from jobkit_core.updater import Updater
from jobkit_core.workflows.settling import Workflows

log = logging.getLogger("jobkit")

_MOST_CHARACTERS = 8_000_000
_FORGET_DECLARED_AFTER = 30 * 86_400 * SECOND


class Firing:
    def __init__(
        self,
        store: Store,
        registry: Registry,
        schedules: Schedules,
        creator: Creator,
        updater: Updater,
        workflows: Workflows,
    ) -> None:
        self._store = store
        self._registry = registry
        self._schedules = schedules
        self._creator = creator
        self._updater = updater
        self._workflows = workflows
        self._left_to_others = 0

    def fire_due(self, running_since: int) -> int | None:
        """Fires up to ten pages of schedules. Returns when to look next, if that is soon."""
        self._schedules.review()
        now = self._store.now()
        # Due schedules that are not this worker's to fire stay at the front, so the page reaches past them.
        coming = self._store.read_due(KIND, now + SECOND, self._left_to_others + 1)
        if not coming or (coming[0].due_at or 0) > now:
            self._left_to_others = 0
            return coming[0].due_at if coming else None
        most = min(10 * PAGE, max(PAGE, _MOST_CHARACTERS // len(coming[-1].value or "")))
        entries = self._store.read_due(KIND, now, self._left_to_others + most)
        due = [(entry, Schedule.of(entry)) for entry in entries]
        own = [(entry, schedule) for entry, schedule in due if self._may_fire(schedule)]
        more_left, self._left_to_others = len(due) - len(own) > self._left_to_others, len(due) - len(own)
        self._store.swap([replace(entry, value=None) for entry, schedule in due if self._abandoned(schedule, now)])
        if own:
            self._fire(own, running_since)
        return now if own or more_left else next((e.due_at for e in coming if (e.due_at or 0) > now), None)

    def trigger(self, schedule: Schedule, actor: str | None = None) -> str:
        """Enqueues the job now. Unless the schedule may overlap, it follows a previous job that is unfinished."""
        previous = self._previous([schedule]).get(schedule.key)
        now = self._store.now()
        busy = [previous] if previous and ticks.is_busy(schedule, previous) else []
        draft = self._draft(schedule, ids.new_id(), None, busy[0].id if busy else None)
        run_now(self._creator.filter([draft], False))
        job = draft.job(now)
        job.history = history.extended("", job.state, now, {"reason": "Triggered.", "actor": actor})
        self._store.insert([job])
        self._schedules.edit(schedule.key, lambda old: old and replace(old, last_job_id=job.id, last_run_at=now))
        self._announce([job])
        self._bring_retries_forward(busy)
        return job.id

    def _may_fire(self, schedule: Schedule) -> bool:
        ours = not schedule.declared or schedule.key in self._schedules.declared
        return ours and schedule.name in self._registry.by_name

    def _abandoned(self, schedule: Schedule, now: int) -> bool:
        return (
            schedule.declared and not self._may_fire(schedule) and now - schedule.next_run_at > _FORGET_DECLARED_AFTER
        )

    def _fire(self, due: Sequence[tuple[Entry, Schedule]], running_since: int) -> None:
        """Every job is stored before any schedule moves on, so that the last of many ticks is not late."""
        made: dict[str, list[Job]] = {}
        busy: list[Job] = []
        for page in in_pages(due):
            previous = self._previous([schedule for _, schedule in page])
            now = self._store.now()
            for _, schedule in page:
                if (last := previous.get(schedule.key)) and ticks.is_busy(schedule, last):
                    busy.append(last)
                made[schedule.key] = self._advance(schedule, last, now, running_since)
            if jobs := [job for _, schedule in page for job in made[schedule.key]]:
                self._store.insert(jobs)
        for page in in_pages(due):
            lost = self._store.swap([schedule.entry(entry.version) for entry, schedule in page])
            self._announce([job for entry, _ in page if entry.key not in lost for job in made[entry.key]])
        self._bring_retries_forward(busy)

    def _advance(self, schedule: Schedule, previous: Job | None, now: int, running_since: int) -> list[Job]:
        """Moves the schedule on, and returns the jobs of the ticks that it passed."""
        step = ticks.step(schedule, previous, now, running_since)
        jobs = self._jobs(schedule, step.ticks, previous, now)
        schedule.last_tick, schedule.next_run_at = schedule.next_run_at, step.next_run_at
        if jobs:
            schedule.last_job_id, schedule.last_run_at = jobs[-1].id, step.ticks[-1]
        elif previous:
            schedule.last_job_id = previous.id
        return jobs

    def _jobs(self, schedule: Schedule, instants: list[int], previous: Job | None, now: int) -> list[Job]:
        jobs: list[Job] = []
        for tick in instants:
            parent = previous.id if previous and ticks.is_busy(schedule, previous) else None
            draft = self._draft(schedule, schedule.job_id(tick), tick, parent)
            try:
                run_now(self._creator.filter([draft], False))
            except Exception:
                log.exception("A filter refused a tick of the schedule %r", schedule.id)
                continue
            jobs.append(previous := draft.job(now))
        return jobs

    def _draft(self, schedule: Schedule, job_id: str, tick: int | None, parent: str | None) -> Draft:
        registry, record = self._registry, None
        if not (job_type := registry.by_name.get(schedule.name)):  # triggered by a tool that has only the store
            options = JobOptions(schedule.name, queue=schedule.record_queue, priority=schedule.record_priority)
            job_type = JobType(object, options, registry.batch.codec, registry.filters)
        elif job_type.filters:
            with suppress(Exception):  # the attempt will report arguments that no longer fit
                record = job_type.codec.decode(schedule.payload or schedule.args)
        terms = Terms(schedule.tenant, at=tick, queue=schedule.queue, conditions={parent: ANY_END} if parent else None)
        return Draft(job_id, job_type, record, schedule.args, schedule.payload, terms)

    def _previous(self, schedules: Sequence[Schedule]) -> dict[str, Job]:
        wanted = {schedule.key: schedule.previous_ids() for schedule in schedules if not schedule.overlap}
        found = pages_by_id(self._store, [job_id for each in wanted.values() for job_id in each])
        # An unfinished job may be written back. The others' results are of no use here.
        jobs = {job.id: without_contents(job) if job.state in FINISHED else job for page in found for job in page}
        return {key: jobs[job_id] for key, each in wanted.items() for job_id in reversed(each) if job_id in jobs}

    def _announce(self, created: list[Job]) -> None:
        run_now(self._creator.announce(created, False))
        self._workflows.settle(created)

    def _bring_retries_forward(self, busy: list[Job]) -> None:
        for page in in_pages(busy):
            self._updater.apply(page, partial(_bring_retry_forward, now=self._store.now()), wait=False)


def _bring_retry_forward(job: Job, now: int) -> Job | None:
    waits_for_retry = job.state == SCHEDULED and job.error and not job.parked_on
    return transitions.promote(job, now) if waits_for_retry else None
