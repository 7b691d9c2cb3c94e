"""The fault run across the promotion of a PostgreSQL standby. It exits with 1 if a promise was broken.

Beside the run's producers, a probe with the default store_timeout enqueues one job after another. The figures of loss
and of the first enqueue are the probe's.
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from jobkit_core import JobKit
from tests.chaos.probe import Probe
from tests.chaos.reports import report_broken
from tests.chaos.run import fault_run
from tests.chaos.workload import LEASE, Work
from tests.support.postgres import PostgresServer
from tests.support.proxy import Proxy
from tests.support.stores import new_postgres

LAG = 1.0
CASES = {
    "planned": "the primary shuts down",
    "killed": "kill -9",
    "lagging": f"kill -9, with the standby {LAG:g} s behind",
    "synchronous": f"kill -9, with a synchronous standby that was cut off for {LAG:g} s",
    "silent": "the primary freezes, and its connections stay open",
}
MAY_LOSE_WRITES = ("killed", "lagging", "silent")


class Failover:
    def __init__(self, case, primary, standby, replication):
        self._case, self._primary, self._standby, self._replication = case, primary, standby, replication
        hosts = "&".join(f"host=127.0.0.1:{server.port}" for server in (primary, standby))
        self.url = f"postgresql://jobkit@/postgres?{hosts}&target_session_attrs=read-write&connect_timeout=2"
        self._probe = self._promoted_at = None

    def faults(self, cluster):
        self._cluster = cluster
        return [self.fail_over]

    def fail_over(self):
        """There is one standby, so later calls only let the run go on."""
        if self._promoted_at:
            return self._cluster.tend(1)
        with (
            closing(JobKit(url=self.url, records=[Work])) as kit,
            Probe(lambda: [kit.jobs.enqueue(Work())], pause=0.01) as self._probe,
        ):
            try:
                self._cluster.tend_until(lambda: len(self._probe.acknowledged) > 50, "the probe enqueued")
                began = time.monotonic()
                self._end_primary()
                self._standby.promote()
                self._promoted_at = time.monotonic()
                if self._case in MAY_LOSE_WRITES:
                    self._cluster.ledger.failovers.append((began - LAG, self._promoted_at))
                self._cluster.tend_until(self._first_start, "work went on")
                self._cluster.tend(LEASE)
            finally:
                if self._case == "silent":  # the app's own sessions have no timeout, and wait until then
                    self._primary.kill()

    def figures(self):
        accepted = {job_id: call.returned for job_id, call in self._probe.acknowledged.items()}
        with closing(JobKit(url=self._standby.url())) as kit:
            lost = [accepted[job_id] for job_id in self._probe.lost(kit.jobs)]
        window = max(lost) - max(at for at in accepted.values() if at < min(lost)) if lost else 0
        first_enqueue = self._probe.first_served(self._promoted_at, accepted.get)
        recovery = [(at or float("inf")) - self._promoted_at for at in (first_enqueue, self._first_start())]
        return len(lost), window, *recovery

    def _end_primary(self):
        if self._case in ("lagging", "synchronous"):
            self._replication.forget()
            self._cluster.tend(LAG)
        if self._case == "planned":
            self._primary.stop("fast")
        elif self._case == "silent":
            self._primary.freeze()
        else:
            self._primary.kill()
        self._replication.cut()

    def _first_start(self):
        """Of a job that the probe enqueued on the new primary, so it includes the backlog before that job."""
        return self._probe.first_served(self._promoted_at, self._cluster.ledger.first_start)


def run(case, folder):
    with (
        new_postgres() as primary,
        Proxy(primary.port) as replication,
        PostgresServer(primary_port=replication.port) as standby,
    ):
        if case == "synchronous":
            primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            primary.execute("SELECT pg_reload_conf()")
        failover = Failover(case, primary, standby, replication)
        load = {"seed": 1, "jobs": 500, "faults": 1, "pause": 3, "supervised": 0}
        verdict = fault_run(failover.url, primary, folder, only=["fail_over"], more_faults=failover.faults, **load)
        return verdict, failover.figures()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.postgres_standby", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    cases = parser.parse_args().cases
    print(
        "| failover | jobs | broken promises | probe's jobs lost | from the last s "
        "| s from the promotion to an enqueue | to a start |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    failed = False
    for case in cases:
        folder = Path(tempfile.mkdtemp(prefix="jobkit-chaos-"))
        verdict, (lost, window, to_enqueue, to_start) = run(case, folder)
        if lost and (case not in MAY_LOSE_WRITES or window > 2 * LAG):
            verdict.broken["lost_by_the_probe"] = [f"{lost} jobs, of the last {window:.1f} s"]
        print(
            f"| {CASES[case]} | {verdict.accepted:,} | {sum(map(len, verdict.broken.values()))} | {lost} "
            f"| {window:.2f} | {to_enqueue:.1f} | {to_start:.1f} |",
            flush=True,
        )
        failed |= report_broken(case, folder, verdict)
    return failed


if __name__ == "__main__":
    sys.exit(main())
