"""The processes of a fault run."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress

import psutil

from tests.chaos.checks import TIME_TO_KILL
from tests.chaos.workload import LEASE, SLOWDOWN
from tests.support.processes import ROOT
from tests.support.proxy import Proxy

_PATIENCE = 120 * SLOWDOWN


def send(number, processes):
    """psutil makes sure that a pid has not gone to another process."""
    for process in filter(None, processes):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Seat:
    """A place that always has a process in it, with its own way to the store. That process may be a supervisor."""

    def __init__(self, cluster, arguments, supervised=False):
        self._cluster = cluster
        self._arguments = arguments
        self._lives = {}
        self.supervised = supervised
        self.proxy = cluster.exit.enter_context(Proxy(cluster.server.port)) if cluster.has_proxies else None
        self.skew = 0
        self.process = None
        self.busy_until = 0.0

    def start(self):
        cluster = self._cluster
        url = self.proxy.route(cluster.url) if self.proxy else cluster.url
        self._lives = lives = {}
        self.process = process = subprocess.Popen(
            [sys.executable, "-m", *map(str, self._arguments(self))],
            cwd=cluster.folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), "JOBKIT_URL": url, "WITHOUT": cluster.without},
            stdout=subprocess.PIPE,
            stderr=cluster.log,
            text=True,
        )

        def follow():
            with process.stdout as lines:
                cluster.ledger.follow(lines, lives)

        cluster.followers.append(threading.Thread(target=follow, daemon=True))
        cluster.followers[-1].start()

    def living(self):
        """Its processes that run the app, which a supervisor does not."""
        return [life for life in list(self._lives.values()) if life.process]

    def tree(self):
        """Its process and all under it, parents first."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                return [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
        return []

    def kill(self):
        """It spares a supervisor."""
        for life in self.living():
            life.look()
            life.killed_at = life.ended_at
            send(signal.SIGKILL, [life.process])
        if not self.supervised:
            self.process.kill()
            self.process.wait()


class Cluster:
    def __init__(self, url, server, ledger, folder, pick, production, producers, supervised, without):
        self.url, self.server, self.ledger, self.folder, self.without = url, server, ledger, folder, without
        self.has_proxies = bool(server) and "sentinel" not in url  # Sentinel hands out the servers' own addresses
        self.exit = ExitStack()
        self.log = self.exit.enter_context((folder / "processes.log").open("a"))
        self.followers = []
        self.surprises = defaultdict(list)
        self._undo = []
        self._over = threading.Event()

        def worker(seat):
            if seat.supervised:
                return "jobkit_core", "--app", f"tests.chaos.worker:worker_kit({seat.skew})", "worker"
            return "tests.chaos.worker", seat.skew

        self.workers = [Seat(self, worker, supervised=number < supervised) for number in range(3)]
        self.producers = [
            Seat(self, lambda _: ("tests.chaos.producer", pick.random(), *production)) for _ in range(producers)
        ]

    def __enter__(self):
        threading.Thread(target=self._watch, daemon=True).start()
        self.tend(0)
        return self

    def __exit__(self, *exc_info):
        self.heal()
        self.stop_producing()
        for seat in self.workers:
            seat.process.terminate()
        for seat in self.workers:
            with suppress(subprocess.TimeoutExpired):
                seat.process.wait(10 * LEASE)
            send(signal.SIGKILL, seat.tree())
            seat.process.wait()
        # What is still alive after this has outlived its worker for long enough to fail the run.
        deadline = time.monotonic() + TIME_TO_KILL + 1
        while self._left_behind() and time.monotonic() < deadline:
            time.sleep(0.05)
        send(signal.SIGKILL, self._left_behind())
        deadline = time.monotonic() + _PATIENCE
        for follower in self.followers:
            follower.join(deadline - time.monotonic())
        if any(follower.is_alive() for follower in self.followers):
            self.surprises["descendant_survived"].append("one that the ledger does not know keeps its output open")
        self._over.set()
        self.exit.close()

    def tend(self, seconds):
        """Lets time pass. Faults end when they are due to, and empty seats are filled."""
        deadline = time.monotonic() + seconds
        while True:
            now = time.monotonic()
            for entry in [entry for entry in self._undo if entry[0] <= now]:
                self._undo.remove(entry)
                entry[1]()
            for seat in (*self.workers, *self.producers):
                if seat.process is None or seat.process.poll() is not None:
                    if seat.process and seat.process.returncode not in (0, 1, -signal.SIGKILL, -signal.SIGTERM):
                        self.surprises["process_died"].append(f"{seat.process.args}: {seat.process.returncode}")
                    seat.start()
            if now >= deadline:
                return
            time.sleep(0.05)

    def tend_until(self, condition, what):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                self.surprises["never_happened"].append(what)
                return
            self.tend(0.1)

    def await_work(self):
        """On a busy machine the faults would come faster than processes start, and find nothing to interrupt."""
        self.tend_until(lambda: any(life.beats for seat in self.workers for life in seat.living()), "a worker started")
        self.tend_until(lambda: any(seat.living() for seat in self.producers), "a producer started")

    def later(self, seconds, undo):
        self._undo.append((time.monotonic() + seconds, undo))

    def heal(self):
        while self._undo:
            self._undo.pop()[1]()
        for seat in self.workers + self.producers if self.has_proxies else ():
            seat.proxy.lose_replies(0)

    def stop_producing(self):
        while self.producers:
            self.producers.pop().kill()

    def _left_behind(self):
        lives = [*self.ledger.lives, *(each.life for each in self.ledger.descendants)]
        return [process for life in lives if (process := life.process)]

    def _watch(self):
        while not self._over.wait(0.05):
            self.ledger.look()
