"""Starts workers where an app is about to be served, before any request, and stops them with the server.

WSGI has no start-up event. Import time is too early (services are not registered yet), and also happens
in processes that serve nothing: gunicorn's master, the reloader's parent, `flask shell`.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import click
from flask import Flask
from flask.cli import run_command
from werkzeug.serving import is_running_from_reloader, run_simple

from jobkit_core import ConfigurationError, JobKitError
from jobkit_core.concurrency.threads import start_thread

log = logging.getLogger("jobkit")

Action = Callable[..., None]

_LOCK_AT_IMPORT = threading.Lock


def run_with_server(app: Flask, start: Action, stop: Action) -> None:
    if (loader := _gunicorn_caller("load_wsgi")) is not None:
        _hook_into_gunicorn(loader.cfg, start, stop)
    elif _gunicorn_caller("setup") is not None:  # the master, with --preload

        def hook_in_child() -> None:
            # Not once in the master, since a HUP gives it a new config and keeps the app.
            if (master := _gunicorn_caller("spawn_worker")) is not None:
                _hook_into_gunicorn(master.cfg, start, stop)

        os.register_at_fork(after_in_child=hook_in_child)
    elif hasattr(uwsgi := sys.modules.get("uwsgi"), "worker_id"):
        _hook_into_uwsgi(uwsgi, start, stop)
    elif (command := click.get_current_context(silent=True)) and command.command.callback is run_command.callback:
        command.with_resource(_while_werkzeug_serves(start, stop))
    run = app.run

    @wraps(run)
    def run_with_workers(*arguments: Any, **options: Any) -> None:
        with _while_werkzeug_serves(start, stop):
            run(*arguments, **options)

    app.run = run_with_workers  # type: ignore[method-assign]


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _gunicorn_caller(method: str) -> Any:
    for frame in _frames(sys._getframe()):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__", "").startswith("gunicorn."):
            return frame.f_locals["self"]
    return None


def _hook_into_gunicorn(config: Any, start: Action, stop: Action) -> None:
    on_ready, on_exit = config.post_worker_init, config.worker_exit

    def post_worker_init(worker: object) -> None:
        _refuse_late_patching()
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
    """Before 2.0.27 that is its default. Heartbeats would stop between requests, and jobs would run twice."""
    if not getattr(sys.modules.get("uwsgi"), "has_threads", True):
        raise ConfigurationError("Workers need threads. Give uWSGI --enable-threads, or set run_workers=False.")


def _refuse_late_patching() -> None:
    """A lock or queue from before gevent's patching would block every request of the process, for good."""
    if threading.Lock is not _LOCK_AT_IMPORT:
        raise ConfigurationError(
            "gevent patched the standard library after JobKit was imported. Drop --preload, or begin "
            "gunicorn.conf.py with: from gevent import monkey; monkey.patch_all()"
        )


@contextmanager
def _while_werkzeug_serves(start: Action, stop: Action) -> Iterator[None]:
    """The development server has no hook, so this waits until the calling thread is inside it."""
    caller, ended = threading.get_ident(), threading.Event()

    def start_once_serving() -> None:
        while not ended.wait(0.02):
            for frame in _frames(sys._current_frames().get(caller)):
                if frame.f_code is run_simple.__code__:
                    if is_running_from_reloader() or not frame.f_locals["use_reloader"]:
                        _start_or_log(start)
                    return

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            # By default SIGTERM would end the process with no chance to finish running jobs.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        stack.callback(stop)
        stack.callback(start_thread("server-watch", start_once_serving).join)
        stack.callback(ended.set)
        yield


def _start_or_log(start: Action) -> None:
    try:
        start()
    except JobKitError as error:
        log.error("JobKit's workers cannot start: %s", error)
