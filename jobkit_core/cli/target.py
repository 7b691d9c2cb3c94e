"""Which app or store a command acts on. Its options may be given at any level of the command."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from jobkit_core.cli.apps import load_kit

if TYPE_CHECKING:
    from jobkit_core.admin.service import Admin
    from jobkit_core.kit import JobKit
    from jobkit_core.runtime import Runtime

F = TypeVar("F", bound=Callable[..., Any])


@dataclass
class Target:
    app: str | None = None
    url: str | None = None
    namespace: str | None = None
    schema: str | None = None
    json: bool = False
    host_kit: Callable[[], "JobKit"] | None = None  # from a framework's own command

    @staticmethod
    def current() -> "Target":
        target: Target = click.get_current_context().meta.setdefault("jobkit.target", Target())
        return target

    def kit_loader(self) -> Callable[[], "JobKit"] | None:
        """`None` if the command acts on a bare store. An option wins over a variable."""
        of_store = [name for name in ("url", "namespace", "schema") if getattr(self, name) is not None]
        if self.app is not None:
            loader: Callable[[], JobKit] | None = partial(load_kit, self.app)
        elif self.url is not None:
            loader = None
        else:
            named = os.environ.get("JOBKIT_APP")
            loader = self.host_kit or (partial(load_kit, named) if named else None)
        if loader and of_store:
            raise click.UsageError(
                f"An app has its own settings, so it does not go with --{of_store[0]}. "
                f"Leave one of them out, or set the variable JOBKIT_{of_store[0].upper()}."
            )
        return loader


def open_runtime(*, may_create: bool = False) -> "Runtime":
    """It creates or migrates no store, unless `may_create` leaves that to an app's own settings."""
    from jobkit_core.kit import JobKit

    target = Target.current()
    if loader := target.kit_loader():
        runtime = loader().runtime
    else:
        runtime = JobKit(url=target.url, namespace=target.namespace, schema=target.schema).runtime
        if not runtime.store.durable:
            raise click.UsageError("A memory:// store exists only inside its own process. Name another store.")
        if "url" not in runtime.settings.model_fields_set and not os.path.exists("jobkit.db"):
            raise click.UsageError("Name the app or the store, as in --app myapp:app or --url sqlite:///jobs.db.")
    if runtime.store.durable and not (loader and may_create):
        runtime = runtime.with_settings(create_schema=False, on_old_format="error")
        click.get_current_context().call_on_close(runtime.close)
    return runtime


def open_admin(tenant: str | None = None, *, may_create: bool = False) -> "Admin":
    return open_runtime(may_create=may_create).admin.scoped(tenant, shell_user())


def shell_user() -> str:
    """The actor that a job's history names for a change made from the command line."""
    user = os.environ.get("USER") or os.environ.get("USERNAME")
    return f"{user} (command line)" if user else "the command line"


def _remember(context: click.Context, parameter: click.Parameter, value: object) -> None:
    if value is not None and value is not False:
        setattr(Target.current(), str(parameter.name), value)


_option = partial(click.option, expose_value=False, callback=_remember)


def app_option(command: F) -> F:
    about = "A Flask or FastAPI app, a kit, or a factory(), as in myapp:app.  [env: JOBKIT_APP]"
    return _option("--app", "-A", metavar="MODULE:ATTR", help=about)(command)


def store_options(command: F) -> F:
    for option in (
        _option("--json", is_flag=True, help="Print JSON, for scripts."),
        _option("--schema", metavar="NAME", help="With --url: the SQL schema.  [env: JOBKIT_SCHEMA]"),
        _option("--namespace", metavar="NAME", help="With --url: the namespace.  [env: JOBKIT_NAMESPACE]"),
        _option("--url", metavar="URL", help="The store, in place of an app.  [env: JOBKIT_URL]"),
    ):
        command = option(command)
    return command


def target_options(command: F) -> F:
    return app_option(store_options(command))
