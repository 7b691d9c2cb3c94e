"""Compares the stored schedules with what the code of each live worker declares.

A store holds one schedule for each id. Where two apps, or two versions of one, declare an id differently, only one
declaration can be in force.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import from_json

from jobkit_core.model.ids import digest
from jobkit_core.recurring.ticks import KIND, Schedule
from jobkit_core.stores.contract import Store
from jobkit_core.worker_registry import Registration


class Declaration(NamedTuple):
    """As text, it stands in a profile's `declared_schedules` beside the bare key. Earlier releases list only keys."""

    key: str
    fingerprint: str
    name: str

    @classmethod
    def of(cls, schedule: Schedule) -> "Declaration":
        options = (schedule.queue, schedule.cron, schedule.every, schedule.timezone, schedule.misfire, schedule.overlap)
        fingerprint = digest(repr((schedule.declared, *options)), _unordered(from_json(schedule.args)))
        return cls(schedule.key, fingerprint, schedule.name)

    def __str__(self) -> str:
        return " ".join(self)


class Clash(NamedTuple):
    id: str
    message: str
    fix: str


def upheld(stored: Sequence[Schedule], live: Sequence[Registration]) -> set[str]:
    """The keys of those that were added at run time, or that a live worker may have declared as they are."""
    declared: set[Declaration] = set()
    unknown: set[str] = set()  # an earlier release does not say what it declares them as
    for member in live:
        declarations = _declarations(member)
        declared.update(declarations.values())
        unknown.update(set(member.profile.declared_schedules) - declarations.keys())
    return {each.key for each in stored if not each.declared or each.key in unknown or Declaration.of(each) in declared}


def clashes(store: Store, live: Sequence[Registration]) -> list[Clash]:
    """The schedules that some live worker declares in another way than is stored."""
    declarers: defaultdict[str, dict[Declaration, Registration]] = defaultdict(dict)
    for member in live:
        for key, declaration in _declarations(member).items():
            declarers[key][declaration] = member
    found = []
    for stored in map(Schedule.of, store.read(KIND, declarers) if declarers else ()):
        declarers[stored.key].pop(Declaration.of(stored), None)
        found += [_clash(stored, each, member) for each, member in declarers[stored.key].items()]
    return sorted(found)


def _clash(stored: Schedule, overruled: Declaration, member: Registration) -> Clash:
    how = "with other arguments or options" if overruled.name == stored.name else f"for {overruled.name}"
    message = (
        f"The schedule {stored.id!r} enqueues {stored.name}. "
        f"Worker {member.id} on {member.profile.host} declares it {how}, and that one does not fire."
    )
    if stored.declared:
        fix = "Give each its own id, or each app its own namespace. During a deploy, this ends with the old workers."
    else:
        fix = "The one that fires came from add_recurring. Remove it, or give one of the two another id."
    return Clash(stored.id, message, fix)


def _declarations(member: Registration) -> dict[str, Declaration]:
    parts = (each.split(" ", 2) for each in member.profile.declared_schedules)
    return {each[0]: Declaration(*each) for each in parts if len(each) > 1}


def _unordered(value: object) -> str:
    """A set is stored as a list, in an order that differs from process to process."""
    if isinstance(value, dict):
        return f"{{{','.join(sorted(f'{key!r}:{_unordered(each)}' for key, each in value.items()))}}}"
    return f"[{','.join(sorted(map(_unordered, value)))}]" if isinstance(value, list) else repr(value)
