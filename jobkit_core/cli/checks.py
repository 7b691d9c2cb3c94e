"""What `jobkit doctor` looks at."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.admin.wording import counted
from jobkit_core.cli.alembic_setup import find_alembic
from jobkit_core.model.errors import JobKitError, StoreUnavailable
from jobkit_core.model.setting_values import unquoted
from jobkit_core.runtime import Runtime
from jobkit_core.stores.contract import Store
from jobkit_core.stores.query import Query
from jobkit_core.worker_registry import HEARTBEAT

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container", "ECS_CONTAINER_METADATA_URI_V4")
_ONLY_WARNINGS = ("paused_queue", "silent_worker", "stalled_worker")
_OWN_TABLES = ("_jobs", "_links", "_entries")


@dataclass(frozen=True, slots=True)
class Check:
    topic: str
    level: Literal["ok", "warning", "problem"]
    message: str
    fix: str | None = None


def examine(runtime: Runtime, folder: Path) -> Iterator[Check]:
    yield from _handlers(runtime)
    yield from _default_file(runtime)
    yield from _ignored_variable(runtime)
    for store in runtime.stores:
        yield from _store(runtime, store, folder)


def _store(runtime: Runtime, store: Store, folder: Path) -> Iterator[Check]:
    namespace, is_main = runtime.settings.namespace, store is runtime.store
    try:
        store.read(HEARTBEAT)
        yield Check("store", "ok", f"The {'store' if is_main else 'outbox'} {store.description} answers.")
        yield Check("format", "ok", f"Its namespace {namespace} has this release's format.")
        yield from _durability(store)
        yield from _alembic(store, namespace, folder)
        if is_main:
            yield from _serving(runtime)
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


def _default_file(runtime: Runtime) -> Iterator[Check]:
    in_container = any(map(os.path.exists, _CONTAINER_FILES)) or any(map(os.environ.get, _CONTAINER_VARIABLES))
    if in_container and "url" not in runtime.settings.model_fields_set:
        yield Check(
            "container",
            "problem",
            "This is a container, and the jobs are in the default SQLite file, which is lost when it is replaced.",
            "Set JOBKIT_URL to a database server, or to a SQLite file on a volume.",
        )


def _ignored_variable(runtime: Runtime) -> Iterator[Check]:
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


def _serving(runtime: Runtime) -> Iterator[Check]:
    findings = needs_attention(runtime, thorough=True)
    for each in findings:
        yield Check(each.kind, "warning" if each.kind in _ONLY_WARNINGS else "problem", each.message, each.fix)
    if not runtime.workers.live():
        fix = "Start the app with run_workers on, or run `jobkit worker`."
        yield Check("workers", "warning", "No worker is running.", fix)
    elif not findings:
        yield Check("workers", "ok", "Every waiting job has a worker that can run it.")


def _alembic(store: Store, namespace: str, folder: Path) -> Iterator[Check]:
    others = [name for name in store.table_names() if not name.endswith(_OWN_TABLES)]
    if not others:
        return
    script, is_filtered = find_alembic(folder, namespace)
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
