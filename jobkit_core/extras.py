"""Says which extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str, *packages: str) -> Iterator[None]:
    """Wrap the imports of `packages` in this."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in packages:
            raise
        raise ModuleNotFoundError(
            f"No module named {error.name!r}. Install JobKit with its {extra} extra, jobkit-core[{extra}].",
            name=error.name,
        ) from None
