"""`jobkit status`, `pause` and `resume`."""

from datetime import datetime

import click

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.admin.expiry import expired_lately
from jobkit_core.admin.wording import relative
from jobkit_core.api.info import QueueInfo, WorkerInfo
from jobkit_core.cli.commands.limits import limits_table
from jobkit_core.cli.output import report, say, table
from jobkit_core.cli.target import open_admin, open_runtime, target_options
from jobkit_core.model.job import State
from jobkit_core.model.text import queue_name
from jobkit_core.model.times import to_datetime

_MOST_LIMITS = 10


@click.command()
@target_options
def status() -> None:
    """Shows job counts, queues, the limits that block jobs, workers, and whatever keeps jobs from running.

    It exits with 0 whenever the store answers. For a check that fails on problems, use doctor.
    """
    runtime = open_runtime()
    jobs, store, namespace = runtime.jobs, runtime.store.description, runtime.settings.namespace
    counts = {state: jobs.count(state=state) for state in State}
    queues, workers = jobs.queues(), jobs.workers()
    blocking = runtime.admin.limits.blocking()
    blocked = sum(each.waiting for each in blocking)
    findings = [*needs_attention(runtime.admin), *expired_lately(runtime.admin)]
    now = to_datetime(runtime.admin.now())

    def for_people() -> None:
        say(f"Store {store}, namespace {namespace}\n")
        table([state.capitalize() for state in counts], [list(counts.values())])
        say()
        if queues:
            table(["Queue", "Waiting", "Oldest", "Workers", "Paused"], (_queue_row(each, now) for each in queues))
        else:
            say("No job is waiting in any queue.")
        say()
        if blocking:
            say(f"Blocked by a limit or a line: {blocked:,} of the waiting jobs")
            limits_table(blocking[:_MOST_LIMITS])
            if len(blocking) > _MOST_LIMITS:
                say(f"and {len(blocking) - _MOST_LIMITS:,} more, which `jobkit limits` lists.")
            say()
        if workers:
            late = {each.subject for each in findings if each.kind == "late_worker"}
            headings = ["Worker", "Host", "PID", "Queues", "Slots", "Seen", "State"]
            table(headings, (_worker_row(each, each.id in late, now) for each in workers))
        else:
            say("No worker is running.")
        if findings:
            say("\nNeeds attention", "yellow")
        for finding in findings:
            say(f"{finding.message}\n  Fix: {finding.fix}", indent=2)

    data = {"counts": counts, "queues": queues, "workers": workers, "attention": findings}
    report({"store": store, "namespace": namespace, **data, "blocked": blocked, "limits": blocking}, for_people)


def _queue_row(queue: QueueInfo, now: datetime) -> list[object]:
    oldest = queue.oldest_at and relative(queue.oldest_at, now)
    return [queue.name, queue.depth, oldest, len(queue.workers), "yes" if queue.paused else "no"]


def _worker_row(worker: WorkerInfo, is_late: bool, now: datetime) -> list[object]:
    queues = ", ".join(worker.queues or ["all"])
    state = "silent" if worker.silent else "late" if is_late else "stopping" if worker.stopping else "running"
    return [worker.id, worker.host, str(worker.pid), queues, worker.concurrency, relative(worker.seen_at, now), state]


@click.command()
@click.argument("queues", nargs=-1, required=True)
@target_options
def pause(queues: tuple[str, ...]) -> None:
    """Stops every worker from starting the jobs of these QUEUES. Running jobs finish, and new ones wait."""
    _set_paused(queues, True)


@click.command()
@click.argument("queues", nargs=-1, required=True)
@target_options
def resume(queues: tuple[str, ...]) -> None:
    """Lets workers start the jobs of these QUEUES again."""
    _set_paused(queues, False)


def _set_paused(given: tuple[str, ...], paused: bool) -> None:
    names = list(dict.fromkeys(map(queue_name, given)))
    admin = open_admin(may_create=True)
    known = {queue.name: queue.paused for queue in admin.queues()}
    for name in names:
        admin.set_queue_paused(name, paused)
    results = [{"queue": name, "paused": paused, "changed": known.get(name, False) != paused} for name in names]
    report(results, "\n".join(_pause_message(name, known.get(name), paused) for name in names))


def _pause_message(name: str, was_paused: bool | None, paused: bool) -> str:
    if paused:
        hint = " No job waits in it now, so check its spelling." if was_paused is None else ""
        return f"The queue {name!r} was paused already." if was_paused else f"Paused the queue {name!r}.{hint}"
    return f"Resumed the queue {name!r}." if was_paused else f"The queue {name!r} was not paused."
