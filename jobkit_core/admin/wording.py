"""Phrases that the dashboard and the command line share."""

from datetime import datetime

UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))
DONE = {"retry": "Retried", "cancel": "Cancelled", "delete": "Deleted"}
WHY_NOT = {
    "retry": "Only failed, cancelled and scheduled jobs can be retried. One that a parent ended follows that parent.",
    "cancel": "A finished job cannot be cancelled, and a running one is asked only once.",
    "delete": "A running job, or a batch that has one, must be cancelled first.",
}


def counted(number: int, noun: str, cap: int | None = None) -> str:
    """`cap` is where the counting stopped."""
    return f"{number:,}{' or more' * (number == cap)} {noun}{'s' * (number != 1)}"


def relative(instant: datetime, now: datetime) -> str:
    ahead = (instant - now).total_seconds()
    span = next((f"{int(abs(ahead) // size)}{unit}" for unit, size in UNITS if abs(ahead) >= size), None)
    return "now" if span is None else f"in {span}" if ahead > 0 else f"{span} ago"


def outcome(action: str, changed: int, asked: int) -> str:
    if changed >= asked:
        return f"{DONE[action]} {counted(changed, 'job')}."
    done = f"{DONE[action]} {changed:,} of {counted(asked, 'job')}." if changed else "Nothing was changed."
    return f"{done} {WHY_NOT[action]}"


def with_left_alone(text: str, jobs: int) -> str:
    """`jobs` were confirmed, and no longer matched when their turn came."""
    return f"{text} {counted(jobs, 'job')} had changed meanwhile." if jobs > 0 else text
