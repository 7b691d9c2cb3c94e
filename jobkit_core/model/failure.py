"""Turns an exception into the text that is stored with its job."""

import traceback
from dataclasses import dataclass
from operator import attrgetter
from types import TracebackType
from typing import Any

from jobkit_core.model.masking import masked_excerpt
from jobkit_core.model.text import shortened

MAX_MESSAGE = 4 * 1024
MAX_TRACEBACK = 16 * 1024
_CALLERS_OF_HANDLERS = ("jobkit_core.execution.invocation", "jobkit_core.functions")
_MOST_REMEMBERED = 1024
_place_of = attrgetter("filename", "name", "lineno", "end_lineno", "colno", "end_colno", "line")
_frame_texts: dict[object, str] = {}


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """Why an attempt or job failed: the exception's class name, its text and its traceback."""

    type: str
    message: str
    traceback: str = ""


def describe(error: BaseException) -> ErrorInfo:
    try:
        message = str(error)
    except BaseException:
        message = "(the exception's __str__ raised)"
    kind, message = shortened(type(error).__name__, 200), masked_excerpt(message, MAX_MESSAGE)
    frames = from_the_handler(error.__traceback__)
    try:
        text = _formatted(error, frames)
    except BaseException:  # its __getattr__ raised, or there is no memory for copies of its text
        text = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames), f"{kind}: {message}\n"])
    return ErrorInfo(kind, message, masked_excerpt(text, MAX_TRACEBACK))


def _formatted(error: BaseException, frames: TracebackType | None) -> str:
    whole = traceback.TracebackException(type(error), error, frames, compact=True)
    parts = [whole]
    for part in parts:
        part.stack = _RememberedStack(part.stack)
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    return "".join(whole.format())


class _RememberedStack(traceback.StackSummary):
    """Python parses a frame's source to format it, and in an outage many jobs fail at the same few lines."""

    def format_frame_summary(self, frame_summary: traceback.FrameSummary, **options: Any) -> str:
        if not (text := _frame_texts.get(place := _place_of(frame_summary))):
            if len(_frame_texts) >= _MOST_REMEMBERED:
                _frame_texts.clear()
            text = _frame_texts[place] = super().format_frame_summary(frame_summary, **options)
        return text


def from_the_handler(frames: TracebackType | None) -> TracebackType | None:
    """Leaves out the frames by which JobKit and the framework reached the user's code."""
    shown = frames
    while frames:
        if frames.tb_frame.f_globals.get("__name__") in _CALLERS_OF_HANDLERS:
            shown = frames.tb_next
        frames = frames.tb_next
    return shown
