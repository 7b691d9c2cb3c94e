"""What must be stored before some jobs may start: places in their limits, and the fact of the start."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from jobkit_core.client.backend import Backend
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.model.times import SECOND
from jobkit_core.scheduling.allowances import Allowance, allowances
from jobkit_core.scheduling.limits import parking_delay
from jobkit_core.worker.attempt import Attempt

log = logging.getLogger("jobkit")

_LOCKED_DELAY = SECOND // 10


def expect(attempts: list[Attempt], backend: Backend) -> None:
    """Saves the jobs of a claim their own round trips. Each is still admitted when its turn comes."""
    if len(attempts) > 1:
        limited = [attempt for attempt in attempts if attempt.plan.definition.options.limits]
        if wanted := [each for attempt in limited for each in _allowances(attempt)]:
            with suppress(Exception):  # `admit` will meet the same fault, and deal with it
                backend.limits.expect(wanted)


async def admit(attempt: Attempt, backend: Backend, on_loop: bool, *, ignore_rates: bool) -> bool:
    """Returns whether the attempt may start. If not, it is marked to be put back."""
    job = attempt.job
    wanted = attempt.allowances = [each for each in _allowances(attempt) if not (ignore_rates and each.window)]
    if attempt.error:  # the attempt starts only to fail
        return True
    try:
        attempt.put_back = await _obstacle(attempt, wanted, backend, on_loop)
    except StoreUnavailable as error:
        log.warning("Job %s could not be started, and goes back to its queue: %s", job.id, error)
        attempt.hand_back()
    if attempt.put_back:
        backend.limits.release(wanted)
        return False
    for each in wanted:
        each.used = not each.lapsed
    return True


def _allowances(attempt: Attempt) -> Sequence[Allowance]:
    job, definition = attempt.job, attempt.plan.definition
    if definition.options.limits and not (attempt.allowances or attempt.error):
        try:
            if attempt.record is None:
                attempt.record = definition.decode(job)
            attempt.allowances = allowances(definition.options, job, attempt.record)
        except BaseException as error:
            attempt.error = error
    return attempt.allowances


async def _obstacle(
    attempt: Attempt, wanted: list[Allowance], backend: Backend, on_loop: bool
) -> tuple[int, int, str | None] | None:
    job = attempt.job
    if full := await backend.limits.acquire(wanted, on_loop):
        full.awaited, now = True, backend.store.known_now()
        return now, parking_delay(job, now), full.key
    if job.unique_key or job.read_notes().get("crashes"):
        if not (started := await backend.limits.starts.ask(job, on_loop)):
            # If it is locked, a transaction matched its key and the job must see what that commits.
            return backend.store.known_now(), _LOCKED_DELAY, None
        attempt.job = started
    return None
