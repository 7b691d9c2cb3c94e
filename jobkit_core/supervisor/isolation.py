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
from jobkit_core.supervisor.startup import run_with_app

_POLL_INTERVAL = 0.05
_TIME_TO_OBEY = 0.5  # then the process is killed
_TIME_TO_EXIT = 2.0
_IDLE_LIFE = 60.0


class _Run(NamedTuple):
    job: Job
    started_at: int | None


class _WorkerIsStopping:
    """The attempt may go on, but a job with steps suspends at its next."""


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

    def run(self, attempt: Attempt, on_start: Callable[[], None], is_stopping: Callable[[], bool]) -> Outcome:
        process = self._take_idle()
        is_healthy = False
        try:
            if not process:
                process = OwnedProcess(run_with_app, self._options, f"{__name__}:{IsolatedProcess.__name__}")
                _receive(process, attempt, 0)  # that it is ready
            on_start()
            process.tell(_Run(attempt.job, attempt.started_at))
            outcome, memory = _follow(process, attempt, is_stopping)
            is_healthy = not attempt.stop_reason
        finally:
            if process and not is_healthy:  # nothing of this attempt may run beside the next
                process.kill_and_wait()
        with self._lock:
            if is_healthy and memory > (self._options.max_memory or math.inf):
                self._dismiss(process)
            elif is_healthy:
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


def _follow(process: OwnedProcess, attempt: Attempt, is_stopping: Callable[[], bool]) -> _Done:
    kill_at, has_told = None, False
    while True:
        if not has_told and (has_told := is_stopping()):
            process.tell(_WorkerIsStopping())
        if attempt.stop_reason and not kill_at:
            kill_at = time.monotonic() + _TIME_TO_OBEY
            process.tell(attempt.stop_reason)
        match _receive(process, attempt, kill_at, bool if has_told else is_stopping):
            case _Done() as done:
                return done
            case _Report(notes, logs):
                attempt.logs = logs
                if notes:
                    attempt.report(notes)


def _receive(
    process: OwnedProcess, attempt: Attempt, kill_at: float | None, has_news: Callable[[], bool] = bool
) -> object:
    """Waits for a message or for news. A stop ends the wait at once if `kill_at` is `None`, and else fails it then."""
    try:
        while True:
            if attempt.stop_reason and kill_at is not None and time.monotonic() > kill_at:
                raise ProcessDied("The job's process was killed.")
            if process.pipe.poll(_POLL_INTERVAL):
                message = process.pipe.recv()
                break
            if (attempt.stop_reason and kill_at is None) or has_news():
                return None
            if process.has_ended() and not process.pipe.poll():
                raise EOFError
    except (EOFError, OSError):
        process.has_ended(timeout=_TIME_TO_EXIT)
        died = ProcessDied(f"The job's process {process.cause_of_death}.")
        died.returncode = process.keeper.exitcode
        raise died from None
    if isinstance(message, Failed):
        raise ProcessDied(f"The job's process could not work: {message.text}")
    return message


class IsolatedProcess:
    """The other end of the pipe. It runs one attempt at a time, on its main thread."""

    def __init__(self, pipe: Connection, options: Options, runtime: Runtime, was_signalled: Callable[[], bool]) -> None:
        self._pipe = pipe
        self._runtime = runtime
        deadlines = Deadlines(runtime.threads, lambda: None, None)  # never used, as the worker times the attempts
        # The worker says when to stop. A signal here only explains why a subprocess has failed, and suspends steps.
        self._is_stopping = False
        self._executor = runtime.build_executor(runtime.loops, deadlines, lambda: self._is_stopping or was_signalled())
        self._sending = threading.Lock()
        self._attempts: Queue[Attempt | None] = Queue()
        self._running: Attempt | None = None

    def run(self) -> None:
        while True:  # outcomes are timed by the store's clock, and an outage must not fail an attempt before it begins
            with suppress(StoreUnavailable):
                self._runtime.store.now()
                break
            time.sleep(_POLL_INTERVAL)
        with self._runtime.lifespan.around_a_worker():
            start_thread("worker-link", self._listen)
            self._pipe.send(None)
            while attempt := self._attempts.get():
                outcome = self._executor.execute_now(attempt, self._runtime.loops)
                assert isinstance(outcome, Outcome), "an attempt that has started is never put back"
                with self._sending:
                    self._running = None
                    self._pipe.send(_Done(outcome, psutil.Process().memory_info().rss))

    def _listen(self) -> None:
        reported = _Report(None, None)
        with suppress(EOFError, OSError):
            while True:
                match self._pipe.recv() if self._pipe.poll(_POLL_INTERVAL * 4) else None:
                    case _Run(job, started_at) if plan := self._runtime.plans.get(job.name):
                        self._running, reported = Attempt(job, plan, math.inf, started_at), _Report(None, None)
                        self._attempts.put(self._running)
                    case _Run(job):
                        self._pipe.send(Failed(f"The app's code has changed, and has no handler for {job.name}.", 1))
                    case _WorkerIsStopping():
                        self._is_stopping = True
                    case Stop() as reason if attempt := self._running:
                        attempt.stop(reason)
                with self._sending:
                    if attempt := self._running:
                        notes = None if attempt.row_is_frozen else attempt.notes
                        if (report := _Report(notes, attempt.logs.copy() if attempt.logs else None)) != reported:
                            self._pipe.send(reported := report)
        self._attempts.put(None)
