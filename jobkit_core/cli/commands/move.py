"""`jobkit move`."""

from contextlib import closing

import click

from jobkit_core.admin.moving import move_store
from jobkit_core.cli.output import report
from jobkit_core.cli.target import Target, target_options


@click.command()
@click.option("--from", "old_url", required=True, metavar="URL", help="The store that the app used before.")
@target_options
def move(old_url: str) -> None:
    """Moves every job, schedule and pause from an earlier store to the one in use. It is safe to repeat.

    Stop the workers of both stores first. The earlier one is read with the same namespace and schema, and
    is left empty.
    """
    runtime = Target.current().open(may_create=True)
    earlier = runtime.with_settings(url=old_url.strip(), outbox_url=None, create_schema=False, on_old_format="error")
    with closing(earlier):
        source, target = earlier.store, runtime.store
        moved = move_store(source, target)
    report(
        moved,
        f"Moved from {source.description} to {target.description}. "
        f"Jobs: {moved.jobs:,}. Schedules: {moved.schedules:,}.",
    )
