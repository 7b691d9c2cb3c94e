"""The worker that users hold."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Self

from jobkit_core.lifespan import Lifespan
from jobkit_core.model.errors import JobKitError
from jobkit_core.worker.running import RunningWorker
from jobkit_core.worker.stop_signals import on_stop_signals

_JOBS_TO_TUNE_FOR = 128
_OBJECTS_PER_JOB = 16
_SWITCH_INTERVAL = 0.0002


class Worker:
    """Runs jobs: in the background inside a `with` block, or in the foreground with `run()`."""

    def __init__(self, build: Callable[[Callable[[], bool]], RunningWorker], lifespan: Lifespan) -> None:
        self._build = build
        self._lifespan = lifespan
        self._running: RunningWorker | None = None
        self._exit = ExitStack()
        self._stop_requests = 0
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # unlike an event, it is safe in a signal handler

    def __enter__(self) -> Self:
        """Raises `ConfigurationError` for a handler that cannot be built, and `StoreUnavailable`."""
        if self._running:
            raise JobKitError("This worker is running already. Ask the kit for another.")
        running = self._build(lambda: self._stop_requests > 0)
        with ExitStack() as stack:
            stack.enter_context(self._lifespan.around_a_worker())
            running.register()
            running.start()
            self._running, self._exit = running, stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Gives running jobs `shutdown_timeout` seconds, and puts the rest back with no retry used."""
        running, self._running = self._running, None
        with self._exit:
            if running:
                running.begin_stop()
                running.finish_stop(hurry=lambda: self._stop_requests > 1)
        self._stop_requests = 0

    def stop(self) -> None:
        """Makes `run` return. A second call ends the grace for running jobs. Safe from any thread."""
        self._stop_requests += 1
        self._wakeups.put(None)

    def run(self, burst: bool = False) -> None:
        """Blocks until SIGTERM, SIGINT or `stop()`; with `burst`, also until no job is due or running."""
        with on_stop_signals(self.stop), ExitStack() as stack:
            if self._running is None:
                stack.enter_context(self)
            if self._running and threading.current_thread() is threading.main_thread():
                stack.enter_context(tuned_interpreter(self._running))
            while (running := self._running) and not self._stop_requests and not (burst and running.has_run_out()):
                with suppress(Empty):
                    self._wakeups.get(timeout=0.01 if burst else 0.5)


@contextmanager
def tuned_interpreter(worker: RunningWorker) -> Iterator[None]:
    """For a process that is given over to this worker. While it prefetches many jobs, two settings change.

    The collector takes a batch of jobs for a sign of garbage, and would walk the whole heap several times a second.
    And a thread that holds a lock in the store would wait 5 ms for each busy thread.
    """
    threshold, interval = gc.get_threshold()[0], sys.getswitchinterval()
    lock, tuned_for, is_over = threading.Lock(), 0, False

    def tune(jobs: int) -> None:
        nonlocal tuned_for
        with lock:
            if (jobs := 0 if is_over else jobs - jobs % _JOBS_TO_TUNE_FOR) != tuned_for:
                tuned_for = jobs
                gc.set_threshold(threshold and threshold + jobs * _OBJECTS_PER_JOB)  # 0 turns the collector off
                # The interval is kept in whole microseconds, and setting it rounds down.
                sys.setswitchinterval((min(interval, _SWITCH_INTERVAL) if jobs else interval) + 1e-9)

    worker.fetcher.on_prefetch = tune
    try:
        yield
    finally:
        is_over = True
        tune(0)
