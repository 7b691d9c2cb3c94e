"""The supervisor. It starts each child in a fresh interpreter, so none inherits a connection or a thread."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait

import click
import watchfiles

from jobkit_core.logs import log
from jobkit_core.model.times import backoff
from jobkit_core.supervisor.messages import Failed, LatestUrl, Options, Rescue, Retiring, Started, Stop, Stopped, Vitals
from jobkit_core.supervisor.processes import OwnedProcess, ask_for_stacks, reap_strangers
from jobkit_core.supervisor.stalls import StallWatch
from jobkit_core.supervisor.startup import run_with_app
from jobkit_core.worker.stop_signals import on_stop_signals

_WORKER_PROCESS = "jobkit_core.supervisor.worker_process:WorkerProcess"
_TICK = 0.1
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 10.0
_STEADY_AFTER = 30.0
_KILL_AFTER = 5.0  # from the second signal
_TIME_TO_EXIT = 10.0  # for the app's own shutdown, which a stuck thread or loop may block
_TIME_TO_REPORT = 1.0


def _watch_code() -> Iterator[set[tuple[watchfiles.Change, str]]]:
    """Each step gives the changes since the last, and waits only a moment for them."""
    only_python = watchfiles.PythonFilter()
    return watchfiles.watch(
        ".", watch_filter=only_python, step=20, rust_timeout=1, yield_on_timeout=True, ignore_permission_denied=True
    )


@dataclass
class _Position:
    """One of `--processes`."""

    child: "_Child | None" = None
    start_at: float = 0.0
    pause: float = 0.0  # for the next child, between its rescue and its first job
    restarts: int = 0  # in quick succession


class _Child:
    def __init__(self, options: Options, position: _Position, rescues: list[Rescue], banner: bool) -> None:
        self.vitals = Vitals()
        arguments = self.vitals, rescues, position.pause, banner
        self.process = OwnedProcess(run_with_app, options, _WORKER_PROCESS, *arguments)
        self.pipe = self.process.pipe
        self.position = position
        self.born_at = time.monotonic()
        self.replace_at = self.kill_at = math.inf
        self.grace_ends_at: float | None = None
        self.started: Started | None = None
        self.stalls: StallWatch | None = None
        self.stopped: Stopped | None = None
        self.failed: Failed | None = None
        self.was_stalled = self._is_reported = False

    @property
    def shutdown_timeout(self) -> float:
        return self.started.settings.shutdown_timeout if self.started else 0

    def stop(self, *, hurry: bool) -> None:
        self.process.tell(Stop(hurry))
        grace = 0 if hurry else self.shutdown_timeout
        self.grace_ends_at = min(self.grace_ends_at or math.inf, time.monotonic() + grace)
        if hurry:
            self.kill_within(_KILL_AFTER)

    def kill_within(self, seconds: float) -> None:
        self.kill_at = min(self.kill_at, time.monotonic() + seconds)

    def kill_if_due(self) -> None:
        if self.stalls and not self.was_stalled and (reason := self.stalls.reason_to_kill(self.grace_ends_at)):
            log.warning("Worker process %d is stalled, and is killed as %s", self.pid, reason)
            self.was_stalled = True
        now = time.monotonic()
        if self.was_stalled or now > self.kill_at:
            self.process.kill()
        elif self.stopped and not self._is_reported and now > self.kill_at - _TIME_TO_REPORT:
            self._is_reported = True
            log.warning("Worker process %d has stopped but does not exit, and is about to be killed", self.pid)
            ask_for_stacks(self.pid)

    @property
    def pid(self) -> int:
        return self.started.pid if self.started else self.process.keeper_pid


class Supervisor:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._positions = [_Position() for _ in range(options.processes)]
        self._children: list[_Child] = []
        self._rescues: dict[Rescue, StallWatch] = {}
        self._changes = _watch_code() if options.reload else None
        self._has_started = False
        self._signals = self._obeyed = 0
        self._exit_code = 0

    def run(self) -> int:
        """Returns the exit code."""
        with on_stop_signals(self._count_signal):
            try:
                while self._children or (self._positions and not self._signals):
                    self._step()
            finally:
                for child in self._children:
                    child.pipe.close()  # which it takes for the supervisor's death
        for rescue, stalls in self._rescues.items():
            stalls.rescue(rescue)
        return self._exit_code

    def _count_signal(self) -> None:
        self._signals += 1

    def _step(self) -> None:
        if self._signals:
            self._stop_children()
        else:
            self._reload_if_changed()
            self._fill_positions()
        if self._children and not any(child.pipe.closed for child in self._children):
            wait([child.pipe for child in self._children], _TICK)
        else:
            time.sleep(_TICK / 10 if self._children else _TICK)
        reap_strangers([child.process for child in self._children])
        for child in list(self._children):
            ended = child.process.has_ended()  # asked first, so that its last messages are read
            self._listen(child)
            if ended:
                self._clean_up_after(child)
            else:
                child.kill_if_due()

    def _fill_positions(self) -> None:
        now = time.monotonic()
        for position in self._positions:
            if position.child:
                # One predecessor at most lingers for each position, so the processes cannot pile up.
                is_crowded = sum(child.position is position for child in self._children) > 1
                is_due = now >= position.child.replace_at and not (is_crowded or self._options.burst)
            else:
                is_due = now >= position.start_at
            if is_due:
                banner = not self._has_started and position is self._positions[0]
                position.child, position.pause = _Child(self._options, position, list(self._rescues), banner), 0.0
                self._children.append(position.child)

    def _listen(self, child: _Child) -> None:
        try:
            while not child.pipe.closed and child.pipe.poll():
                match child.pipe.recv():
                    case Started() as started:
                        child.started, self._has_started = started, True
                        child.stalls = StallWatch(started, child.vitals)
                    case LatestUrl(url) if child.stalls:
                        child.stalls.url = url
                    case Retiring(within):
                        child.replace_at = min(child.replace_at, time.monotonic() + within)
                    case Rescue() as done:
                        self._rescues.pop(done, None)
                    case Stopped() as stopped:
                        child.stopped = stopped
                        child.kill_within(max(_TIME_TO_EXIT, child.shutdown_timeout))
                    case Failed() as failed:
                        child.failed = failed
                        child.kill_within(_TIME_TO_EXIT)
        except (EOFError, OSError):
            child.pipe.close()

    def _clean_up_after(self, child: _Child) -> None:
        self._children.remove(child)
        child.pipe.close()
        if child.started and child.stalls:
            child.stalls.end_stall()
            if child.was_stalled:
                child.stalls.record_kill()
            crashed = not (child.stopped or child.grace_ends_at or child.was_stalled)
            rescue = Rescue(child.started.worker, crashed)
            self._rescues[rescue] = child.stalls
            for other in self._children:
                other.process.tell(rescue)
        position, was_current = child.position, child.position.child is child
        if was_current:
            position.child = None
        if (child.stopped or child.was_stalled) and not child.failed:
            if child.stopped and child.stopped.ran_out:
                self._positions = [each for each in self._positions if each is not position]
            return
        if self._exit_code:
            return  # its siblings most likely failed alike
        if child.failed:
            click.echo(child.failed.text, err=True)
        elif child.started or not self._signals:
            log.error("Worker process %d %s", child.pid, child.process.cause_of_death)
        if self._signals:
            self._exit_code = int(bool(child.started))
        elif was_current:
            self._plan_restart(child)

    def _plan_restart(self, child: _Child) -> None:
        position, now = child.position, time.monotonic()
        if not child.started and self._changes:
            log.info("Waiting for a change in the code")
            position.start_at = math.inf
        elif not self._has_started or (self._options.burst and (child.failed or not child.started)):
            self._exit_code, self._signals = child.failed.exit_code if child.failed else 1, 1
        else:
            if child.started and now - child.born_at > _STEADY_AFTER:
                position.restarts = 0
            pause = backoff(position.restarts, _FIRST_BACKOFF, _LONGEST_BACKOFF) if position.restarts else 0
            position.restarts += 1
            log.info("Another worker process takes over in %g s", pause)
            # Where there are jobs to rescue, the next child starts now, rescues them, and only then waits.
            position.start_at, position.pause = (now, pause) if child.started else (now + pause, 0.0)

    def _stop_children(self) -> None:
        if self._obeyed < self._signals:
            self._obeyed = self._signals
            hurry = self._obeyed > 1
            if not (hurry or self._exit_code):
                log.info("Stopping once the running jobs have ended. A second signal stops them now")
            for child in self._children:
                child.stop(hurry=hurry)

    def _reload_if_changed(self) -> None:
        if self._changes and (changed := next(self._changes)):
            log.info("%s changed, so the workers restart", os.path.relpath(changed.pop()[1]))
            for child in self._children:
                child.stop(hurry=False)
                child.replace_at = 0.0
            for position in self._positions:
                position.start_at = position.restarts = 0
