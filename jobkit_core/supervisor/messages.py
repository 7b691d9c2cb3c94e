"""What the supervisor and its children tell each other. Each goes through a pipe, so each can be pickled."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jobkit_core.kit import JobKit
    from jobkit_core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Options:
    load_kit: Callable[[], "JobKit"]
    name: str | None
    queues: str | None
    concurrency: int | None
    processes: int
    burst: bool
    reload: bool
    max_jobs: int | None
    max_memory: int | None  # bytes
    log_level: str


class Stop(NamedTuple):
    """To a child. `hurry` ends the grace for running jobs."""

    hurry: bool


class Rescue(NamedTuple):
    """To a child: this worker's process has ended. The child sends it back when that is dealt with."""

    worker: str
    crashed: bool


class Started(NamedTuple):
    """From a child, before it claims any job. The settings and the folder lead to its store."""

    worker: str
    pid: int
    settings: "Settings"
    folder: Path


class Retiring(NamedTuple):
    """From a child that takes no more jobs: start another when it has ended, or after `within` seconds."""

    within: float


class Stopped(NamedTuple):
    """From a child whose worker has shut down in good order. `ran_out` is the end of a burst."""

    ran_out: bool


class Failed(NamedTuple):
    """From a child that cannot work, with the text for the terminal."""

    text: str
    exit_code: int
