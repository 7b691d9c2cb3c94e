"""`jobkit status`."""

from datetime import datetime

import click

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.admin.wording import relative
from jobkit_core.api.info import QueueInfo, WorkerInfo
from jobkit_core.cli.output import report, say, table
from jobkit_core.cli.target import Target, target_options
from jobkit_core.model.job import State
from jobkit_core.model.times import to_datetime


@click.command()
@target_options
def status() -> None:
    """Shows job counts, queues, workers, and whatever keeps jobs from running.

    It exits with 0 whenever the store answers. For a check that fails on problems, use doctor.
    """
    runtime = Target.current().open()
    jobs, store, namespace = runtime.jobs, runtime.store, runtime.settings.namespace
    counts = {state: jobs.count(state=state) for state in State}
    queues, workers, findings = jobs.queues(), jobs.workers(), needs_attention(runtime)
    now = to_datetime(store.now())

    def for_people() -> None:
        say(f"Store {store.description}, namespace {namespace}\n")
        table([state.capitalize() for state in counts], [list(counts.values())])
        say()
        if queues:
            table(["Queue", "Waiting", "Oldest", "Workers", "Paused"], (_queue_row(each, now) for each in queues))
        else:
            say("No job is waiting in any queue.")
        say()
        if workers:
            headings = ["Worker", "Host", "PID", "Queues", "Slots", "Seen", "State"]
            table(headings, (_worker_row(each, now) for each in workers))
        else:
            say("No worker is running.")
        if findings:
            say("\nNeeds attention", "yellow")
        for finding in findings:
            say(f"{finding.message}\n  Fix: {finding.fix}", indent=2)

    data = {"counts": counts, "queues": queues, "workers": workers, "attention": findings}
    report({"store": store.description, "namespace": namespace, **data}, for_people)


def _queue_row(queue: QueueInfo, now: datetime) -> list[object]:
    oldest = queue.oldest_at and relative(queue.oldest_at, now)
    return [queue.name, queue.depth, oldest, len(queue.workers), "yes" if queue.paused else "no"]


def _worker_row(worker: WorkerInfo, now: datetime) -> list[object]:
    queues = ", ".join(worker.queues or ["all"])
    state = "silent" if worker.silent else "stopping" if worker.stopping else "running"
    return [worker.id, worker.host, str(worker.pid), queues, worker.concurrency, relative(worker.seen_at, now), state]
