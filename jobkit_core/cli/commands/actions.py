"""`jobkit retry`, `cancel` and `delete`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from jobkit_core.admin.bulk import Action, Confirmed, apply_to_matching, verb_for
from jobkit_core.admin.search import query_for
from jobkit_core.admin.wording import DONE, WHY_NOT, counted, with_left_alone
from jobkit_core.cli.actor import actor
from jobkit_core.cli.output import report
from jobkit_core.cli.selection import filter_options
from jobkit_core.cli.target import Target, target_options
from jobkit_core.model.job import CANCELLED, ENQUEUED, FAILED, FINISHED, PROCESSING, UNFINISHED
from jobkit_core.runtime import Runtime
from jobkit_core.stores.query import Query


class _Verb(NamedTuple):
    action: Action
    usual_states: tuple[str, ...]  # where the filters name none
    satisfied_states: tuple[str, ...]  # in which a job that does not change is no failure


def _command(verb: _Verb, about: str) -> click.Command:
    @click.command(verb.action, help=about)
    @click.argument("ids", nargs=-1)
    @filter_options
    @click.option("--all", "everything", is_flag=True, help=f"Every job that is {' or '.join(verb.usual_states)}.")
    @click.option("--dry-run", is_flag=True, help="Only say how many jobs match.")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is ever asked.")
    @target_options
    def command(ids: tuple[str, ...], everything: bool, dry_run: bool, yes: bool, **filters: Any) -> None:
        if bool(ids) == (everything or any(filters.values())):
            raise click.UsageError("Give either job ids, or filters such as --state, --name or --all.")
        runtime = Target.current().open()
        if ids:
            return _on_ids(runtime, verb, ids, dry_run)
        query = query_for(filters.pop("tenant"), **filters)
        return _on_matches(runtime, verb, replace(query, states=query.states or verb.usual_states), dry_run, yes)

    return command


def _on_ids(runtime: Runtime, verb: _Verb, given: Sequence[str], dry_run: bool) -> None:
    ids = list(dict.fromkeys(runtime.jobs.get(each).id for each in given))  # an unknown one stops it all
    if dry_run:
        return _report(verb, len(ids), None)
    store, apply = runtime.store, verb_for(runtime, verb.action)
    unchanged = [each for each in ids if not apply(store.get([each]), actor())]
    _report(verb, len(ids), len(ids) - len(unchanged))
    if refused := [job for job in store.get(unchanged) if job.state not in verb.satisfied_states]:
        states = " ".join(f"Job {job.id} is {job.state}." for job in refused)
        raise click.ClickException(f"{states} {WHY_NOT[verb.action]}")
    return None


def _on_matches(runtime: Runtime, verb: _Verb, query: Query, dry_run: bool, yes: bool) -> None:
    store, confirmed = runtime.store, None
    counted_at, total = store.now(), store.count(query)
    if dry_run:
        return _report(verb, total, None)
    if not total:  # nothing was asked, so a job that comes to match now must not change
        return _report(verb, 0, 0)
    if not yes and sys.stdin.isatty():
        click.confirm(f"{verb.action.capitalize()} {counted(total, 'job')}?", abort=True, err=True)
        confirmed = Confirmed(total, counted_at)
    pages = apply_to_matching(runtime, verb.action, query, actor=actor(), confirmed=confirmed)
    matched = changed = left_alone = 0
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task(verb.action.capitalize(), total=total)
            for in_page, changed_in_page in pages:
                matched, changed = matched + in_page, changed + changed_in_page
                progress.update(bar, completed=matched)
        left_alone = total - matched if confirmed else 0
    finally:  # after an outage or Ctrl+C too, since what was done stays done
        _report(verb, matched, changed, left_alone)
    return None


def _report(verb: _Verb, matched: int, changed: int | None, left_alone: int = 0) -> None:
    if changed is None:
        text = f"Found {counted(matched, 'job')}, and changed nothing."
    else:
        text = f"{DONE[verb.action]} {counted(changed, 'job')}" + (f" of {matched:,}." if changed < matched else ".")
    report({"matched": matched, "changed": changed or 0}, with_left_alone(text, left_alone))


retry = _command(
    _Verb("retry", (FAILED,), (ENQUEUED, PROCESSING)),
    """Runs failed, cancelled or scheduled jobs now. A finished one gets fresh retries.

    Give IDS or filters. Filters without --state select failed jobs only.

    \b
    Example:
      jobkit retry --name SendEmail --text "connection refused"
    """,
)
cancel = _command(
    _Verb("cancel", UNFINISHED, (*UNFINISHED, CANCELLED)),
    """Cancels jobs. A running job is told to stop, and ends when its handler does.

    Give IDS or filters. Filters without --state select every unfinished job.

    \b
    Example:
      jobkit cancel --queue reports --state enqueued,scheduled
    """,
)
delete = _command(
    _Verb("delete", FINISHED, ()),
    """Deletes jobs for good, unless they are running.

    Give IDS or filters. Filters without --state select finished jobs only.

    \b
    Example:
      jobkit delete --state failed --name OldImport
    """,
)
