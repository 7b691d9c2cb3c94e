"""A worker process's life: it rescues, works until it is stopped or worn out, and hands over."""

import atexit
import faulthandler
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty

import click
import psutil

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.runtime import Runtime
from jobkit_core.supervisor.isolation import IsolatedProcesses
from jobkit_core.supervisor.link import Link
from jobkit_core.supervisor.messages import Options, Rescue, Retiring, Started, Stopped
from jobkit_core.supervisor.processes import suspend_descendants
from jobkit_core.supervisor.stalls import rescue_as_told
from jobkit_core.supervisor.startup import STANDARD_ERROR, failure_of, load_app
from jobkit_core.supervisor.vitals import Vitals
from jobkit_core.terminal import printable
from jobkit_core.worker.running import RunningWorker
from jobkit_core.worker.stop_signals import on_stop_signals
from jobkit_core.worker.worker import tuned_interpreter

log = logging.getLogger("jobkit")

_MOST_LISTED = 8


def run_worker_process(
    pipe: Connection, options: Options, vitals: Vitals, rescues: list[Rescue], pause: float, banner: bool
) -> None:
    if sys.platform != "win32":
        # For the supervisor to ask where a stall is. This process has no terminal that would send it.
        faulthandler.register(signal.SIGWINCH, STANDARD_ERROR)
    link = Link(pipe, vitals, rescues)
    with on_stop_signals(link.stop):
        try:
            runtime = load_app(options)
            WorkerProcess(runtime, options, link).work(pause, banner)
        except BaseException as error:
            link.tell(failure_of(error))


class WorkerProcess:
    def __init__(self, runtime: Runtime, options: Options, link: Link) -> None:
        self._runtime = runtime
        self._options = options
        self._link = link
        self._isolated = IsolatedProcesses(options)
        self._settings = runtime.worker_settings(options.name, options.queues, options.concurrency)
        if options.processes > 1 and not self._runtime.store.durable:
            raise ConfigurationError("Processes cannot share memory://. Set JOBKIT_URL to another store.")
        runtime.check_handlers()

    def work(self, pause: float, banner: bool) -> None:
        link = self._link
        if banner:
            click.echo(self._banner(), err=True)
        start_at = time.monotonic() + pause
        self._rescue_or_wait(0)
        while time.monotonic() < start_at and not link.stopping:
            self._rescue_or_wait(0.05)
        if link.stopping:
            return link.tell(Stopped(ran_out=False))
        with self._runtime.lifespan.around_a_worker():
            worker = self._runtime.build_worker(
                self._settings, lambda: link.stopping, shared_deadlines=link.vitals, run_isolated=self._isolated.run
            )
            worker.claimer.most = self._options.max_jobs or worker.claimer.most
            worker.register()
            settings = self._runtime.settings.model_copy(update={"backup": False})  # a function may not pickle
            link.tell(Started(worker.id, os.getpid(), settings, self._runtime.folder))
            worker.start()
            ran_out = False
            try:
                with tuned_interpreter(worker):
                    ran_out = self._serve(worker)
            finally:
                worker.begin_stop()
                worker.finish_stop(hurry=lambda: link.hurry or self._has_only_stuck_jobs(worker))
                if not link.stopping:
                    worker.keep_jobs_at_exit()
                elif worker.slots.busy:
                    atexit.register(suspend_descendants)  # it runs before those jobs are handed back
                link.tell(Stopped(ran_out))
                self._isolated.close()
        return None

    def _serve(self, worker: RunningWorker) -> bool:
        """Returns whether a burst ran out of jobs."""
        burst = self._options.burst
        while not self._link.stopping:
            ran_out = burst and worker.has_run_out()
            if worker.lease.stuck or (wear := self._wear(worker)):
                self._retire(worker, None if worker.lease.stuck else wear)
                break
            if ran_out and self._link.rescues.empty():
                return True
            self._rescue_or_wait(0.01 if burst or self._options.max_jobs else 0.1)
        return False

    def _wear(self, worker: RunningWorker) -> str | None:
        if worker.claimer.claimed == worker.claimer.most and len(worker.lease.held) <= worker.slots.busy:
            return "it has reached --max-jobs"
        most = self._options.max_memory
        # A limit below what the app needs to start must not keep it from ever running a job.
        if most and worker.claimer.claimed and (used := psutil.Process().memory_info().rss) > most:
            return f"it uses {used >> 20} MB, which is over --max-memory"
        return None

    def _retire(self, worker: RunningWorker, wear: str | None) -> None:
        if wear:
            log.info("Worker %s will be replaced: %s", worker.id, wear)
            self._link.tell(Retiring(self._runtime.settings.shutdown_timeout))
            worker.stop_claiming()
            # With no time limit, or a long job might be cut short by every process in turn.
            while worker.slots.busy and not (worker.lease.stuck or self._link.stopping):
                self._rescue_or_wait(0.01)
        if stuck := worker.lease.stuck:
            jobs = ", ".join(f"{each.job.name} {each.job.id}" for each in stuck)
            log.warning("Worker %s will be replaced: %s was told to stop and does not", worker.id, jobs)
            self._link.tell(Retiring(0))

    @staticmethod
    def _has_only_stuck_jobs(worker: RunningWorker) -> bool:
        return len(worker.lease.stuck) >= worker.slots.busy

    def _rescue_or_wait(self, timeout: float) -> None:
        self._isolated.end_idle()
        with suppress(Empty):
            while rescue := self._link.rescues.get(timeout=timeout):
                rescue_as_told(self._runtime, rescue)
                self._link.tell(rescue)

    def _banner(self) -> str:
        runtime, settings, processes = self._runtime, self._settings, self._options.processes
        queues = settings.queues or ["all"]
        handlers = [each.options.name for each in runtime.registry.job_types if each.handler]
        facts = {
            "store": f"{runtime.store.description}, namespace {runtime.settings.namespace}",
            "queues": _listed(
                [f"{name} ({queues[name]:g})" for name in queues] if isinstance(queues, dict) else queues
            ),
            "handlers": _listed(handlers) or "none, so it runs no job",
            "schedules": _listed([each.id for each in runtime.schedules.list(None)]) or "none",
            "capacity": f"{processes} process{'es' * (processes > 1)}, {settings.concurrency} at a time in each",
        }
        return "\n".join(["JobKit worker", *(f"  {name:<10} {printable(text)}" for name, text in facts.items())])


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
