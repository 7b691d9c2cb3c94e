"""A worker process's life: it rescues, works until it is stopped or worn out, and hands over."""

import atexit
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty

import click
import psutil

from jobkit_core.cli.supervisor.child import Link
from jobkit_core.cli.supervisor.isolation import IsolatedProcesses
from jobkit_core.cli.supervisor.messages import Options, Retiring, Started, Stopped
from jobkit_core.cli.supervisor.processes import suspend_descendants
from jobkit_core.cli.supervisor.stalls import rescue_as_told
from jobkit_core.cli.terminal import printable
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.runtime import Runtime
from jobkit_core.worker.crew import Crew

log = logging.getLogger("jobkit")

_MOST_LISTED = 8


class Shift:
    def __init__(self, runtime: Runtime, options: Options, link: Link) -> None:
        self._runtime = runtime
        self._backend = runtime.backend
        self._options = options
        self._link = link
        self._isolated = IsolatedProcesses(options, link.vitals)
        self._settings = runtime.worker_settings(options.name, options.queues, options.concurrency)
        if options.processes > 1 and not self._backend.store.durable:
            raise ConfigurationError("Processes cannot share memory://. Set JOBKIT_URL to another store.")
        runtime.plans.prepare()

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
        with self._runtime.serving():
            crew = Crew(
                self._backend,
                self._runtime.plans,
                self._settings,
                self._options.max_jobs,
                stop_requested=lambda: link.stopping,
                supervision=self._isolated,
            )
            crew.sign_on()
            settings = self._runtime.settings.model_copy(update={"backup": False})  # a function may not pickle
            link.tell(Started(crew.id, os.getpid(), settings, self._runtime.folder))
            crew.start()
            ran_out = False
            try:
                ran_out = self._serve(crew)
            finally:
                crew.begin_stop()
                crew.finish_stop(hurry=lambda: link.hurry or self._has_only_stuck_jobs(crew))
                if not link.stopping:
                    crew.keep_jobs_at_exit()
                elif crew.running:
                    atexit.register(suspend_descendants)  # it runs before those jobs are handed back
                link.tell(Stopped(ran_out))
                self._isolated.close()
        return None

    def _serve(self, crew: Crew) -> bool:
        """Returns whether a burst ran out of jobs."""
        burst = self._options.burst
        while not self._link.stopping:
            ran_out = burst and crew.has_run_out()
            if crew.stuck or (wear := self._wear(crew)):
                self._retire(crew, None if crew.stuck else wear)
                break
            if ran_out and self._link.rescues.empty():
                return True
            self._rescue_or_wait(0.01 if burst or self._options.max_jobs else 0.1)
        return False

    def _wear(self, crew: Crew) -> str | None:
        if crew.is_spent:
            return "it has reached --max-jobs"
        most = self._options.max_memory
        # A limit below what the app needs to start must not keep it from ever running a job.
        if most and crew.has_worked and (used := psutil.Process().memory_info().rss) > most:
            return f"it uses {used >> 20} MB, which is over --max-memory"
        return None

    def _retire(self, crew: Crew, wear: str | None) -> None:
        if wear:
            log.info("Worker %s will be replaced: %s", crew.id, wear)
            self._link.tell(Retiring(self._runtime.settings.shutdown_timeout))
            crew.stop_claiming()
            # With no time limit, or a long job might be cut short by every process in turn.
            while crew.running and not (crew.stuck or self._link.stopping):
                self._rescue_or_wait(0.01)
        if stuck := crew.stuck:
            jobs = ", ".join(f"{each.job.name} {each.job.id}" for each in stuck)
            log.warning("Worker %s will be replaced: %s was told to stop and does not", crew.id, jobs)
            self._link.tell(Retiring(0))

    @staticmethod
    def _has_only_stuck_jobs(crew: Crew) -> bool:
        return len(crew.stuck) >= crew.running

    def _rescue_or_wait(self, timeout: float) -> None:
        self._isolated.end_idle()
        with suppress(Empty):
            while rescue := self._link.rescues.get(timeout=timeout):
                rescue_as_told(self._backend, rescue)
                self._link.tell(rescue)

    def _banner(self) -> str:
        backend, settings, processes = self._backend, self._settings, self._options.processes
        queues = settings.queues or ["all"]
        handlers = [each.options.name for each in backend.catalog.definitions if each.handler]
        facts = {
            "store": f"{backend.store.description}, namespace {backend.settings.namespace}",
            "queues": _listed(
                [f"{name} ({queues[name]:g})" for name in queues] if isinstance(queues, dict) else queues
            ),
            "handlers": _listed(handlers) or "none, so it runs no job",
            "schedules": _listed([each.id for each in backend.schedules.list(None)]) or "none",
            "capacity": f"{processes} process{'es' * (processes > 1)}, {settings.concurrency} at a time in each",
        }
        return "\n".join(["JobKit worker", *(f"  {name:<10} {printable(text)}" for name, text in facts.items())])


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
