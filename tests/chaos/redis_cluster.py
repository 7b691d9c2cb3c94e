"""The fault run on a Redis Cluster of three primaries with replicas, through resharding and failovers.

It prints what each change of the cluster cost, and exits with 1 if any promise was broken.
"""

import argparse
import signal
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

from tests.chaos.app import new_kit
from tests.chaos.probe import Probe
from tests.chaos.reports import report_broken
from tests.chaos.run import fault_run
from tests.chaos.workload import Work
from tests.support.servers import RedisCluster

NAMESPACE = "jobkit"
CHANGES = ("move_slot", "fail_over_as_planned", "kill_primary", "freeze_primary")
OTHER_FAULTS = ("kill_9", "sigterm", "kill_producer")
_REPLICA_LAG = 1.0  # the checks excuse a loss this close to an unplanned failover, and no other
_ASK_AGAIN_AFTER = 12


class Changes:
    """Each method is one change, and returns once the cluster has settled."""

    def __init__(self, servers, jobs, fleet):
        self._servers, self._jobs, self._fleet = servers, jobs, fleet

    def all(self):
        return [getattr(self, name) for name in CHANGES]

    def move_slot(self):
        with self._measured("move_slot") as (primary, _):
            target = next(node for node in self._servers.primaries if node is not primary)
            for _ in self._servers.moving_slot(NAMESPACE, target):
                self._fleet.tend(0)

    def fail_over_as_planned(self):
        """Redis gives up a failover that has not ended in five seconds, so it is asked again."""
        ask_at = 0.0

        def is_promoted():
            nonlocal ask_at
            if not (is_primary := replica.execute("INFO")["role"] == "master") and time.monotonic() > ask_at:
                ask_at = time.monotonic() + _ASK_AGAIN_AFTER
                replica.execute("CLUSTER", "FAILOVER")
            return is_primary

        with self._measured("fail_over_as_planned") as (_, replica):
            self._fleet.tend_until(is_promoted, "the replica was promoted")

    def kill_primary(self):
        with self._measured("kill_primary") as (primary, replica):
            primary.kill()
            self._excuse_losses()
            self._await_promotion(replica)
            primary.start()

    def freeze_primary(self):
        """As when its machine hangs, nothing tells the clients. It comes back believing that it is the primary."""
        with self._measured("freeze_primary") as (primary, replica):
            primary.process.send_signal(signal.SIGSTOP)
            self._excuse_losses()
            self._await_promotion(replica)
            primary.process.send_signal(signal.SIGCONT)
            self._excuse_losses()

    def _await_promotion(self, replica):
        self._fleet.tend_until(lambda: replica.execute("INFO")["role"] == "master", "the replica was promoted")

    def _excuse_losses(self):
        now = time.monotonic()
        self._fleet.ledger.failovers.append((now - _REPLICA_LAG, now + _REPLICA_LAG))

    @contextmanager
    def _measured(self, name):
        """Yields the namespace's primary and its replica, while a thread enqueues one job after another."""
        fleet, probe = self._fleet, Probe(lambda: [self._jobs.enqueue(Work(), priority=100)], pause=0.005)

        def await_service():
            since = time.monotonic()
            fleet.tend_until(lambda: probe.first_served(since, fleet.ledger.first_start), "a new job ran")

        with probe:
            await_service()
            yield (primary := self._servers.primary_of(NAMESPACE)), self._servers.replica_of(primary)
            fleet.tend_until(self._servers.is_settled, "the cluster settled")
            await_service()
        fleet.ledger.accepted.update(acknowledged := probe.acknowledged)
        lost = [acknowledged[job_id].returned for job_id in probe.lost(self._jobs)]
        starts = sorted(filter(None, map(fleet.ledger.first_start, acknowledged)))
        pause = max(later - earlier for earlier, later in pairwise(starts))
        window = f"{lost[-1] - lost[0]:.3f}" if lost else "none"
        print(f"| {name} | {len(acknowledged)} | {len(lost)} | {window} | {pause:.1f} |", flush=True)


def main(rounds, node_timeout, seed):
    folder, only = Path(tempfile.mkdtemp(prefix="jobkit-chaos-")), CHANGES + OTHER_FAULTS
    faults = rounds * (len(only) + 1)  # kill -9 comes twice in a round
    print("| change | single jobs acknowledged | lost | s from first loss to last | longest s with no job starting |")
    print("|---|--:|--:|--:|--:|")
    with RedisCluster(node_timeout=node_timeout) as servers, closing(new_kit(url=servers.url())) as kit:
        verdict = fault_run(
            servers.url(),
            None,  # the nodes hand out their own addresses, so no proxy can stand before them
            folder,
            seed=seed,
            jobs=500 * faults,
            faults=faults,
            only=only,
            more_faults=lambda fleet: Changes(servers, kit.jobs, fleet).all(),
        )
    print(f"\n{verdict.accepted:,} jobs, {verdict.faults.total()} faults, {len(verdict.broken)} promises broken.")
    return report_broken("cluster", folder, verdict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.redis_cluster", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often each change is made")
    parser.add_argument("--node-timeout", type=int, default=5, help="the cluster's cluster-node-timeout, in seconds")
    parser.add_argument("--seed", type=int, default=1)
    sys.exit(main(**vars(parser.parse_args())))
