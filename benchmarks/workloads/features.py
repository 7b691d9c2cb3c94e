"""The features that change how jobs run."""

import logging
import os
import time

from benchmarks.contestants.harness import CALLERS, time_calls
from benchmarks.contestants.with_jobkit import Noop, Queue
from jobkit_core import Concurrency, Handler, InOrder, JobKit, Rate


class Function(Queue):
    def make_kit(self, ran):
        kit = JobKit(url=self.url)

        @kit.task
        def noop(number: int, text: str) -> None:
            ran(number)

        self.noop = noop
        return kit

    def enqueue_many(self, jobs):
        self.jobs.enqueue_many([self.noop.job(*each) for each in jobs])


class Waiting(Queue):
    """As one that does I/O, its handler lets the worker's other threads run."""

    def make_kit(self, ran):
        def wait(number):
            time.sleep(0.001)
            ran(number)

        return super().make_kit(wait)


class OneTenant(Queue):
    """Each tenant has an equal backlog."""

    tenants = 1

    async def fill(self, jobs, text_of):
        tenants = min(jobs, self.tenants)

        def fill_one(tenant):
            records = [Noop(number, text_of(number)) for number in range(tenant, jobs, tenants)]
            return self.async_jobs.for_tenant(f"tenant-{tenant}").enqueue_many(records)

        _, rate = await time_calls(fill_one, calls=tenants, callers=CALLERS)
        return rate * jobs / tenants


class TenTenants(OneTenant):
    tenants = 10


class ManyTenants(OneTenant):
    tenants = 10_000


class UniqueKeys(Queue):
    async def fill(self, jobs, text_of):
        def enqueue(number):
            return self.async_jobs.enqueue(Noop(number, text_of(number)), unique_key=f"user-{number}")

        _, rate = await time_calls(enqueue, calls=jobs, callers=CALLERS)
        return rate


class ConcurrencyLimited(Queue):
    def make_kit(self, ran):
        return super().make_kit(ran, defaults={"limits": [Concurrency(2, key=lambda job: job.number % 100)]})


class RateLimited(Queue):
    def make_kit(self, ran):
        return super().make_kit(ran, defaults={"limits": [Rate(1_000_000, per=1)]})


class Ordered(Queue):
    def make_kit(self, ran):
        return super().make_kit(ran, defaults={"limits": [InOrder(key=lambda job: job.number % 1000)]})


class Chain(Queue):
    enqueue_many = last = None

    def enqueue(self, number, text):
        self.last = self.jobs.enqueue(Noop(number, text), after=self.last)


class Storm(Queue):
    """Every job fails, and succeeds at its retry. Each failure's traceback is formatted for a log, as in an app."""

    parts = 2

    def make_kit(self, ran):
        class Failing(Handler[Noop]):
            def handle(self, job, ctx):
                ran(2 * job.number + ctx.attempt - 1)
                if ctx.attempt == 1:
                    raise ConnectionError(f"The mail server refused job {job.number}.")

        return JobKit(handlers=[Failing], url=self.url, defaults={"retry_delays": [0.1]})

    def work(self, ran):
        logging.basicConfig(filename=os.devnull)
        super().work(ran)
