"""`jobkit metrics`."""

import click

from jobkit_core.cli.output import report, say
from jobkit_core.cli.serving import LOOPBACK, port_option, serve
from jobkit_core.cli.target import Target, target_options


@click.command()
@port_option(help="Serve them on this port, instead of printing them once.")
@click.option("--host", metavar="ADDRESS", default=LOOPBACK, show_default=True, help="With --port: where to listen.")
@target_options
def metrics(port: int | None, host: str) -> None:
    """Prints or serves the Prometheus metrics of every process that shares the store.

    Counters and histograms move only where the app calls jobkit_core.prometheus.instrument(kit).
    """
    try:
        from jobkit_core.prometheus.collector import StoreCollector
    except ModuleNotFoundError as error:  # it names the extra
        raise click.ClickException(str(error)) from None
    from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app

    runtime = Target.current().open()
    runtime.jobs.workers()  # a wrong store fails here, where a scrape would only report it as down
    registry = CollectorRegistry()
    registry.register(StoreCollector(lambda: runtime))
    if port is not None:
        return serve("The metrics", make_wsgi_app(registry), host, port)
    samples = (sample for metric in registry.collect() for sample in metric.samples)
    data = ({"name": each.name, "labels": each.labels, "value": each.value} for each in samples)
    return report(data, lambda: say(generate_latest(registry).decode().rstrip()))
