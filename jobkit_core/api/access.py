"""What a dashboard's `authorize` grants."""

from dataclasses import dataclass

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.text import label

_EVERY_TENANT = "\x00"  # no label can be this


@dataclass(frozen=True, init=False)
class Access:
    """`actor` is recorded with each action. With `tenant`, only that tenant's jobs are seen.

    An explicit `tenant=None` raises `ConfigurationError`, since it is more likely a lookup that failed
    than a wish to show everything.
    """

    actor: str | None
    read_only: bool
    tenant: str | None

    def __init__(self, *, actor: str | None = None, read_only: bool = False, tenant: str = _EVERY_TENANT) -> None:
        vars(self).update(
            actor=None if actor is None else label(actor, "actor", ConfigurationError),
            read_only=bool(read_only),
            tenant=None if tenant is _EVERY_TENANT else label(tenant, "The tenant of Access", ConfigurationError),
        )
