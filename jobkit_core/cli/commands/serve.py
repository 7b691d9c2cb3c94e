"""`jobkit dashboard` and `jobkit metrics`, on a small web server."""

import re
import threading
from collections.abc import Iterable
from functools import partial
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import click

from jobkit_core.api.access import Access
from jobkit_core.cli.output import report, say
from jobkit_core.cli.target import open_runtime, shell_user, target_options
from jobkit_core.dashboard.wsgi import wsgi_app
from jobkit_core.worker.stop_signals import on_stop_signals

_LOOPBACK = "127.0.0.1"
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)  # a tunnel may change the port
_port_option = partial(click.option, "--port", metavar="N", type=click.IntRange(0, 65_535), help="0 picks a free one.")


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Logs nothing, since refreshing pages and scrapes would flood the terminal."""


def _serve(what: str, app: WSGIApplication, host: str, port: int) -> None:
    """Blocks until SIGTERM or Ctrl+C."""
    try:
        server = make_server(host, port, app, _Server, _QuietHandler)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None
    # `shutdown` waits for the loop, which runs on the very thread that gets the signal.
    with server, on_stop_signals(lambda: threading.Thread(target=server.shutdown).start()):
        url = f"http://{host}:{server.server_port}/"
        report({"url": url}, f"{what}: {url} (Ctrl+C stops it)")
        server.serve_forever()


@click.command()
@_port_option(default=8321, show_default=True)
@click.option("--read-only", is_flag=True, help="Allow no action.")
@target_options
def dashboard(port: int, read_only: bool) -> None:
    """Serves the dashboard on 127.0.0.1, with no login, to every user of this machine.

    To reach it from elsewhere, use an SSH tunnel, or mount kit.dashboard() in the app.
    """
    runtime = open_runtime()
    runtime.jobs.workers()  # a wrong store fails here, and not on the first page
    access = Access(actor=shell_user(), read_only=read_only)
    _serve("The dashboard", _for_own_host(wsgi_app(runtime, authorize=lambda _: access)), _LOOPBACK, port)


def _for_own_host(app: WSGIApplication) -> WSGIApplication:
    """Any web page can point its own name at 127.0.0.1, and would then be let in as the same origin."""

    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if _OWN_HOST.fullmatch(environ.get("HTTP_HOST", "")):
            return app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"This dashboard answers only as localhost or 127.0.0.1.\n"]

    return guarded


@click.command()
@_port_option(help="Serve them on this port, instead of printing them once.")
@click.option("--host", metavar="ADDRESS", default=_LOOPBACK, show_default=True, help="With --port: where to listen.")
@target_options
def metrics(port: int | None, host: str) -> None:
    """Prints or serves the Prometheus metrics of every process that shares the store.

    Counters and histograms move only where the app calls jobkit_core.prometheus.instrument(kit).
    """
    try:
        from jobkit_core.prometheus.collector import StoreCollector
    except ModuleNotFoundError as error:  # it names the extra
        raise click.ClickException(str(error)) from None
    from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app

    runtime = open_runtime()
    runtime.jobs.workers()  # a wrong store fails here, where a scrape would only report it as down
    registry = CollectorRegistry()
    registry.register(StoreCollector(lambda: runtime))
    if port is not None:
        return _serve("The metrics", make_wsgi_app(registry), host, port)
    samples = (sample for metric in registry.collect() for sample in metric.samples)
    data = ({"name": each.name, "labels": each.labels, "value": each.value} for each in samples)
    return report(data, lambda: say(generate_latest(registry).decode().rstrip()))
