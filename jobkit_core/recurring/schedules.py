"""Keeps the store's schedules: add, change, remove and list."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial

from jobkit_core.api.info import RecurringInfo, arguments_of
from jobkit_core.api.recurring import Recurring
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.logs import log
from jobkit_core.model.errors import InvalidSchedule
from jobkit_core.model.times import seconds, to_datetime
from jobkit_core.recurring.declarations import Declaration, clashes, keys_to_keep
from jobkit_core.recurring.ticks import KIND, Schedule, schedule_key, updated
from jobkit_core.registry import Registry
from jobkit_core.stores import Entry, Store
from jobkit_core.worker_registry import WorkerRegistry

Edit = Callable[[Schedule | None], Schedule | None]

_REVIEW_INTERVAL, _WARNING_INTERVAL = 5.0, 600.0  # seconds


def schedule_of(recurring: Recurring, registry: Registry, tenant: str | None, *, declared: bool) -> Schedule:
    if not isinstance(recurring, Recurring):
        raise InvalidSchedule(f"Expected Recurring(id, record, cron=...), not {recurring!r}.")
    job_type = registry.of(recurring.record)
    args, payload = job_type.codec.encode(recurring.record)
    return Schedule(
        key=schedule_key(tenant, recurring.id),
        id=recurring.id,
        tenant=tenant,
        name=job_type.options.name,
        args=args,
        payload=payload,
        queue=recurring.queue,
        cron=recurring.cron,
        every=None if recurring.every is None else seconds(recurring.every, "every"),
        timezone=str(recurring.timezone),
        misfire=recurring.misfire,
        overlap=recurring.overlap,
        declared=declared,
        record_queue=job_type.options.queue,
        record_priority=job_type.options.priority,
    )


class Schedules:
    def __init__(
        self, store: Store, registry: Registry, workers: WorkerRegistry, wakeups: Wakeups, declared: Iterable[Recurring]
    ) -> None:
        self._store = store
        self._registry = registry
        self._workers = workers
        self._wakeups = wakeups
        self._in_code = list(declared)
        self._review_at = self._warn_at = 0.0

    @cached_property
    def declared(self) -> dict[str, Schedule]:
        """Those in this kit's code, by key. Built at first use, because `@kit.handler` may add their records."""
        schedules = (schedule_of(each, self._registry, None, declared=True) for each in self._in_code)
        return {schedule.key: schedule for schedule in schedules}

    @property
    def declarations(self) -> list[str]:
        """For a worker's profile: the key of each declared schedule, and what it is declared as."""
        return [*self.declared, *(str(Declaration.of(each)) for each in self.declared.values())]

    def add(self, schedule: Schedule) -> None:
        if schedule.key in self.declared:
            raise InvalidSchedule(
                f"The schedule {schedule.id!r} is declared in code, so the next worker to start would undo this. "
                "Change it in recurring=[...], or use another id."
            )
        self.save([schedule])

    def save(self, schedules: Iterable[Schedule]) -> None:
        now = self._store.now()
        self._edit({new.key: partial(self._replaced, new=new, now=now) for new in schedules})

    def remove(self, key: str) -> bool:
        def removed(old: Schedule | None) -> None:
            if old and old.declared:
                raise InvalidSchedule(
                    f"The schedule {old.id!r} is declared in code, and would come back. "
                    "Delete it there, which ends it, or pause it."
                )

        return self.edit(key, removed)

    def review(self) -> None:
        """Stores this worker's declaration of each schedule whose stored version no live worker declares any more.

        So after a rolling deploy, the code that is still running decides. It logs the clashes that remain.
        """
        if not self.declared or time.monotonic() < self._review_at:
            return
        self._review_at = time.monotonic() + _REVIEW_INTERVAL
        stored = [Schedule.of(entry) for entry in self._store.read(KIND, self.declared)]
        in_force = set(map(Declaration.of, stored))
        if not (differing := [own for own in self.declared.values() if Declaration.of(own) not in in_force]):
            return
        live = self._workers.live()
        kept = keys_to_keep(stored, live)
        self.save(own for own in differing if own.key not in kept)
        if time.monotonic() >= self._warn_at and (found := clashes(self._store, live)):
            self._warn_at = time.monotonic() + _WARNING_INTERVAL
            for clash in found:
                log.warning("%s %s", clash.message, clash.fix)

    def edit(self, key: str, edit: Edit) -> bool:
        """`edit` gets and gives `None` for no schedule. Returns whether anything changed."""

        def edit_in_force(stored: Schedule | None) -> Schedule | None:
            old = stored or self._as_declared(key)
            return stored if (new := edit(old)) == old else new

        return bool(self._edit({key: edit_in_force}))

    def set_paused(self, key: str, paused: bool) -> bool:
        def switch(old: Schedule | None) -> Schedule | None:
            if old is None or old.paused == paused:
                return old
            return replace(old, paused=paused, next_run_at=old.after(self._store.now()))

        return self.edit(key, switch)

    def get(self, key: str) -> Schedule | None:
        return next(map(Schedule.of, self._store.read(KIND, [key])), None) or self._as_declared(key)

    def list(self, tenant: str | None) -> list[RecurringInfo]:
        """Leaves out a declared schedule that neither this kit nor any live worker declares any more."""
        alive = set(self.declared).union(*(worker.profile.declared_schedules for worker in self._workers.live()))
        stored = {entry.key: Schedule.of(entry) for entry in self._store.read(KIND)}
        schedules = [*stored.values(), *filter(None, map(self._as_declared, self.declared.keys() - stored.keys()))]
        current = (each for each in schedules if not each.declared or each.key in alive)
        visible = (each for each in current if tenant in (None, each.tenant))
        return sorted(map(self._info, visible), key=lambda info: (info.id, info.tenant or ""))

    def _as_declared(self, key: str) -> Schedule | None:
        """Stands in for a declared schedule that no worker has stored yet, so that reading need not write."""
        return updated(None, self.declared[key], self._store.now()) if key in self.declared else None

    def _replaced(self, old: Schedule | None, new: Schedule, now: int) -> Schedule:
        if old and new.declared and self._registry.by_name.get(old.name) is not self._registry.by_name[new.name]:
            if not old.declared:  # another app added it, and no code would bring it back
                return old
            log.warning("The schedule %r now enqueues %s in place of %s", new.id, new.name, old.name)
        return updated(old, new, now)

    def _edit(self, edits: Mapping[str, Edit]) -> int:
        changed = 0
        while edits:
            stored = {entry.key: entry for entry in self._store.read(KIND, edits)}
            swaps = []
            for key, edit in edits.items():
                old, version = (Schedule.of(stored[key]), stored[key].version) if key in stored else (None, 0)
                if (new := edit(old)) != old:
                    swaps.append(new.entry(version) if new else Entry(KIND, key, None, version=version))
            lost = self._store.swap(swaps)
            changed += len(swaps) - len(lost)
            if due := [entry.due_at for entry in swaps if entry.due_at]:
                self._wakeups.something_is_due_at(min(due))
            edits = {key: edits[key] for key in lost}
        return changed

    def _info(self, schedule: Schedule) -> RecurringInfo:
        job_type = self._registry.by_name.get(schedule.name)
        return RecurringInfo(
            id=schedule.id,
            name=schedule.name,
            args=arguments_of(schedule.args),
            cron=schedule.cron,
            every=schedule.every,
            timezone=schedule.timezone,
            misfire=schedule.misfire,
            overlap=schedule.overlap,
            queue=schedule.queue or (job_type.options.queue if job_type else schedule.record_queue),
            tenant=schedule.tenant,
            declared=schedule.declared,
            paused=schedule.paused,
            next_run_at=None if schedule.paused else to_datetime(schedule.next_run_at),
            last_run_at=to_datetime(schedule.last_run_at) if schedule.last_run_at else None,
            last_job_id=schedule.last_job_id,
        )
