"""`InOrder`: jobs with one key form a line, and only the job that has the turn can be claimed.

The others are blocked on the line's key. Whenever a job joins or leaves a line it is stored `unsettled`, and settling
gives the turn to the first. Two writers may each give it to another job, as when a transaction commits late. So a
worker looks at the line after its claim, and runs the job only if no other has the turn or an earlier place.

That check also makes it safe to give out turns early, which `claim_followers` does for a worker's prefetch.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, takewhile

from jobkit_core.model import positions
from jobkit_core.model.job import ENQUEUED, PROCESSING, SMALL_JOB, Job
from jobkit_core.stores.contract import PAUSED_QUEUE, InLine, Jobs, Store, in_pages
from jobkit_core.updater import Changed, Updater, write


def place_at_the_back(store: Jobs, new: Iterable[Job]) -> None:
    """Changes jobs that are about to be inserted. Clocks differ, so their places follow those that are stored."""
    lines: defaultdict[str, list[Job]] = defaultdict(list)
    for job in new:
        if job.order_key:
            lines[job.order_key].append(job)
    for keys in in_pages(lines):
        backs = store.line_ends(keys, 1, last=True)
        for key in keys:
            behind = positions.place_of(backs[key][0].position) + 1 if key in backs else 0
            for job in lines[key]:
                job.position = positions.next_place(max(behind, job.created_at))
                job.blocked_on, job.unsettled = key if job.state == ENQUEUED else None, False
            first = lines[key][0]
            if key in backs:  # the jobs ahead may all finish before this one is stored
                first.unsettled = True
            else:
                first.position, first.blocked_on = positions.with_turn(first.position or 0), None


def disputed(store: Store, claimed: Iterable[Job]) -> set[str]:
    """The ids of the jobs that must not start."""
    unsure = [job for job in claimed if job.order_key and not positions.keeps_turn(job.position or 0)]
    fronts = store.line_ends({job.order_key or "" for job in unsure}, 2) if unsure else {}
    undisputed = {front[0].job_id for front in fronts.values() if _is_undisputed(front)}
    return {job.id for job in unsure} - undisputed


def claim_followers(store: Store, leaders: Sequence[Job], each: int) -> tuple[dict[str, list[Job]], list[Job]]:
    """Claims up to `each` jobs behind every leader, under its token and with the turn. No leader may have ended.

    Returns them by their leader's id. It also returns those that it claimed behind a job that it did not get.
    """
    by_line = {job.order_key or "": job for job in leaders}
    behind = {
        by_line[key].id: [job_id for _, job_id in rest]
        for key, (first, *rest) in store.line_ends(by_line, 1 + each).items()
        if rest and first.job_id == by_line[key].id
    }
    if not behind:
        return {}, []
    paused = {entry.key for entry in store.read(PAUSED_QUEUE)}
    sizes = store.sizes(list(chain(*behind.values())))
    small = {job.id: job for job in store.get([job_id for job_id, size in sizes.items() if size <= SMALL_JOB])}
    claims = {
        leader.id: list(_claims_behind(leader, map(small.get, behind[leader.id])))
        for leader in leaders
        if leader.id in behind and leader.queue not in paused
    }
    stored, losers = write(store, list(chain(*claims.values())))
    lost = {job.id for job in losers}
    followers = {
        leader_id: list(takewhile(lambda job: job.id not in lost, (new for _, new in changes)))
        for leader_id, changes in claims.items()
    }
    unbroken = {job.id for job in chain(*followers.values())}
    return followers, [new for _, new in stored if new.id not in unbroken]


def _claims_behind(leader: Job, line: Iterable[Job | None]) -> Iterator[Changed]:
    """It stops at the first job that is not just like the leader and due, as its worker may not be the one for it."""
    like_the_leader = leader.order_key, leader.name, leader.queue, leader.priority
    for job in line:
        if not job or (job.blocked_on, job.name, job.queue, job.priority) != like_the_leader:
            return
        if job.version > 1 and job.read_notes().get("crashes"):
            return
        claimed = job.copy()
        claimed.state, claimed.blocked_on, claimed.position = PROCESSING, None, positions.with_turn(job.position or 0)
        claimed.owner, claimed.token, claimed.started_at = leader.owner, leader.token, leader.started_at
        yield job, claimed


def without_turn(job: Job) -> Job:
    job = job.copy()
    job.position, job.unsettled = positions.place_of(job.position or 0), True
    job.blocked_on = job.order_key if job.state == ENQUEUED else None
    return job


def line_of(job: Job) -> str | None:
    """The order key of the line that it is in, has left or will join."""
    line = job.read_notes().get("line") if job.notes else None
    return line and line[0]


def pass_turns(store: Store, updater: Updater, order_keys: Collection[str]) -> bool:
    """Gives each line's turn to its first job. Returns `False` if a user's transaction has locked one of those."""
    is_done = True
    while order_keys:
        fronts = store.line_ends(order_keys, 2)
        firsts = {front[0].job_id: (key, front[0]) for key, front in fronts.items() if not _is_undisputed(front)}
        order_keys = {key for key, _ in firsts.values()}
        for jobs in store.pages_by_id(firsts):
            as_seen = [job for job in jobs if job.position == firsts[job.id][1].position]
            # A claimed job's worker settles the dispute itself.
            stored, losers = write(store, [(job, _toggled(job)) for job in as_seen if job.state != PROCESSING])
            updater.publish(stored)
            versions = {job.id: job.version for job in losers}
            locked = [job for job in store.get(versions) if job.version == versions[job.id]] if losers else []
            is_done = is_done and not locked
            order_keys -= {job.order_key for job in as_seen if job.state == PROCESSING}
            order_keys -= {new.order_key for _, new in stored if positions.has_turn(new.position or 0)}
            order_keys -= {job.order_key for job in locked}
    return is_done


def _is_undisputed(front: Sequence[InLine]) -> bool:
    """Whether the first of these has the turn, and may use it."""
    first, *behind = (each.position for each in front)
    is_earliest = not behind or behind[0] >= positions.place_of(first)
    return positions.keeps_turn(first) or (positions.has_turn(first) and is_earliest)


def _toggled(first: Job) -> Job:
    """The first job of a line gets the turn. If it has a disputed turn, it gives that up."""
    if positions.has_turn(first.position or 0):
        changed = without_turn(first)
        changed.unsettled = first.unsettled
        return changed
    changed = first.copy()
    changed.position, changed.blocked_on = positions.with_turn(first.position or 0), None
    return changed
