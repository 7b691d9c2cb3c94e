"""Copies the metrics into the files of the client library's multiprocess mode, whose scrapes read nothing else."""

import threading
import time
from pathlib import Path

from prometheus_client import Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import CollectorRegistry

from jobkit_core import signals
from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.kit import JobKit
from jobkit_core.logs import log
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.prometheus.collector import UP, StoreCollector

_INTERVAL = 5.0


class Copier(ForkAware):
    """Writes every series as a gauge. The totals cover all processes already, and the library would sum counters."""

    def __init__(self, kit: JobKit, folder: str) -> None:
        self._kit = kit
        self._stamp = Path(folder, "jobkit.copied")
        self._gauges: dict[str, Gauge] = {}
        self._series: set[Gauge] = set()
        super().__init__()
        # The thread starts on first use, as the app is also imported by processes that only fork or run a command.
        for signal in (signals.worker_started, signals.job_enqueued):
            signal.connect(self._start, kit.sender, weak=False)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def _start(self, _: object, **__: object) -> None:
        notice_fork()
        with self._lock:
            self._thread = self._thread or start_thread("metrics-copier", self._copy_for_ever)

    def _copy_for_ever(self) -> None:
        while True:
            try:
                if self._take_turn():
                    self._copy()
            except ConfigurationError as error:
                return log.warning("The metrics are not copied to PROMETHEUS_MULTIPROC_DIR: %s", error)
            except OSError as error:
                log.warning("The metrics could not be copied to PROMETHEUS_MULTIPROC_DIR: %s", error)
            time.sleep(_INTERVAL)

    def _take_turn(self) -> bool:
        """One process reads the store for all that share the folder."""
        if self._stamp.exists() and abs(time.time() - self._stamp.stat().st_mtime) < _INTERVAL * 0.9:
            return False
        self._stamp.touch()
        return True

    def _copy(self) -> None:
        runtime = self._kit.runtime
        metrics = StoreCollector(lambda: runtime).collect()
        values = {}
        for metric in metrics:
            for name, labels, value, *_ in metric.samples:
                if name not in self._gauges:
                    self._gauges[name] = Gauge(
                        name, metric.documentation, list(labels), registry=None, multiprocess_mode="mostrecent"
                    )
                values[self._gauges[name].labels(**labels) if labels else self._gauges[name]] = value
        if len(metrics) > 1:  # the store answered. The files cannot drop a series, so one that is gone becomes 0
            values.update(dict.fromkeys(self._series - values.keys(), 0))
        for series, value in values.items():
            series.set(value)
        self._series.update(values)


class UnlessCopied(StoreCollector):
    """A registry that reads the files too must not report each series twice."""

    def __init__(self, kit: JobKit, registry: CollectorRegistry) -> None:
        super().__init__(lambda: kit.runtime)
        self._registry = registry
        self._asking = threading.local()

    def collect(self) -> list[Metric]:
        if getattr(self._asking, "now", False):
            return []
        self._asking.now = True
        try:
            is_copied = any(metric.name == UP for metric in self._registry.collect())
        finally:
            self._asking.now = False
        return [] if is_copied else super().collect()
