"""Phrases that the dashboard and the command line share."""

from datetime import datetime

from jobkit_core.admin.actions import Changes
from jobkit_core.admin.selection import Action, Preview
from jobkit_core.model.job import State

UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))
_ORDER = {"retry": "Retry {}", "run": "Run {} now", "cancel": "Cancel {}", "delete": "Delete {}"}
DONE = {"retry": "Retried", "run": "Enqueued", "cancel": "Cancelled", "delete": "Deleted"}
WHY_NOT = {
    "retry": "Only failed and cancelled jobs can be retried. One that a parent ended follows that parent, "
    "and a batch needs a failed member.",
    "run": "Only a scheduled job can be run early.",
    "cancel": "A finished job cannot be cancelled unless it holds a line, and a running one is asked only once.",
    "delete": "A running job, or a batch that has one, must be cancelled first.",
}


def counted(number: int, noun: str, cap: int | None = None) -> str:
    """`cap` is where the counting stopped."""
    ending = "" if number == 1 else "es" if noun.endswith("ch") else "s"
    return f"{number:,}{' or more' * (number == cap)} {noun}{ending}"


def relative(instant: datetime, now: datetime) -> str:
    ahead = (instant - now).total_seconds()
    span = next((f"{int(abs(ahead) // size)}{unit}" for unit, size in UNITS if abs(ahead) >= size), None)
    return "now" if span is None else f"in {span}" if ahead > 0 else f"{span} ago"


def order(action: Action, preview: Preview) -> str:
    """As in "Delete 3 jobs"."""
    return _ORDER[action].format(counted(preview.total, "job"))


def by_state(preview: Preview) -> str:
    return ", ".join(f"{preview.by_state[state]:,} {state}" for state in State if preview.by_state[state])


def cautions(action: Action, preview: Preview) -> list[str]:
    """What a person should know before confirming."""
    said = []
    if preview.members:
        said.append(f"That includes {counted(preview.members, 'batch member')}.")
    if preview.called:
        said.append(f"That includes {counted(preview.called, 'job')} that a step has called.")
    if preview.abandoned:
        said.append(f"It also cancels {counted(preview.abandoned, 'job')} that a step has called.")
    if preview.failed_batches:
        said.append(f"{counted(preview.failed_batches, 'batch')} will lose a member, and can then never succeed.")
    if preview.skipped:
        said.append(f"{counted(preview.skipped, 'job')} will be left out. {WHY_NOT[action]}")
    return said


def outcome(action: Action, changes: Changes, confirmed: int = 0) -> str:
    said, done = [], changes.changed - changes.stopping
    if done:
        of = f"{done:,} of {counted(changes.tried, 'job')}" if changes.refused else counted(done, "job")
        said.append(f"{DONE[action]} {of}.")
    if not changes:
        said.append("Nothing was changed.")
    if changes.refused:
        said.append(WHY_NOT[action])
    return " ".join([*said, *remarks(changes, confirmed)])


def remarks(changes: Changes, confirmed: int) -> list[str]:
    """`confirmed` is how many jobs a person agreed to. Those that were not tried no longer matched by their turn."""
    said = [f"Asked {counted(changes.stopping, 'running job')} to stop."] if changes.stopping else []
    if confirmed > changes.tried:
        said.append(f"{counted(confirmed - changes.tried, 'job')} had changed meanwhile.")
    return said
