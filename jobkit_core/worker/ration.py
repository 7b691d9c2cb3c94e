"""Lets a worker claim only so many jobs in its life."""

from collections.abc import Mapping, Sequence

from jobkit_core.client.backend import Backend
from jobkit_core.worker.attempt import Attempt
from jobkit_core.worker.claimer import Claimer, Isolation
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.plans import Plans


class RationedClaimer(Claimer):
    """A claim that is handed back counts too, so `most` is an upper bound on the attempts."""

    def __init__(
        self,
        backend: Backend,
        plans: Plans,
        lease: Lease,
        queues: Sequence[str] | Mapping[str, float] | None,
        isolation: Isolation,
        most: int | None,
    ) -> None:
        super().__init__(backend, plans, lease, queues, isolation)
        self._most = most
        self.claimed = 0

    @property
    def is_spent(self) -> bool:
        return self.claimed == self._most

    def claim(self, wanted: int) -> list[Attempt] | None:
        if self.is_spent:
            return None
        attempts = super().claim(min(wanted, self._most - self.claimed) if self._most else wanted)
        self.claimed += len(attempts or ())
        return attempts
