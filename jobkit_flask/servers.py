"""Starts workers where an app is about to be served, before any request, and stops them with the server.

WSGI has no start-up event. Import time is too early (services are not registered yet), and also happens
in processes that serve nothing: gunicorn's master, the reloader's parent, `flask shell`. Neither gunicorn nor
Werkzeug tells an app that it is their guest, so this module looks for them on the call stack.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from traceback import walk_stack
from typing import Any

import click
from flask import Flask
from flask.cli import run_command
from werkzeug.serving import is_running_from_reloader

from jobkit_core.concurrency.threads import start_thread
from jobkit_core.logs import log
from jobkit_core.model.errors import ConfigurationError, JobKitError

Action = Callable[..., None]

_LOCK_AT_IMPORT = threading.Lock
_START = "jobkit.start"  # in `app.extensions`, until `app.run()` is called


def run_with_server(app: Flask, start: Action, stop: Action) -> None:
    command = click.get_current_context(silent=True)
    if loader := _caller("gunicorn", "load_wsgi"):
        _hook_into_gunicorn(loader["self"].cfg, start, stop)
    elif _caller("gunicorn", "setup"):  # the master, with --preload

        def hook_in_child() -> None:
            # Not once in the master, since a HUP gives it a new config and keeps the app.
            if master := _caller("gunicorn", "spawn_worker"):
                _hook_into_gunicorn(master["self"].cfg, start, stop)

        os.register_at_fork(after_in_child=hook_in_child)
    elif hasattr(uwsgi := sys.modules.get("uwsgi"), "worker_id"):
        _hook_into_uwsgi(uwsgi, start, stop)
    elif is_running_from_reloader() or (command and command.command.callback is run_command.callback):
        _start_with_werkzeug(start)
    else:
        app.extensions[_START] = start
        _listen_for_app_run()


def _caller(package: str, function: str, thread: int | None = None) -> dict[str, Any] | None:
    """The local variables of a package's function, if the thread is inside it. The default is the current thread."""
    innermost = sys._current_frames().get(thread) if thread else sys._getframe()
    for frame, _ in walk_stack(innermost) if innermost else ():
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").startswith(f"{package}."):
            return frame.f_locals
    return None


def _hook_into_gunicorn(config: Any, start: Action, stop: Action) -> None:
    on_ready, on_exit = config.post_worker_init, config.worker_exit

    def post_worker_init(worker: object) -> None:
        _refuse_late_gevent_patch()
        on_ready(worker)
        start(worker)

    def worker_exit(server: object, worker: object) -> None:
        stop()
        on_exit(server, worker)

    config.set("post_worker_init", post_worker_init)
    config.set("worker_exit", worker_exit)


def _hook_into_uwsgi(uwsgi: Any, start: Action, stop: Action) -> None:
    """With `--lazy-apps` the fork is over by now, and uWSGI has no later hook: the first request starts workers."""
    on_fork, on_exit = getattr(uwsgi, "post_fork_hook", bool), getattr(uwsgi, "atexit", bool)

    def post_fork_hook() -> None:
        on_fork()
        if uwsgi.worker_id():  # not in a mule or a spooler
            _start_or_log(start)

    def atexit() -> None:
        stop()
        on_exit()

    uwsgi.post_fork_hook, uwsgi.atexit = post_fork_hook, atexit


def refuse_uwsgi_without_threads() -> None:
    """Without threads, the default before 2.0.27, heartbeats would stop between requests and jobs would run twice."""
    if not getattr(sys.modules.get("uwsgi"), "has_threads", True):
        raise ConfigurationError("Workers need threads. Give uWSGI --enable-threads, or set run_workers=False.")


def _refuse_late_gevent_patch() -> None:
    """A lock or queue from before gevent's patching would block every request of the process, for good."""
    if threading.Lock is not _LOCK_AT_IMPORT:
        raise ConfigurationError(
            "gevent patched the standard library after JobKit was imported. Drop --preload, or begin "
            "gunicorn.conf.py with: from gevent import monkey; monkey.patch_all()"
        )


@cache
def _listen_for_app_run() -> None:
    """`app.run()` has no hook, but Werkzeug logs its address from inside it.

    A filter would have to create the `werkzeug` logger, which the app's `dictConfig` would then disable.
    """
    previous = logging.getLogRecordFactory()

    def make_record(name: str, *arguments: Any, **keywords: Any) -> logging.LogRecord:
        run = _caller("flask", "run") if name == "werkzeug" else None
        if run and (start := run["self"].extensions.pop(_START, None)):
            _start_with_werkzeug(start)
        return previous(name, *arguments, **keywords)

    logging.setLogRecordFactory(make_record)


def _start_with_werkzeug(start: Action) -> None:
    """Starts the workers once this thread is inside the development server. They stop as the process exits."""
    caller = threading.current_thread()

    def start_once_serving() -> None:
        while not (server := _caller("werkzeug", "run_simple", caller.ident)) and caller.is_alive():
            time.sleep(0.02)
        if server and (is_running_from_reloader() or not server["use_reloader"]):
            _start_or_log(start)

    start_thread("server-watch", start_once_serving)
    if caller is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        # Werkzeug's reloader does the same. By default, SIGTERM would give running jobs no time to finish.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def _start_or_log(start: Action) -> None:
    try:
        start()
    except JobKitError as error:
        log.error("JobKit's workers cannot start: %s", error)
