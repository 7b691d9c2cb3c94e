"""The Flask extension, and its `flask jobkit` commands."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from flask import Blueprint, Flask, current_app, has_app_context, jsonify, request, request_started
from flask.cli import ScriptInfo
from werkzeug.exceptions import NotFound

from jobkit_core.api.info import JSON_RESPONSE
from jobkit_core.cli import JobKitGroup
from jobkit_core.cli.apps import kit_of
from jobkit_core.cli.target import Target, store_options
from jobkit_core.hosted import HostedKit, no_kit, text_of_404
from jobkit_core.kit import JobKit as CoreKit
from jobkit_core.model import errors
from jobkit_core.servers import before_exit
from jobkit_core.stores import Store
from jobkit_flask.apps import EXTENSION, refuse_late_config
from jobkit_flask.servers import refuse_uwsgi_without_threads, run_with_server


class JobKit(HostedKit[Flask]):
    """Takes the keywords of `jobkit_core.JobKit`. Settings may also be in `app.config["JOBKIT_<NAME>"]`.

    Handlers are built by svcs, in an app context of their own. Workers start in each process that serves
    the app, unless `run_workers` is off, or is unset and `app.testing` is on.
    """

    def init_app(self, app: Flask, **options: Any) -> None:
        """Gives the app its own settings and store. Load its config first.

        `options` are settings, and `recurring`, for this app alone. Raises `ConfigurationError`.
        """
        with errors.needing_extra("flask", "svcs"):  # imported here, as svcs is slow to load
            from jobkit_flask.activation import FlaskHost
            from jobkit_flask.services import registry_of

        host = FlaskHost(app, self._activator)
        app.extensions[EXTENSION] = self._adopt(app, host, app.config, Path(app.instance_path), options)
        runtime = app.extensions[EXTENSION].runtime
        app.cli.add_command(commands)
        registry_of(app)
        app.register_error_handler(errors.NotFound, _answer_404)

        def start(gunicorn_worker: object = None) -> None:
            refuse_late_config(app)
            wanted = runtime.settings.run_workers
            if not app.testing if wanted is None else wanted:
                refuse_uwsgi_without_threads()
                if runtime.start_embedded(gunicorn_worker):
                    before_exit(runtime.stop_embedded)

        def on_request(_: Flask) -> None:
            request.environ[JSON_RESPONSE] = jsonify  # for a view that returns a `JobInfo`
            start()  # under a server that has no hook

        run_with_server(app, start, runtime.stop_embedded)
        request_started.connect(on_request, app, weak=False)

    def dashboard(self, *, authorize: Callable[[], object], title: str = "JobKit") -> Blueprint:
        """A blueprint to register at any `url_prefix`.

        `authorize` is called in each request, and returns `True` or an `Access`. Anything else is a 403,
        and an exception passes through.
        """
        # Imported here, as most processes serve no dashboard and its libraries are slow to load.
        from jobkit_core.dashboard.site import Site
        from jobkit_flask.dashboard import blueprint_for

        return blueprint_for(Site(lambda: self.runtime, authorize, title), authorize)

    @staticmethod
    def _kit_in(app: Flask) -> CoreKit | None:
        return app.extensions.get(EXTENSION)

    def _current_store(self) -> Store | None:
        kit = self._kit_in(current_app) if has_app_context() else None
        return kit.runtime.store if kit else None


def _answer_404(error: Exception) -> Any:
    """The app's own handler of 404 words the answer."""
    return current_app.handle_http_exception(NotFound(text_of_404(error)))


@dataclass
class _KitOfApp:
    """It is pickled without the loaded app, so a worker process finds the app as `flask` did."""

    script: ScriptInfo

    def __call__(self) -> CoreKit:
        if kit := kit_of(self.script.load_app()):
            return kit
        raise click.UsageError(str(no_kit()))

    def __getstate__(self) -> dict[str, Any]:
        script = self.script
        return {"script": ScriptInfo(script.app_import_path, script.create_app, script.set_debug_flag)}


@click.group("jobkit", cls=JobKitGroup)
@store_options
@click.pass_context
def commands(context: click.Context) -> None:
    """Run, inspect and repair background jobs."""
    Target.current().host_kit = _KitOfApp(context.ensure_object(ScriptInfo))
