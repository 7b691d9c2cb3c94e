"""`jobkit migrate` and `jobkit move`, which act on whole stores."""

from contextlib import closing

import click

from jobkit_core.admin.moving import move_store
from jobkit_core.cli.output import report
from jobkit_core.cli.target import open_runtime, target_options
from jobkit_core.stores.sql.store import SqlStore


@click.command()
@click.option("--sql", is_flag=True, help="Only print the SQL that creates the tables. It connects to nothing.")
@target_options
def migrate(sql: bool) -> None:
    """Creates the store's tables, or upgrades them to this release's format. It is safe to repeat.

    Run it as a user that may create tables, where the app itself has create_schema=False. It covers the
    outbox too.
    """
    stores = open_runtime().stores
    if sql:
        in_sql = [store for store in stores if isinstance(store, SqlStore)] or stores  # any other says why not
        scripts = [{"store": store.description, "sql": store.schema_sql()} for store in in_sql]
        report(scripts, lambda: click.echo("\n".join(f"-- For {each['store']}\n{each['sql']}" for each in scripts)))
    else:
        results = [{"store": store.description, "message": store.migrate()} for store in stores]
        report(results, "\n".join(f"{each['store']}: {each['message']}" for each in results))


@click.command()
@click.option("--from", "old_url", required=True, metavar="URL", help="The store that the app used before.")
@target_options
def move(old_url: str) -> None:
    """Moves every job, schedule and pause from an earlier store to the one in use. It is safe to repeat.

    Stop the workers of both stores first. The earlier one is read with the same namespace and schema, and
    is left empty.
    """
    runtime = open_runtime(may_create=True)
    earlier = runtime.with_settings(url=old_url.strip(), outbox_url=None, create_schema=False, on_old_format="error")
    with closing(earlier):
        source, target = earlier.store, runtime.store
        moved = move_store(source, target)
    report(
        moved,
        f"Moved from {source.description} to {target.description}. "
        f"Jobs: {moved.jobs:,}. Schedules: {moved.schedules:,}.",
    )
