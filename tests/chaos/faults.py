"""The faults that overlap one another. Each method is one kind, and returns while its fault may still last."""

import errno
import resource
import signal
import time
from contextlib import suppress

import psutil

from tests.chaos.cluster import send
from tests.chaos.workload import LEASE
from tests.support.servers import SentinelGroup

PAST_THE_LEASE = 2 * LEASE + 1
CLOCK_STEPS = ("step_clock_forward", "step_clock_back")


class Faults:
    def __init__(self, cluster, pick, clock, small_disk):
        self._cluster = cluster
        self._workers, self._producers, self._server = cluster.workers, cluster.producers, cluster.server
        self._pick = pick
        self._clock = clock
        self._small_disk = small_disk

    def common(self):
        kinds = [self.kill_9, self.kill_9, self.sigterm, self.sigstop, self.kill_producer, self.kill_supervisor]
        if self._cluster.has_proxies:
            kinds += [self.cut, self.freeze, self.lose_replies, self.skew, self.restart_store, self.kill_store]
        elif self._small_disk:
            kinds.append(self.fill_disk)
        elif not self._server and hasattr(resource, "prlimit"):
            kinds.append(self.refuse_writes)
        return kinds

    def rare(self):
        """Some checks must look away for a while after each of these."""
        if self._clock:
            return [getattr(self, name) for name in CLOCK_STEPS]
        return [self.fail_over] if isinstance(self._server, SentinelGroup) else []

    def kill_9(self):
        self._victim(self._workers).kill()

    def kill_supervisor(self):
        """Not a frozen one: if its worker was killed meanwhile, nothing would be left to end the descendants."""
        if seats := [seat for seat in self._workers if seat.supervised and seat.busy_until <= time.monotonic()]:
            self._pick.choice(seats).process.kill()

    def sigterm(self):
        self._victim(self._workers).process.terminate()

    def sigstop(self):
        processes = self._victim(self._workers, PAST_THE_LEASE).tree()
        send(signal.SIGSTOP, processes)
        self._cluster.later(PAST_THE_LEASE, lambda: send(signal.SIGCONT, processes))

    def kill_producer(self):
        self._victim(self._producers).kill()

    def skew(self):
        seat = self._victim(self._workers)
        seat.skew = self._pick.choice([-3600, -10, 10, 3600])
        seat.process.terminate()

    def cut(self):
        self._victim(self._workers + self._producers).proxy.cut()

    def freeze(self):
        seconds = self._pick.choice([LEASE / 4, PAST_THE_LEASE])
        proxy = self._victim(self._workers + self._producers, seconds).proxy
        proxy.freeze()
        self._cluster.later(seconds, proxy.thaw)

    def lose_replies(self):
        for seat in self._workers + self._producers:
            seat.proxy.lose_replies(self._pick.randint(1, 4))

    def restart_store(self):
        self._server.stop("fast")
        self._server.start()

    def kill_store(self):
        self._server.kill()
        self._cluster.tend(self._pick.choice([0, LEASE * 1.5]))
        self._server.start()

    def step_clock_forward(self):
        self._cluster.ledger.clock_steps.append(time.monotonic())
        self._clock.step_past_furthest(45)

    def step_clock_back(self):
        self._cluster.ledger.clock_steps.append(time.monotonic())
        self._clock.step_back(3600)

    def catch_up_clock(self):
        self._cluster.ledger.clock_steps.append(time.monotonic())
        self._clock.step_past_furthest(0)
        for seat in self._workers:  # a new process reads the clock at once
            seat.process.terminate()

    def fail_over(self):
        """The old primary stays up and takes writes, until Sentinel makes it a replica."""
        primary, replica = self._server.primary, self._server.replica
        self._cluster.tend_until(
            lambda: (
                replica.execute("INFO").get("master_link_status") == "up"
                and self._server.sentinels[0].sees_replica(replica)
            ),
            "the replica was ready",
        )
        began, written = time.monotonic(), primary.execute("INFO")["master_repl_offset"]
        self._cluster.tend_until(lambda: replica.execute("INFO")["master_repl_offset"] >= written, "it caught up")
        self._server.fail_over()
        self._cluster.ledger.failovers.append((began, time.monotonic() + 1))

    def fill_disk(self):
        """SQLite goes on while it can reuse room in its files, so this lasts longer than the other faults."""
        ballast = self._small_disk / "ballast"
        try:
            with ballast.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        self._cluster.later(PAST_THE_LEASE, lambda: ballast.unlink(missing_ok=True))

    def refuse_writes(self):
        """A limit on file size stands in for a full disk, as it needs no privilege."""
        limited = set()

        def limit(size):
            # A process that starts meanwhile inherits the limit.
            limited.update(process for seat in self._workers + self._producers for process in seat.tree())
            for process in limited:
                with suppress(psutil.NoSuchProcess):
                    process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        limit(0)
        self._cluster.later(self._pick.choice([0.5, LEASE * 1.5]), lambda: limit(resource.RLIM_INFINITY))

    def _victim(self, seats, for_seconds=0):
        now = time.monotonic()
        seat = self._pick.choice([seat for seat in seats if seat.busy_until <= now] or seats)
        seat.busy_until = max(seat.busy_until, now + for_seconds)
        return seat
