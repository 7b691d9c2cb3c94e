"""Text that every store can hold. A bad name or key is refused, and a bad message is repaired."""

import re
from uuid import UUID

from jobkit_core.model.errors import InvalidJob, JobKitError

MAX_LABEL_LENGTH = 200

# PostgreSQL refuses NUL, and a lone surrogate has no UTF-8 form.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def shortened(text: str, limit: int, cut_before: int = 0) -> str:
    """Storable text of about `limit` characters. It cuts the middle, since a traceback's ends say most."""
    if len(text) > limit:
        cut = cut_before + len(text) - limit
        text = f"{text[: limit // 2]} [... {cut} characters cut ...] {text[-limit // 2 :]}"
    return storable(text)


def label(value: object, what: str, error: type[JobKitError] = InvalidJob) -> str:
    """A name, tenant, key or id. Integers and UUIDs stand for their text."""
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not value.strip():
        raise error(f"{what} must be text that is not blank, not {value!r}.")
    if len(value) > MAX_LABEL_LENGTH:
        raise error(f"{what} has {len(value)} characters. Keep it to {MAX_LABEL_LENGTH}.")
    if _UNSTORABLE.search(value):
        raise error(f"{what} holds a NUL or a lone surrogate, which no store can keep: {value!r}.")
    return str.__str__(value)  # the value of a string enum, not its member


def queue_name(value: object, error: type[JobKitError] = InvalidJob) -> str:
    return label(value, "queue", error).strip()
