"""Claims due jobs, and turns those that this worker can run into attempts."""

import sys
import time
from collections import deque
from collections.abc import Collection, Container
from dataclasses import dataclass, replace
from enum import Enum, auto

from jobkit_core.execution.attempt import Attempt
from jobkit_core.execution.plans import Plan, Plans
from jobkit_core.limits import lines
from jobkit_core.logs import log
from jobkit_core.model import transitions
from jobkit_core.model.ids import new_token
from jobkit_core.model.job import Job
from jobkit_core.stores import Claim, Store
from jobkit_core.updater import Updater
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.picker import Picker
from jobkit_core.worker_registry import WorkerRegistry
from jobkit_core.workflows.settling import Workflows

_FEWEST_FOLLOWERS, _MOST_FOLLOWERS = 10, 64  # in one line


class Isolation(Enum):
    """What becomes of a job with `isolate=True`."""

    OWN_PROCESS = auto()  # under `jobkit worker`
    REFUSED = auto()  # in any other worker
    IN_PLACE = auto()  # in `drain`


@dataclass(eq=False, repr=False)
class Claimer:
    _store: Store
    _updater: Updater
    _workflows: Workflows
    _workers: WorkerRegistry
    _plans: Plans
    _lease: Lease
    picker: Picker
    _isolation: Isolation

    def __post_init__(self) -> None:
        self._has_handlers = False
        self._skipped_names: Collection[str] = ()
        self.unknown_names: set[str] = set()
        self.claimed = 0  # a claim that is handed back counts too
        self.most = sys.maxsize

    @property
    def has_handlers(self) -> bool:
        self._has_handlers = self._has_handlers or bool(self._plans.names)  # one may be added late
        return self._has_handlers

    def claim(self, wanted: int, followers: int = 0, quick_names: Container[str] = ()) -> list[Attempt] | None:
        """Returns `None` if there was nothing to claim. Jobs with `quick_names` may bring that many `followers`."""
        if not (self.has_handlers and (wanted := min(wanted, self.most - self.claimed))):
            return None
        lease = self._lease
        began, start_by, token = time.monotonic(), lease.valid_until, new_token()
        lease.claiming = token
        try:
            claim = Claim("", (), wanted, wanted, lease.owner, token, self._store.now(), skip_names=self._skipped_names)
            jobs = self.picker.pick(claim)
            found_any, jobs = bool(jobs), self._in_turn(jobs, token)
            start_by = lease.valid_for(began, start_by)
            usual = {name: self._plan_for(name) for name in {job.name for job in jobs}}
            attempts = [
                Attempt(job, self._own_plan(job, plan) if job.notes else plan, start_by)
                for job in jobs
                if (plan := usual[job.name])
            ]
            # Followers do not wait for their tenant's turn, so they are taken only when no other job is ready.
            room = min(followers, self.most - self.claimed - len(attempts)) if self.picker.took_the_last else 0
            leaders = [each for each in attempts if each.job.order_key and each.job.name in quick_names] if room else []
            behind = self._claim_followers(leaders, room, token) if leaders else []
            lease.held.update(attempts, behind)
            self.claimed += len(attempts) + len(behind)
            if len(attempts) < len(jobs):
                self._leave_to_others([job for job in jobs if not usual[job.name]], token)
        finally:
            lease.claiming = None
        return attempts if found_any else None

    def review_peers(self) -> None:
        """Claims skip the unknown names that another worker runs, or that only `jobkit worker` can."""
        if self.unknown_names:
            served = {name for worker in self._workers.live() for name in worker.profile.job_names}
            self._skipped_names = self.unknown_names & (served | self._plans.isolated_names)

    def _plan_for(self, name: str) -> Plan | None:
        plan = self._plans.get(name)
        if plan and plan.job_type.options.isolate and self._isolation is not Isolation.IN_PLACE:
            return replace(plan, isolated=True) if self._isolation is Isolation.OWN_PROCESS else None
        return plan

    def _in_turn(self, jobs: list[Job], token: str) -> list[Job]:
        """Leaves out the jobs whose turn in their line is disputed, and blocks them again."""
        if not (disputed := lines.disputed(self._store, jobs)):
            return jobs
        self._block([job for job in jobs if job.id in disputed], token)
        return [job for job in jobs if job.id not in disputed]

    def _claim_followers(self, leaders: list[Attempt], room: int, token: str) -> list[Attempt]:
        """A few long runs cost less than many short ones, as the last job of each passes its turn on as usual."""
        each = min(max(_FEWEST_FOLLOWERS, room // len(leaders)), _MOST_FOLLOWERS, room)
        leaders = leaders[: room // each]
        followers, out_of_turn = lines.claim_followers(self._store, [leader.job for leader in leaders], each)
        self._block(out_of_turn, token)
        for leader in leaders:
            if jobs := followers.get(leader.job.id):
                usual = self._plan_for(leader.job.name) or leader.plan
                leader.followers = deque(Attempt(job, self._own_plan(job, usual), leader.start_by) for job in jobs)
        return [follower for leader in leaders for follower in leader.followers or ()]

    def _block(self, jobs: list[Job], token: str) -> None:
        now = self._store.now()

        def block(job: Job) -> Job | None:
            return transitions.put_back(lines.without_turn(job), now) if job.token == token else None

        self._workflows.settle(self._updater.apply(jobs, block, wait=False))

    def _own_plan(self, job: Job, plan: Plan) -> Plan:
        """A job may have its own timeout, or be a suspect that needs a process of its own."""
        if own := job.read_notes().get("options"):
            plan = replace(plan, job_type=replace(plan.job_type, options=replace(plan.job_type.options, **own)))
        is_due = self._isolation is Isolation.OWN_PROCESS and transitions.needs_own_process(job)
        return replace(plan, isolated=True) if is_due else plan

    def _leave_to_others(self, jobs: list[Job], token: str) -> None:
        """Other code may know these names: a newer release, or another service."""
        now = self._store.now()
        new_names = {job.name for job in jobs} - self.unknown_names
        self.unknown_names = self.unknown_names | new_names
        self.review_peers()
        skipped = self._skipped_names
        for name in new_names & self._plans.isolated_names:
            log.warning("The jobs named %r have isolate=True, so they wait for `jobkit worker`", name)
        for name in new_names.difference(skipped):
            log.warning("No worker has a handler for the job name %r. Its jobs wait until one does", name)

        def put_back(job: Job) -> Job | None:
            delay = 0 if job.name in skipped else transitions.unserved_delay(job.created_at, now)
            return transitions.put_back(job, now, delay) if job.token == token else None

        self._updater.apply(jobs, put_back, wait=False)
