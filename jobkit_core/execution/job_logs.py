"""Puts the running job on every log record, and keeps an attempt's last lines for its history."""

import logging
from collections import deque
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import PurePath
from typing import Any

from jobkit_core.api.handler import running_job
from jobkit_core.execution.context import AttemptContext
from jobkit_core.model.masking import masked_excerpt

MAX_LINES = 100
MAX_LINE_LENGTH = 500

_STANDARD_LIBRARY = PurePath(logging.__file__).parent.parent


@cache
def install() -> None:
    """A record factory would be the usual hook, but then a user's `extra={"job_id": ...}` would raise."""
    make_record = logging.Logger.makeRecord

    def make_job_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if isinstance(ctx := running_job.get(), AttemptContext):
            _attach(record, ctx)
        return record

    logging.Logger.makeRecord = make_job_record  # type: ignore[method-assign]


def _attach(record: logging.LogRecord, ctx: AttemptContext) -> None:
    fields = {
        "job_id": ctx.id,
        "job_name": ctx.name,
        "job_attempt": ctx.attempt,
        "correlation_id": ctx.correlation_id,
    }
    for name, value in fields.items():
        vars(record).setdefault(name, value)
    attempt = ctx.current
    with suppress(Exception):  # logging reports a bad format itself
        if _is_kept(record, attempt.plan.job_type.handler.__module__):
            line = f"{record.levelname} {record.name}: {record.getMessage()}"
            if attempt.logs is None:
                attempt.logs = deque(maxlen=MAX_LINES)
            attempt.logs.append(masked_excerpt(line, MAX_LINE_LENGTH))


def _is_kept(record: logging.LogRecord, handler_module: str) -> bool:
    """Below WARNING, libraries log their requests and parameters, which do not belong in the store."""
    if record.levelno < logging.INFO or record.name == "jobkit":
        return False
    if record.levelno >= logging.WARNING or (library := _installed_package(record.pathname)) is None:
        return True
    # The app may be installed like a library, or reach its own logger through one.
    return handler_module.partition(".")[0] in (library, record.name.partition(".")[0])


@lru_cache(1024)
def _installed_package(file: str) -> str | None:
    """The top-level name of a file in `site-packages` or the standard library."""
    path = PurePath(file)
    for part in (path, *path.parents):
        if part.parent.name in ("site-packages", "dist-packages") or part.parent == _STANDARD_LIBRARY:
            return part.stem
    return None
