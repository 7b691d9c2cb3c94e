"""The processes in which a worker runs attempts alone. The worker keeps their leases, limits and timeouts."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Queue
from typing import NamedTuple

import psutil

from jobkit_core.concurrency.threads import start_thread
from jobkit_core.execution.attempt import Attempt, Stop
from jobkit_core.execution.deadlines import Deadlines
from jobkit_core.execution.outcomes import ProcessDied
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.model.job import Job, Notes
from jobkit_core.model.transitions import Outcome
from jobkit_core.runtime import Runtime
from jobkit_core.supervisor.messages import Failed, Options
from jobkit_core.supervisor.processes import OwnedProcess
from jobkit_core.supervisor.startup import failure_of, load_app
from jobkit_core.worker.stop_signals import on_stop_signals

_POLL_INTERVAL = 0.05
_TIME_TO_OBEY = 0.5  # then the process is killed
_TIME_TO_EXIT = 2.0
_IDLE_LIFE = 60.0


class _Run(NamedTuple):
    job: Job
    started_at: int | None


class _Report(NamedTuple):
    notes: Notes | None
    logs: deque[str] | None


class _Done(NamedTuple):
    outcome: Outcome
    memory: int


class IsolatedProcesses:
    """Starts one when none is idle, so there are never more than the worker has slots."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._idle: deque[tuple[OwnedProcess, float]] = deque()  # and since when
        self._leaving: dict[OwnedProcess, float] = {}  # and when it is killed

    def run(self, attempt: Attempt, on_start: Callable[[], None]) -> Outcome:
        process = self._take_idle()
        is_healthy = False
        try:
            if not process:
                process = OwnedProcess(_serve, self._options)
                _receive(process, attempt, 0)  # that it is ready
            on_start()
            process.tell(_Run(attempt.job, attempt.started_at))
            outcome, memory = _follow(process, attempt)
            is_healthy = not attempt.stop_reason
        finally:
            if process and not is_healthy:  # nothing of this attempt may run beside the next
                process.kill()
                process.has_ended(timeout=10)
        if is_healthy:
            with self._lock:
                if memory > (self._options.max_memory or math.inf):
                    self._dismiss(process)
                else:
                    self._idle.append((process, time.monotonic()))
        return outcome

    def end_idle(self, longest: float = _IDLE_LIFE) -> None:
        now = time.monotonic()
        with self._lock:
            while self._idle and self._idle[0][1] <= now - longest:
                self._dismiss(self._idle.popleft()[0])
            for process, kill_at in list(self._leaving.items()):
                if process.has_ended():
                    del self._leaving[process]
                elif now > kill_at:
                    process.kill()

    def close(self) -> None:
        self.end_idle(0)
        while self._leaving:
            time.sleep(_POLL_INTERVAL / 5)
            self.end_idle(0)

    def _dismiss(self, process: OwnedProcess) -> None:
        process.pipe.close()
        self._leaving[process] = time.monotonic() + _TIME_TO_EXIT

    def _take_idle(self) -> OwnedProcess | None:
        with self._lock:
            while self._idle:
                process, _ = self._idle.pop()
                if not process.has_ended():
                    return process
        return None


def _follow(process: OwnedProcess, attempt: Attempt) -> _Done:
    kill_at = None
    while True:
        if attempt.stop_reason and not kill_at:
            kill_at = time.monotonic() + _TIME_TO_OBEY
            process.tell(attempt.stop_reason)
        match _receive(process, attempt, kill_at):
            case _Done() as done:
                return done
            case _Report(notes, logs):
                attempt.logs = logs
                if notes:
                    attempt.report(notes)


def _receive(process: OwnedProcess, attempt: Attempt, kill_at: float | None) -> object:
    """Waits for a message. A stop ends the wait at once if `kill_at` is `None`, and else fails it from then on."""
    try:
        while True:
            if attempt.stop_reason and kill_at is not None and time.monotonic() > kill_at:
                raise ProcessDied("The job's process was killed.")
            if process.pipe.poll(_POLL_INTERVAL):
                message = process.pipe.recv()
                break
            if attempt.stop_reason and kill_at is None:
                return None
            if process.has_ended() and not process.pipe.poll():
                raise EOFError
    except (EOFError, OSError):
        process.has_ended(timeout=_TIME_TO_EXIT)
        raise ProcessDied(f"The job's process {process.cause_of_death}.") from None
    if isinstance(message, Failed):
        raise ProcessDied(f"The job's process could not work: {message.text}")
    return message


def _serve(pipe: Connection, options: Options) -> None:
    """An isolated process's life."""
    runner = _Runner(pipe)
    with on_stop_signals(runner.stopping.set):  # the worker says when to stop, but failures are now put down to that
        try:
            runtime = load_app(options)
            runtime.check_handlers()
            with runtime.lifespan.around_a_worker():
                runner.run(runtime)
        except BaseException as error:
            runner.tell(failure_of(error))


def _has_read_clock(runtime: Runtime) -> bool:
    """An attempt's outcome is timed by the store's clock."""
    try:
        return bool(runtime.store.now())
    except StoreUnavailable:
        return False


class _Runner:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._sending = threading.RLock()
        self._attempts: Queue[Attempt | None] = Queue()
        self._running: Attempt | None = None
        self.stopping = threading.Event()

    def run(self, runtime: Runtime) -> None:
        while not _has_read_clock(runtime):  # an outage must not fail an attempt that has not begun
            time.sleep(_POLL_INTERVAL)
        deadlines = Deadlines(runtime.threads, lambda: None, None)  # unused, as the worker times the attempts
        executor = runtime.build_executor(runtime.loops, deadlines, self.stopping.is_set)
        start_thread("worker-link", lambda: self._listen(runtime))
        self.tell(None)
        while attempt := self._attempts.get():
            outcome = executor.execute_now(attempt, runtime.loops)
            assert isinstance(outcome, Outcome), "an attempt that has started is never put back"
            memory = psutil.Process().memory_info().rss
            with self._sending:
                self._running = None
                self.tell(_Done(outcome, memory))

    def tell(self, message: object) -> None:
        with self._sending, suppress(OSError):  # the worker is gone, which `_listen` deals with
            self._pipe.send(message)

    def _listen(self, runtime: Runtime) -> None:
        reported = _Report(None, None)
        with suppress(EOFError, OSError):
            while True:
                match self._pipe.recv() if self._pipe.poll(_POLL_INTERVAL * 4) else None:
                    case _Run(job, started_at) if plan := runtime.plans.get(job.name):
                        self._running = Attempt(job, plan, math.inf, started_at)
                        self._attempts.put(self._running)
                        reported = _Report(None, None)
                    case _Run(job):
                        self.tell(Failed(f"The app's code has changed, and has no handler for {job.name}.", 1))
                    case Stop() as reason if attempt := self._running:
                        attempt.stop(reason)
                with self._sending:
                    if attempt := self._running:
                        notes = None if attempt.row_is_frozen else attempt.notes
                        report = _Report(notes, attempt.logs.copy() if attempt.logs else None)
                        if report != reported:
                            self.tell(reported := report)
        self._attempts.put(None)
