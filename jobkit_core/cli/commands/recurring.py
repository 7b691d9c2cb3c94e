"""`jobkit recurring`."""

from collections.abc import Callable

import click

from jobkit_core.api.info import RecurringInfo
from jobkit_core.backend import Backend
from jobkit_core.cli.actor import actor
from jobkit_core.cli.output import report, table
from jobkit_core.cli.selection import tenant_option
from jobkit_core.cli.target import Target, target_options
from jobkit_core.model.errors import JobNotFound
from jobkit_core.recurring.ticks import Schedule, schedule_key


@click.group(invoke_without_command=True)
@target_options
@click.pass_context
def recurring(context: click.Context) -> None:
    """Lists the schedules, or with a command acts on one.

    With --url, a schedule that is declared in code is listed only while a worker that declares it runs.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_)


@recurring.command("list")
@tenant_option
@target_options
def list_(tenant: str | None) -> None:
    """Lists the schedules."""
    schedules = Target.current().open().schedules.list(tenant)
    rows = (
        [each.id, each.name, _timing(each), each.next_run_at or "paused", each.last_run_at, each.tenant]
        for each in schedules
    )
    headings = ["ID", "Job", "When", "Next run", "Last run", "Tenant"]
    report(schedules, (lambda: table(headings, rows)) if schedules else "There is no schedule.")


def _on_one(act: Callable[[Backend, Schedule], None]) -> click.Command:
    @recurring.command(act.__name__, help=act.__doc__)
    @click.argument("id")
    @tenant_option
    @target_options
    def command(id: str, tenant: str | None) -> None:
        backend = Target.current().open(may_create=True)
        for spelling in (id, id.strip()):
            if schedule := backend.schedules.get(schedule_key(tenant, spelling)):
                return act(backend, schedule)
        raise JobNotFound(f"There is no schedule {id!r}. `jobkit recurring` lists them, and a tenant's needs --tenant.")

    return command


@_on_one
def trigger(backend: Backend, schedule: Schedule) -> None:
    """Enqueues the schedule's job now."""
    job_id = backend.firing.trigger(schedule, actor())
    report({"id": schedule.id, "job_id": job_id}, f"Enqueued job {job_id}.")


@_on_one
def pause(backend: Backend, schedule: Schedule) -> None:
    """Stops the schedule from firing."""
    changed = backend.schedules.set_paused(schedule.key, True)
    report({"id": schedule.id, "changed": changed}, f"{schedule.id!r} is paused.")


@_on_one
def resume(backend: Backend, schedule: Schedule) -> None:
    """Lets the schedule fire again, from its next tick."""
    changed = backend.schedules.set_paused(schedule.key, False)
    report({"id": schedule.id, "changed": changed}, f"{schedule.id!r} is active.")


@_on_one
def remove(backend: Backend, schedule: Schedule) -> None:
    """Removes a schedule that was added at run time."""
    changed = backend.schedules.remove(schedule.key)
    report({"id": schedule.id, "changed": changed}, f"Removed {schedule.id!r}.")


def _timing(schedule: RecurringInfo) -> str:
    return f"{schedule.cron} ({schedule.timezone})" if schedule.cron else f"every {schedule.every:,.10g} s"
