"""The names of `jobkit_core`, which loads this module when the first of them is used."""

from jobkit_core import signals
from jobkit_core.api.access import Access
from jobkit_core.api.filters import (
    CreatedEvent,
    CreatingEvent,
    Filter,
    PerformedEvent,
    PerformingEvent,
    StateChangedEvent,
    StateChangingEvent,
)
from jobkit_core.api.handler import Handler, JobContext, current_job
from jobkit_core.api.info import JobInfo, Progress, QueueInfo, RecurringInfo, WorkerInfo
from jobkit_core.api.limits import Concurrency, Rate
from jobkit_core.api.managers import AsyncJobManager, Batch, JobManager
from jobkit_core.api.options import job
from jobkit_core.api.recurring import Recurring
from jobkit_core.kit import JobKit
from jobkit_core.model.errors import (
    Abort,
    ConfigurationError,
    InvalidJob,
    InvalidSchedule,
    JobCancelled,
    JobKitError,
    JobNotFound,
    JobTimeout,
    Snooze,
    StoreUnavailable,
    UnknownJob,
)
from jobkit_core.model.failure import ErrorInfo
from jobkit_core.model.history import HistoryEntry
from jobkit_core.model.job import State
from jobkit_core.registry import BatchRecord
from jobkit_core.serialization.codec import Serializer
from jobkit_core.worker.health import Health
from jobkit_core.worker.worker import Worker

__all__ = [
    "Abort",
    "Access",
    "AsyncJobManager",
    "Batch",
    "BatchRecord",
    "Concurrency",
    "ConfigurationError",
    "CreatedEvent",
    "CreatingEvent",
    "ErrorInfo",
    "Filter",
    "Handler",
    "Health",
    "HistoryEntry",
    "InvalidJob",
    "InvalidSchedule",
    "JobCancelled",
    "JobContext",
    "JobInfo",
    "JobKit",
    "JobKitError",
    "JobManager",
    "JobNotFound",
    "JobTimeout",
    "PerformedEvent",
    "PerformingEvent",
    "Progress",
    "QueueInfo",
    "Rate",
    "Recurring",
    "RecurringInfo",
    "Serializer",
    "Snooze",
    "State",
    "StateChangedEvent",
    "StateChangingEvent",
    "StoreUnavailable",
    "UnknownJob",
    "Worker",
    "WorkerInfo",
    "current_job",
    "job",
    "signals",
]
