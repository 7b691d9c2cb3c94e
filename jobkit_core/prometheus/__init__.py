"""Prometheus metrics for all the processes that share a store. Needs the `prometheus` extra."""

import os
from weakref import WeakKeyDictionary

from jobkit_core.kit import JobKit
from jobkit_core.model.errors import ConfigurationError, needing_extra
from jobkit_core.prometheus.meter import listen_to

with needing_extra("prometheus", "prometheus_client"):
    from prometheus_client import REGISTRY, CollectorRegistry

    from jobkit_core.prometheus.collector import StoreCollector
    from jobkit_core.prometheus.multiprocess import Copier, UnlessCopied

__all__ = ["instrument"]

_reported: WeakKeyDictionary[CollectorRegistry, JobKit] = WeakKeyDictionary()


def instrument(kit: JobKit, registry: CollectorRegistry | None = REGISTRY) -> None:
    """Counts this process's jobs, and has `registry` report the totals of every process.

    Call it where the kit is built, so that web and worker processes all count. It opens no connection.
    With `registry=None` the process only counts. If the kit has several apps, a scrape reports the current one's
    store. A second call changes nothing, but one registry for two kits raises `ConfigurationError`.
    """
    if registry is not None and _reported.get(registry) is not kit:
        if registry in _reported:
            raise ConfigurationError(
                "This registry reports another kit already. Give each its own: instrument(kit, CollectorRegistry())."
            )
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        registry.register(UnlessCopied(kit, registry) if folder else StoreCollector(lambda: kit.runtime))
        if folder and registry is REGISTRY:
            Copier(kit, folder)
        _reported[registry] = kit
    listen_to(kit.sender)
