"""The fault run's workflows, which have every kind of step, and its jobs under `InOrder`."""

import os
import time
from dataclasses import dataclass

from sqlalchemy.orm import Session

from jobkit_core import ChildFailed, Handler, InOrder, ReceiveTimeout, job
from jobkit_core.concurrency.threads import run_now
from tests.chaos.workload import Work, app_engine, effects, note, noted
from tests.support.workflows import Awaited

CHILDREN = 3
MESSAGES = 2
TOPIC = "numbers"
FLOWS = ("Flow", "AsyncFlow")
WITHOUT = os.environ.get("WITHOUT", "").replace(",", " ").split()  # the safeguards that this run removes


@job(limits=[] if "order" in WITHOUT else [InOrder(key=lambda job: job.line, on_failure="continue")])
@dataclass(frozen=True)
class Ordered(Work):
    line: str = ""


@dataclass(frozen=True)
class Child(Work):
    caller: str = ""
    index: int = 0

    def run(self, ctx):
        note("child", self.caller, self.index, ctx.id)


@dataclass(frozen=True)
class Flow(Work):
    transacts: bool = False


@dataclass(frozen=True)
class AsyncFlow(Flow):
    pass


async def flow(job, ctx, steps, claim):
    """A step's function returns the claim that it ran under, so a replay shows whose result was stored."""

    def work(name):
        note("step-ran", ctx.id, name, claim)
        time.sleep(job.seconds)
        return claim

    def write(session):
        session.execute(effects.insert().values(job_id=ctx.id, claim=claim))
        return work("effect")

    async def taken(name, step):
        try:
            value = await step
        except (ChildFailed, ReceiveTimeout) as error:
            value = type(error).__name__
        note("step-gave", ctx.id, name, claim, str(value).replace(" ", ""))

    await taken("first", steps.run("first", work, "first"))
    await taken("nap", steps.sleep("nap", 0.1))
    if job.transacts:
        note("transacts", ctx.id)
        with Session(app_engine()) as session:
            await taken("effect", steps.transaction("effect", session, write, session))
    children = [Child(failures=index % 2, caller=ctx.id, index=index) for index in range(CHILDREN)]
    await taken("children", steps.call("children", children))
    for index in range(MESSAGES):
        await taken(f"message-{index}", steps.receive(f"message-{index}", int, topic=TOPIC))
    await taken("extra", steps.receive("extra", int, topic=TOPIC, timeout=0.1))  # only a doubled message comes here
    await taken("last", steps.run("last", work, "last"))


class FlowHandler(Handler[Flow]):
    def handle(self, job, ctx):
        with noted(job, ctx) as claim:
            run_now(flow(job, ctx, Awaited(ctx.steps), claim))
        return claim


class AsyncFlowHandler(Handler[AsyncFlow]):
    async def handle(self, job, ctx):
        with noted(job, ctx) as claim:
            await flow(job, ctx, ctx.async_steps, claim)
        return claim


def send(jobs, job_id, number, session=None):
    """The key makes it safe to send again after an error."""
    return jobs.send(job_id, TOPIC, number, idempotency_key=number, session=session)
