"""Claims due jobs, and turns those that this worker can run into attempts."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto

from jobkit_core.client.backend import Backend
from jobkit_core.model import transitions
from jobkit_core.model.ids import new_token
from jobkit_core.model.job import Job
from jobkit_core.model.retries import unserved_delay
from jobkit_core.stores.contract import Claim
from jobkit_core.worker import admission
from jobkit_core.worker.attempt import Attempt
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.picker import Picker
from jobkit_core.worker.plans import Plan, Plans

log = logging.getLogger("jobkit")


class Isolation(Enum):
    """What becomes of a job with `isolate=True`."""

    OWN_PROCESS = auto()  # under `jobkit worker`
    REFUSED = auto()  # in any other worker
    IN_PLACE = auto()  # in `drain`


class Claimer:
    def __init__(
        self,
        backend: Backend,
        plans: Plans,
        lease: Lease,
        queues: Sequence[str] | Mapping[str, float] | None,
        isolation: Isolation = Isolation.IN_PLACE,
    ) -> None:
        self._isolation = isolation
        self._backend = backend
        self._plans = plans
        self._lease = lease
        self.picker = Picker(backend.store, queues)
        self._has_handlers = False
        self.unknown_names: set[str] = set()
        self.left_to_others: Collection[str] = ()  # unknown here, but another worker runs them

    def claim(self, wanted: int) -> list[Attempt] | None:
        """Returns `None` if there was nothing to claim."""
        self._has_handlers = self._has_handlers or bool(self._backend.catalog.handled_names)  # one may be added late
        if not self._has_handlers:
            return None
        lease = self._lease
        began, start_by, token = time.monotonic(), lease.valid_until, new_token()
        lease.claiming = token
        try:
            now = self._backend.store.now()
            jobs = self.picker.pick(Claim("", wanted, lease.owner, token, now, skip_names=self.left_to_others))
            start_by = lease.valid_for(began, start_by)
            plan_for = self._plan_for
            attempts = [Attempt(job, plan, start_by) for job in jobs if (plan := plan_for(job))]
            lease.held.update(attempts)
            if len(attempts) < len(jobs):
                self._postpone([job for job in jobs if not plan_for(job)], token)
        finally:
            lease.claiming = None
        admission.expect(attempts, self._backend)
        return attempts if jobs else None

    def review_peers(self) -> None:
        if self.unknown_names:
            served = {name for member in self._backend.roster.live() for name in member.profile.job_names}
            self.left_to_others = self.unknown_names & (served | self._plans.isolated_names)

    def _plan_for(self, job: Job) -> Plan | None:
        plan = self._plans.get(job.name)
        if plan and (plan.definition.options.isolate or job.notes):
            if self._isolation is Isolation.REFUSED:
                return None if plan.definition.options.isolate else plan
            if self._isolation is Isolation.OWN_PROCESS:
                is_due = plan.definition.options.isolate or transitions.needs_own_process(job)
                return replace(plan, isolated=True) if is_due else plan
        return plan

    def _postpone(self, jobs: list[Job], token: str) -> None:
        """Other code may know these names: a newer release, or another service."""
        now = self._backend.store.now()
        new_names = {job.name for job in jobs} - self.unknown_names
        self.unknown_names = self.unknown_names | new_names
        self.review_peers()
        served = self.left_to_others
        for name in new_names & self._plans.isolated_names:
            log.warning("The jobs named %r have isolate=True, so they wait for `jobkit worker`", name)
        for name in new_names.difference(served):
            log.warning("No worker has a handler for the job name %r. Its jobs wait until one does", name)

        def postpone(job: Job) -> Job | None:
            delay = 0 if job.name in served else unserved_delay(job.created_at, now)
            return transitions.put_back(job, now, delay) if job.token == token else None

        self._backend.recorder.apply(jobs, postpone, wait=False)
