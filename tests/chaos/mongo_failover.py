"""Fails over a MongoDB replica set of three under load: by a step-down, and by killing the primary."""

import argparse
import logging
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress

from pymongo import errors

from jobkit_core import JobKit
from tests.chaos.probe import Probe
from tests.support.kits import Task, eventually, handler_for
from tests.support.servers import MongoServer

PATIENCE = 300


class Member(MongoServer):
    def __init__(self):
        super().__init__("--replSet", "set")

    def ask(self):
        return self.hello()

    def hello(self):
        return self.run("hello")

    def run(self, *command, **options):
        with self.client() as client:
            return client.admin.command(*command, **options)


@contextmanager
def replica_set():
    """It has MongoDB's default timeouts."""
    with ExitStack() as stack:
        members = [stack.enter_context(Member()) for _ in range(3)]
        listed = [{"_id": number, "host": each.address} for number, each in enumerate(members)]
        members[0].run("replSetInitiate", {"_id": "set", "members": listed})
        yield members


def primary_of(members):
    """Waits until the other two are secondaries."""

    def settled():
        hellos = {each: each.hello() for each in members}
        primaries = [each for each, hello in hellos.items() if hello["isWritablePrimary"]]
        if primaries and sum(hello["secondary"] for hello in hellos.values()) == 2:
            return primaries[0]
        return time.sleep(0.5)

    return eventually(settled, PATIENCE)


class Runs:
    """A handler that notes what ran."""

    def __init__(self):
        self.ends = defaultdict(list)  # of each job's attempts
        self.running, self.overlaps = set(), []

    def handle(self, job, ctx):
        if ctx.id in self.running:
            self.overlaps.append(ctx.id)
        self.running.add(ctx.id)
        time.sleep(0.05)
        self.running.discard(ctx.id)
        self.ends[ctx.id].append(time.monotonic())

    def first_end(self, job_id):
        return min(self.ends.get(job_id, ()), default=None)


def step_down(primary):
    with suppress(errors.AutoReconnect):
        primary.run("replSetStepDown", 30, secondaryCatchUpPeriodSecs=20)


def drill(members, fault, runs, jobs):
    primary = primary_of(members)
    with Probe(lambda: jobs.enqueue_many([Task()] * 2), pause=0.1) as probe:
        eventually(lambda: len(probe.acknowledged) > 20, PATIENCE)
        began = time.monotonic()
        fault(primary)
        ended = time.monotonic()
        seconds = eventually(lambda: probe.first_served(ended, runs.first_end), PATIENCE) - began
        if primary.process.poll() is not None:
            primary.start()
    ids, lost = probe.acknowledged, probe.lost(jobs)
    unfinished = [each for each in ids if each not in lost and jobs.wait(each, PATIENCE).state != "succeeded"]
    repeated = sum(len(runs.ends[job_id]) > 1 for job_id in ids)
    return len(ids), len(lost) + len(unfinished), len(runs.overlaps), repeated, probe.refused, f"{seconds:.1f}"


def main(rounds):
    runs, failed = Runs(), False
    print("| failover | acknowledged | lost | ran twice at once | repeated | calls refused | s until a new job ran |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with replica_set() as members, ExitStack() as stack:
        primary_of(members)
        url = f"mongodb://{','.join(each.address for each in members)}/app?replicaSet=set"
        with closing(JobKit(url=url, store_timeout=PATIENCE)) as first:
            first.jobs.count()  # building the indexes takes long under emulation
        producer, *workers = (
            stack.enter_context(closing(JobKit(url=url, handlers=[handler_for(Task, runs.handle)]))) for _ in range(3)
        )
        for kit in workers:
            stack.enter_context(kit.worker())
        for name, fault in [("planned", step_down), ("unplanned", Member.kill)] * rounds:
            figures = drill(members, fault, runs, producer.jobs)
            print(f"| {name} | {' | '.join(map(str, figures))} |", flush=True)
            failed |= any(figures[1:3])
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.mongo_failover", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    logging.getLogger("jobkit").setLevel(logging.CRITICAL)
    sys.exit(main(parser.parse_args().rounds))
