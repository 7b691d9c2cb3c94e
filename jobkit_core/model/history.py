"""A job's history: one line per state it entered, cheap to append to.

A line is `state instant`, then `attempt worker` for a start, or a JSON object of details.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import from_json, to_json

from jobkit_core.model.failure import ErrorInfo
from jobkit_core.model.job import PROCESSING, State
from jobkit_core.model.times import to_datetime

MAX_ENTRIES = 100
MAX_CHARACTERS = 256 * 1024


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One change of state.

    A `processing` entry has `attempt` and `worker`. The entry after it has that attempt's
    `error` and `logs`. `actor` names who asked for a manual change.
    """

    state: State
    at: datetime
    attempt: int | None = None
    worker: str | None = None
    reason: str | None = None
    actor: str | None = None
    error: ErrorInfo | None = None
    logs: list[str] = field(default_factory=list)


def start_line(at: int, attempt: int, worker: str | None) -> str:
    return f"{PROCESSING} {at} {attempt} {worker}\n"


def extended(history: str, state: str, at: int, details: dict[str, Any] | None = None) -> str:
    if details and (present := {key: value for key, value in details.items() if value}):
        history = f"{history}{state} {at} {to_json(present).decode()}\n"
    else:
        history = f"{history}{state} {at}\n"
    return history if len(history) < 20 * MAX_ENTRIES else _trimmed(history)


def _trimmed(history: str) -> str:
    """Keeps the first entry and the latest ones, so that a job that snoozes for ever does not grow."""
    first, *rest = history.split("\n")[:-1]
    rest = rest[1 - MAX_ENTRIES :]
    size = sum(map(len, rest))
    while size > MAX_CHARACTERS and len(rest) > 2:
        size -= len(rest.pop(0))
    return "\n".join([first, *rest, ""])


def parse(history: str) -> list[HistoryEntry]:
    return [_entry(*line.split(" ", 2)) for line in history.split("\n")[:-1]]


def _entry(state: str, at: str, rest: str = "{}") -> HistoryEntry:
    if rest.startswith("{"):
        details = from_json(rest)
        if "error" in details:
            details["error"] = ErrorInfo(**details["error"])
    else:
        attempt, worker = rest.split(" ", 1)
        details = {"attempt": int(attempt), "worker": worker}
    return HistoryEntry(State(state), to_datetime(int(at)), **details)
