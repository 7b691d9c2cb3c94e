"""Puts the running job on every log record, and keeps an attempt's last lines for its history."""

import logging
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

from jobkit_core.api.handler import running_job
from jobkit_core.execution.context import AttemptContext
from jobkit_core.model.masking import masked_excerpt

MAX_LINES = 100
MAX_LINE_LENGTH = 500

_FIELDS = ("job_id", "job_name", "job_attempt", "correlation_id")
_STANDARD_LIBRARY = PurePath(logging.__file__).parent.parent


def install() -> None:
    """Each worker calls it as it starts, in case the app has set a record factory of its own since."""
    if getattr(factory := logging.getLogRecordFactory(), "func", None) is not _make_record:
        logging.setLogRecordFactory(partial(_make_record, factory))


def _make_record(previous: Callable[..., logging.LogRecord], /, *arguments: Any, **keywords: Any) -> logging.LogRecord:
    record = previous(*arguments, **keywords)
    # This function is in the chain twice if the app has put a factory between two calls of `install`.
    if isinstance(ctx := running_job.get(), AttemptContext) and not isinstance(vars(record), _Attributes):
        _attach(record, ctx)
    return record


class _Attributes(dict[str, Any]):
    """A record's `__dict__`. It lets `extra={"job_id": ...}` replace a job field, which `makeRecord` would refuse."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) and not (name in _FIELDS and sys._getframe(1).f_code.co_name == "makeRecord")

    def __reduce__(self) -> tuple[Any, ...]:
        """The process that unpickles the record may not have JobKit."""
        return dict, (dict(self),)


def _attach(record: logging.LogRecord, ctx: AttemptContext) -> None:
    fields = zip(_FIELDS, (ctx.id, ctx.name, ctx.attempt, ctx.correlation_id), strict=True)
    record.__dict__ = _Attributes(fields, **vars(record))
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
