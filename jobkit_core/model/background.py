"""Starts JobKit's own threads."""

import threading
from collections.abc import Callable
from contextvars import Context


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Raises `RuntimeError` when the process may have no more threads."""
    thread = threading.Thread(target=target, name=f"jobkit-{name}", daemon=True)
    # On free-threaded Python a thread inherits the context variables of its starter, which may be a request.
    Context().run(thread.start)
    return thread
