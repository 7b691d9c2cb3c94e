"""`jobkit show`."""

import click

from jobkit_core.api.info import JobInfo
from jobkit_core.cli.output import as_json, report, say, table
from jobkit_core.cli.target import Target, target_options
from jobkit_core.model.history import HistoryEntry


@click.command()
@click.argument("id")
@target_options
def show(id: str) -> None:
    """Shows the job with this ID: its arguments, result or error, history and log lines."""
    job = Target.current().open().jobs.get(id)
    report(job, lambda: _show(job))


def _show(job: JobInfo) -> None:
    facts = {
        "ID": job.id,
        "Job": job.name,
        "Title": job.display_name if job.display_name != job.name else None,
        "State": f"{job.state}, overdue" if job.overdue else job.state,
        "Queue": job.queue,
        "Priority": job.priority,
        "Attempts": job.attempts,
        "Progress": job.progress and f"{job.progress.percent:.0f}% {job.progress.message or ''}",
        "Worker": job.worker,
        "Tenant": job.tenant,
        "Correlation id": job.correlation_id,
        "Batch": job.batch_id,
        "After": ", ".join(job.parent_ids) or None,
        "Due": None if job.state.finished else job.run_at,
        "Arguments": as_json(job.args),
        "Headers": as_json(job.headers) if job.headers else None,
        "Result": None if job.result is None else as_json(job.result),
    }
    table(["", ""], ([name, value] for name, value in facts.items() if value is not None))
    say()
    table(["When", "State", "Details"], ([entry.at, entry.state, _about(entry)] for entry in job.history))
    if logs := next((entry.logs for entry in reversed(job.history) if entry.logs), None):
        say("\nLatest log lines")
        say("\n".join(logs), indent=2)
    if job.error:
        say("\nLatest error", "red")
        say((job.error.traceback or f"{job.error.type}: {job.error.message}").rstrip(), indent=2)


def _about(entry: HistoryEntry) -> str:
    parts = (
        entry.attempt and f"Attempt {entry.attempt} on {entry.worker}",
        entry.error and f"{entry.error.type}: {entry.error.message}",
        entry.reason,
        entry.actor and f"By {entry.actor}.",
    )
    return " ".join(part for part in parts if part)
