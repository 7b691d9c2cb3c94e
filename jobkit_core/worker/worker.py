"""The worker that users hold."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Self

from jobkit_core.client.backend import Backend
from jobkit_core.model.errors import JobKitError
from jobkit_core.settings import WorkerSettings
from jobkit_core.worker.crew import Crew
from jobkit_core.worker.plans import Plans
from jobkit_core.worker.stop_signals import on_stop_signals


class Worker:
    """Runs jobs: in the background inside a `with` block, or in the foreground with `run()`."""

    def __init__(
        self,
        backend: Backend,
        plans: Plans,
        settings: WorkerSettings,
        serving: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._backend = backend
        self._plans = plans
        self._settings = settings
        self._serving = serving
        self._crew: Crew | None = None
        self._exit = ExitStack()
        self._stop_requests = 0
        self._nudges: SimpleQueue[None] = SimpleQueue()  # unlike an event, it is safe in a signal handler

    def __enter__(self) -> Self:
        """Raises `ConfigurationError` for a handler that cannot be built, and `StoreUnavailable`."""
        if self._crew:
            raise JobKitError("This worker is running already. Ask the kit for another.")
        self._plans.prepare()
        with ExitStack() as stack:
            stack.enter_context(self._serving())
            crew = Crew(self._backend, self._plans, self._settings, stop_requested=lambda: self._stop_requests > 0)
            crew.sign_on()
            crew.start()
            self._crew, self._exit = crew, stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Gives running jobs `shutdown_timeout` seconds, and puts the rest back with no retry used."""
        crew, self._crew = self._crew, None
        with self._exit:
            if crew:
                crew.begin_stop()
                crew.finish_stop(hurry=lambda: self._stop_requests > 1)
        self._stop_requests = 0

    def stop(self) -> None:
        """Makes `run` return. A second call ends the grace for running jobs. Safe from any thread."""
        self._stop_requests += 1
        self._nudges.put(None)

    def run(self, burst: bool = False) -> None:
        """Blocks until SIGTERM, SIGINT or `stop()`; with `burst`, also until no job is due or running."""
        with on_stop_signals(self.stop), ExitStack() as stack:
            if self._crew is None:
                stack.enter_context(self)
            while (crew := self._crew) and not self._stop_requests and not (burst and crew.has_run_out()):
                with suppress(Empty):
                    self._nudges.get(timeout=0.01 if burst else 0.5)
