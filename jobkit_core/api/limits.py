"""The limits that a job type may declare."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.signatures import check_callback
from jobkit_core.model.text import label
from jobkit_core.model.times import Duration, positive_seconds


@dataclass(frozen=True)
class Limit:
    n: int
    _: KW_ONLY
    key: Literal["tenant"] | Callable[[Any], object] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if isinstance(self.n, bool) or not isinstance(self.n, int) or self.n < 1:
            raise ConfigurationError(
                f"{kind} needs a whole number of at least 1, not {self.n!r}. To stop jobs, pause their queue."
            )
        if callable(self.key):
            check_callback(self.key, f"The key of {kind}", "record")
        elif self.key not in (None, "tenant"):
            raise ConfigurationError(
                f'The key of {kind} must be "tenant" or a function of the record, not {self.key!r}. '
                "For a field, write key=lambda job: job.field."
            )
        if self.name is not None:
            label(self.name, f"The name of {kind}", ConfigurationError)


@dataclass(frozen=True)
class Concurrency(Limit):
    """At most `n` jobs run at once, across all workers.

    The limit is per job type, unless several types give the same `name`. With `key`, each tenant or
    each value of `key(record)` has a limit of its own. Values are compared as text.
    A job that waits uses no retry. A bad argument raises `ConfigurationError`.
    """


@dataclass(frozen=True, kw_only=True)
class Rate(Limit):
    """At most `n` jobs start in any window of `per`, seconds or a `timedelta`, across all workers.

    It is keyed and named as `Concurrency` is. A bad argument raises `ConfigurationError`.
    """

    per: Duration

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "per", positive_seconds(self.per, "Rate's per", ConfigurationError))
