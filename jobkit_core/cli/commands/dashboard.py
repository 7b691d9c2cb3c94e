"""`jobkit dashboard`."""

import re
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import click

from jobkit_core.api.access import Access
from jobkit_core.cli.actor import actor
from jobkit_core.cli.serving import LOOPBACK, port_option, serve
from jobkit_core.cli.target import Target, target_options
from jobkit_core.dashboard.wsgi import wsgi_app

# With any port, since a tunnel may change it.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


@click.command()
@port_option(default=8321, show_default=True)
@click.option("--read-only", is_flag=True, help="Allow no action.")
@target_options
def dashboard(port: int, read_only: bool) -> None:
    """Serves the dashboard on 127.0.0.1, with no login, to every user of this machine.

    To reach it from elsewhere, use an SSH tunnel, or mount kit.dashboard() in the app.
    """
    runtime = Target.current().open()
    runtime.jobs.workers()  # a wrong store fails here, and not on the first page
    access = Access(actor=actor(), read_only=read_only)
    serve("The dashboard", _for_own_host(wsgi_app(runtime, authorize=lambda _: access)), LOOPBACK, port)


def _for_own_host(app: WSGIApplication) -> WSGIApplication:
    """Any web page can point its own name at 127.0.0.1, and would then be let in as the same origin."""

    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if _OWN_HOST.fullmatch(environ.get("HTTP_HOST", "")):
            return app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"This dashboard answers only as localhost or 127.0.0.1.\n"]

    return guarded
