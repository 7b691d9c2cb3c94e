"""`jobkit jobs`."""

from datetime import datetime
from typing import Any

import click

from jobkit_core.admin.wording import relative
from jobkit_core.api.info import JobInfo
from jobkit_core.cli.output import as_json, report, table
from jobkit_core.cli.selection import filter_options, job_id
from jobkit_core.cli.target import Target, target_options
from jobkit_core.model.job import State
from jobkit_core.model.times import to_datetime

_LONGEST_DETAIL = 100


@click.command()
@filter_options
@click.option("--limit", "-n", metavar="N", type=click.IntRange(min=1), default=50, show_default=True, help="At most.")
@click.option("--all", "everything", is_flag=True, help="List every match, with no limit.")
@click.option("--before", metavar="ID", callback=job_id, help="Go on after this job, the last of the page before.")
@click.option("--count", is_flag=True, help="Print only how many match.")
@target_options
def jobs(limit: int, everything: bool, count: bool, tenant: str | None, **filters: Any) -> None:
    """Lists the jobs that match every filter, newest first.

    \b
    Example:
      jobkit jobs --state failed --text "connection refused"
    """
    runtime = Target.current().open()
    manager = runtime.jobs.for_tenant(tenant) if tenant else runtime.jobs
    if count:
        return click.echo(manager.count(**filters))
    found = manager.find(limit=None if everything else limit + 1, **filters)
    shown = found if everything else found[:limit]
    now = to_datetime(runtime.store.now())
    headings = ["ID", "State", "Job", "Queue", "Tries", "Created", "Details"]
    rows = (
        [job.id, job.state, job.name, job.queue, job.attempts, relative(job.created_at, now), _detail(job, now)]
        for job in shown
    )
    report(shown, (lambda: table(headings, rows, crop=True)) if shown else "No job matches.")
    if len(found) > len(shown):
        click.echo(f"More jobs match. Add --before {shown[-1].id}, or --all.", err=True)
    return None


def _detail(job: JobInfo, now: datetime) -> str:
    text = f"{job.error.type}: {job.error.message}" if job.error else as_json(job.args)
    if job.overdue:
        text = f"overdue; {text}"
    elif job.state is State.SCHEDULED:
        text = f"due {relative(job.run_at, now)}; {text}"
    return text if len(text) <= _LONGEST_DETAIL else f"{text[: _LONGEST_DETAIL - 3]}..."
