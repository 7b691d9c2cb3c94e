"""`jobkit doctor`, and each thing that it checks."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Literal

import click

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.admin.expiry import expired_lately
from jobkit_core.admin.wording import counted
from jobkit_core.cli.output import report, say
from jobkit_core.cli.target import open_runtime, target_options
from jobkit_core.model.errors import JobKitError, StoreUnavailable
from jobkit_core.runtime import Runtime
from jobkit_core.settings import unquoted
from jobkit_core.stores import Query, Store
from jobkit_core.worker_registry import HEARTBEAT

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container", "ECS_CONTAINER_METADATA_URI_V4")
_ONLY_WARNINGS = {"paused_queue", "zero_limit", "expired_jobs", "unserved_schedule"}
_ONLY_WARNINGS |= {"late_worker", "lost_worker", "silent_worker", "stalled_worker"}
_OWN_TABLES = ("_jobs", "_links", "_entries")
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages"}
_USES_ALEMBIC = re.compile(r"^\s*(from|import) alembic\b", re.MULTILINE)
_IMPORTS_FILTER = re.compile(r"^[^#\n]*\bjobkit_core(\.| import .*)alembic\b", re.MULTILINE)
_PASSES_FILTER = re.compile(r"""^[^#\n]*\binclude_(object|name)(["']\]?)?\s*[=:]""", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Check:
    topic: str
    level: Literal["ok", "warning", "problem"]
    message: str
    fix: str | None = None


@click.command()
@click.option("--strict", is_flag=True, help="Exit with 1 on a warning too.")
@target_options
@click.pass_context
def doctor(context: click.Context, strict: bool) -> None:
    """Checks the set-up, and gives the fix for each finding. It changes nothing, and exits with 1 on a problem.

    It looks at the app's handlers, the store's reachability, format and durability, queues and job names that
    no worker serves, limits set to 0, lines held by a failed job, expired jobs, jobs and schedules that the app
    cannot decode, schedules whose ids clash, a default SQLite file in a container, and the Alembic filter.
    Run it from the app's folder.
    """
    runtime = open_runtime()
    checks = [*_handlers(runtime), *_environment(runtime)]
    for store in runtime.stores:
        checks += _store(runtime, store)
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


def _store(runtime: Runtime, store: Store) -> Iterator[Check]:
    namespace, is_main = runtime.settings.namespace, store is runtime.store
    try:
        store.read(HEARTBEAT)
        yield Check("store", "ok", f"The {'store' if is_main else 'outbox'} {store.description} answers.")
        yield Check("format", "ok", f"Its namespace {namespace} has this release's format.")
        yield from _durability(store)
        yield from _alembic(store, namespace)
        if is_main:
            yield from _jobs_and_workers(runtime)
        elif store.description != runtime.store.description and store.count(Query(), cap=1):
            message = "The outbox's database holds jobs from when it was the store. No worker looks there."
            yield Check("outbox", "warning", message, "Bring them over with `jobkit move --from URL`.")
    except StoreUnavailable as error:
        yield Check("store", "problem", str(error), "Check the URL, and that this machine can reach the store.")
    except JobKitError as error:
        fix = "If the URL and the namespace are right, run `jobkit migrate` from the newest release in use."
        yield Check("format", "problem", str(error), fix)


def _handlers(runtime: Runtime) -> Iterator[Check]:
    try:
        runtime.check_handlers()
    except JobKitError as error:
        yield Check("handlers", "problem", str(error), "Correct that in the app. No worker starts until then.")
    else:
        if number := sum(bool(each.handler) for each in runtime.registry.job_types):
            yield Check("handlers", "ok", f"The app has {counted(number, 'handler')}, with nothing missing.")


def _environment(runtime: Runtime) -> Iterator[Check]:
    in_container = any(map(os.path.exists, _CONTAINER_FILES)) or any(map(os.environ.get, _CONTAINER_VARIABLES))
    if in_container and "url" not in runtime.settings.model_fields_set:
        message = "This is a container, and the jobs are in the default SQLite file, which is lost when it is replaced."
        fix = "Set JOBKIT_URL to a database server, or to a SQLite file on a volume."
        yield Check("container", "problem", message, fix)
    variable = unquoted(os.environ.get("JOBKIT_URL", ""))
    if variable and variable != runtime.settings.url and runtime.registry.job_types:
        message = "The variable JOBKIT_URL is ignored, as the app gives a url of its own."
        yield Check("url", "warning", message, "Remove one of the two.")


def _durability(store: Store) -> Iterator[Check]:
    if not store.durable:
        yield Check("durability", "warning", "The jobs end with their process.", "Outside tests, set JOBKIT_URL.")
    elif risks := store.review():
        yield from (Check("durability", "problem", risk, fix) for risk, fix in risks)
    else:
        yield Check("durability", "ok", "No setting of the store was found to put jobs at risk.")


def _jobs_and_workers(runtime: Runtime) -> Iterator[Check]:
    findings = [*needs_attention(runtime.admin, thorough=True), *expired_lately(runtime.admin)]
    for each in findings:
        yield Check(each.kind, "warning" if each.kind in _ONLY_WARNINGS else "problem", each.message, each.fix)
    if blocking := runtime.admin.limits.blocking():
        most, blocked = blocking[0], sum(each.waiting for each in blocking)
        message = f"Limits and lines block {counted(blocked, 'job')}, the most behind {most.name!r}."
        yield Check("limits", "ok", f"{message} `jobkit limits` lists them.")
    if not runtime.admin.workers.live():
        fix = "Start the app with run_workers on, or run `jobkit worker`."
        yield Check("workers", "warning", "No worker is running.", fix)
    elif not findings:
        yield Check("workers", "ok", "Every waiting job has a worker that can run it.")


def _alembic(store: Store, namespace: str) -> Iterator[Check]:
    others = [name for name in store.table_names() if not name.endswith(_OWN_TABLES)]
    if not others:
        return
    script, is_filtered = _find_alembic(Path.cwd(), namespace)
    fix = (
        "Add `from jobkit_core.alembic import include_object`, and pass include_object=include_object "
        "to context.configure() in env.py, or to Flask-Migrate's Migrate()."
    )
    if script and is_filtered:
        yield Check("alembic", "ok", "Alembic is told to leave JobKit's tables alone.")
    elif script:
        message = f"Alembic ({script}) has no filter for JobKit's tables, so autogenerate will propose to drop them."
        yield Check("alembic", "problem", message, fix)
    elif "alembic_version" in others:
        message = "Alembic manages the store's database, and its env.py is not under this folder to be checked."
        yield Check("alembic", "warning", message, f"Run doctor from the project's folder. {fix}")


def _find_alembic(folder: Path, namespace: str) -> tuple[Path | None, bool]:
    """Returns the project's env.py, and whether a filter keeps Alembic off the namespace's tables.

    It reads the source, since running env.py would run migrations.
    """
    files = [path for path in _source_files(folder) if path.is_file() and os.access(path, os.R_OK)]
    read = methodcaller("read_text", "utf-8", "replace")
    scripts = [path for path in files if path.name == "env.py" and _USES_ALEMBIC.search(read(path))]
    if not scripts:
        return None, False
    is_filtered = any(_has_filter(read(path), namespace if path in scripts else None) for path in files)
    return scripts[0].relative_to(folder), is_filtered


def _source_files(folder: Path) -> Iterator[Path]:
    """Leaves out hidden folders and installed packages."""
    for parent, inner, files in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith(".") and name not in _NOT_SOURCE]
        yield from (Path(parent, name) for name in files if name.endswith(".py"))


def _has_filter(source: str, namespace: str | None) -> bool:
    """An env.py may also have a filter of its own, which then names the tables' prefix."""
    knows_tables = _IMPORTS_FILTER.search(source) or (namespace and re.search(f"[\"']{namespace}[_\"']", source))
    return bool(knows_tables and _PASSES_FILTER.search(source))
