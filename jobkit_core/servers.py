"""The parts of web servers that have no public API: request limits, listening sockets, and the process's exit.

tests/adapters/test_recycling.py and test_servers.py check each assumption against the real servers.
"""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor  # noqa: F401 (its exit hook must be older than ours)
from typing import Any


class _Gunicorn:
    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def has_limit(self) -> bool:
        return bool(self._worker.max_requests < sys.maxsize)

    def take_limit(self) -> Callable[[], bool]:
        """Turns the server's own limit on requests off, and returns a function that says whether it is reached."""
        limit, self._worker.max_requests = self._worker.max_requests, sys.maxsize
        return lambda: self._worker.nr >= limit

    def stop(self) -> None:
        if self._worker.alive:
            os.kill(self._worker.pid, signal.SIGTERM)  # unlike clearing `alive`, this wakes an idle worker


class _Uvicorn:
    def __init__(self, server: Any) -> None:
        self._server = server

    def has_limit(self) -> bool:
        return bool(self._server.config.limit_max_requests)

    def take_limit(self) -> Callable[[], bool]:
        server = self._server
        limit = getattr(server, "limit_max_requests", server.config.limit_max_requests)  # newer releases add a jitter
        server.limit_max_requests = server.config.limit_max_requests = None
        return lambda: server.server_state.total_requests >= limit

    def stop(self) -> None:
        self._server.should_exit = True


Server = _Gunicorn | _Uvicorn


def find_server(gunicorn_worker: object = None) -> Server | None:
    """ASGI gives an app no reference to its server, so this searches the heap. Among several it picks none."""
    if gunicorn_worker:
        return _Gunicorn(gunicorn_worker)
    found: list[Server] = [
        *(_Gunicorn(each) for each in _instances("gunicorn.workers.gasgi", "ASGIWorker") if each.pid == os.getpid()),
        *(_Uvicorn(each) for each in _instances("uvicorn.server", "Server") if not each.should_exit),
    ]
    return found[0] if len(found) == 1 else None


def sockets_left_unserved() -> list[int]:
    """The listening sockets of a server that starts a process's replacement only once that has ended."""
    of_uwsgi = getattr(sys.modules.get("uwsgi"), "sockets", [])
    of_hypercorn = _instances("hypercorn.config", "Sockets")
    listening = (each.fileno() for held in of_hypercorn for each in (*held.insecure_sockets, *held.secure_sockets))
    return [each for each in (*of_uwsgi, *listening) if each >= 0]


def before_exit(call: Callable[[], object]) -> None:
    """Runs `call` before thread pools shut down. By the time of `atexit`, a job could not use `asyncio.to_thread`."""
    try:
        threading._register_atexit(call)  # type: ignore[attr-defined]
    except RuntimeError:  # the main thread has ended, and another one serves
        atexit.register(call)


def _instances(module: str, name: str) -> list[Any]:
    cls = getattr(sys.modules.get(module), name, None)
    # Not `isinstance`, which would make lazy proxies resolve themselves.
    return [each for each in gc.get_objects() if issubclass(type(each), cls)] if cls else []
