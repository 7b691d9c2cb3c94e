"""`jobkit doctor`."""

from pathlib import Path

import click

from jobkit_core.admin.wording import counted
from jobkit_core.cli.checks import Check, examine
from jobkit_core.cli.output import report, say
from jobkit_core.cli.target import Target, target_options

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@click.option("--strict", is_flag=True, help="Exit with 1 on a warning too.")
@target_options
@click.pass_context
def doctor(context: click.Context, strict: bool) -> None:
    """Checks the set-up, and gives the fix for each finding. It changes nothing, and exits with 1 on a problem.

    It looks at the app's handlers, the store's reachability, format and durability, queues and job names that
    no worker serves, jobs and schedules that the app cannot decode, schedules whose ids clash, a default SQLite
    file in a container, and the Alembic filter. Run it from the app's folder.
    """
    checks = list(examine(Target.current().open(), Path.cwd()))
    failing = ("problem", "warning") if strict else ("problem",)
    passed = not any(check.level in failing for check in checks)
    report({"ok": passed, "checks": checks}, lambda: _show(checks))
    context.exit(0 if passed else 1)


def _show(checks: list[Check]) -> None:
    for check in checks:
        click.secho(f"{check.level:<9}", fg=_COLOURS[check.level], nl=False)
        say(check.message)
        if check.fix:
            say(f"Fix: {check.fix}", indent=9)
    levels = [check.level for check in checks]
    say(f"\n{counted(levels.count('problem'), 'problem')}, {counted(levels.count('warning'), 'warning')}.")
