"""The Flask extension."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, current_app, has_app_context, jsonify, request_started
from werkzeug.exceptions import NotFound

import jobkit_core
from jobkit_core import JobInfo, JobNotFound
from jobkit_core.dashboard.site import Site
from jobkit_core.hosted import HostedKit, text_of_404
from jobkit_core.runtime import Runtime
from jobkit_core.servers import before_exit
from jobkit_flask.activation import FlaskHost
from jobkit_flask.cli import commands
from jobkit_flask.dashboard import blueprint_for
from jobkit_flask.servers import refuse_uwsgi_without_threads, run_with_server
from jobkit_flask.services import EXTENSION, refuse_late_config, registry_of


class JobKit(HostedKit[Flask]):
    """Takes the keywords of `jobkit_core.JobKit`. Settings may also be in `app.config["JOBKIT_<NAME>"]`.

    Handlers are built by svcs, in an app context of their own. Workers start in each process that serves
    the app, unless `run_workers` is off, or is unset and `app.testing` is on.
    """

    def __init__(self, app: Flask | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._apps: dict[Runtime, Flask] = {}
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, **options: Any) -> None:
        """Gives the app its own settings and store. Load its config first.

        `options` are settings, and `recurring`, for this app alone. Raises `ConfigurationError`.
        """
        host = FlaskHost(app, self._activator)
        app.extensions[EXTENSION] = self._adopt(app, host, app.config, Path(app.instance_path), options)
        runtime = app.extensions[EXTENSION].runtime
        self._apps[runtime] = app
        app.cli.add_command(commands)
        registry_of(app)
        _let_routes_return_jobs(app)
        _answer_404_for_a_missing_job(app)

        def start(gunicorn_worker: object = None) -> None:
            refuse_late_config(app)
            wanted = runtime.settings.run_workers
            if not app.testing if wanted is None else wanted:
                refuse_uwsgi_without_threads()
                if runtime.start_embedded(gunicorn_worker):
                    before_exit(runtime.stop_embedded)

        run_with_server(app, start, runtime.stop_embedded)
        request_started.connect(lambda _: start(), app, weak=False)  # for every other server

    def dashboard(self, *, authorize: Callable[[], object], title: str = "JobKit") -> Blueprint:
        """A blueprint to register at any `url_prefix`.

        `authorize` is called in each request, and returns `True` or an `Access`. Anything else is a 403,
        and an exception passes through.
        """
        return blueprint_for(Site(lambda: self.runtime, authorize, title), authorize)

    @staticmethod
    def _kit_in(app: Flask) -> jobkit_core.JobKit | None:
        return app.extensions.get(EXTENSION)

    def _current_runtime(self) -> Runtime | None:
        kit = self._kit_in(current_app) if has_app_context() else None
        return kit.runtime if kit and kit.runtime in self._apps else None

    def _is_under_test(self, runtime: Runtime) -> bool:
        return self._apps[runtime].testing or super()._is_under_test(runtime)


def _answer_404_for_a_missing_job(app: Flask) -> None:
    """Through the app's own handler of 404, and only where it has none for this error."""
    if JobNotFound not in app.error_handler_spec[None][None]:
        app.register_error_handler(JobNotFound, lambda error: app.handle_http_exception(NotFound(text_of_404(error))))


def _let_routes_return_jobs(app: Flask) -> None:
    """Flask turns only dicts and lists into JSON by itself."""
    make_response = app.make_response

    def make_job_response(value: Any) -> Any:
        body, *rest = value if isinstance(value, tuple) and value else (value,)
        if isinstance(body, JobInfo):
            value = (jsonify(body), *rest) if rest else jsonify(body)
        return make_response(value)

    app.make_response = make_job_response  # type: ignore[method-assign,assignment]
