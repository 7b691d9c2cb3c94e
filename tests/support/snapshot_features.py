"""A store that uses what format 2 added. Recorded stores hold these names, so none may change."""

from dataclasses import dataclass

from pydantic import SecretStr

from jobkit_core import Abort, Concurrency, Debounce, InOrder, Rate, Recurring, job
from tests.support.kits import handler_for

A_CENTURY = 100 * 365 * 24 * 3600
LATER = Debounce("index", wait=A_CENTURY)


@dataclass(frozen=True)
class Flow:
    name: str


@dataclass(frozen=True)
class Page:
    name: str


@job(limits=[InOrder(key=lambda job: job.name.split()[0], name="hooks")])
@dataclass(frozen=True)
class Hook:
    name: str


@job(limits=[Concurrency(2, key=lambda job: job.name, name="exports"), Rate(5, per=60, name="api")])
@dataclass(frozen=True)
class Export:
    name: str


def handlers(ran):
    """`ran` gets the name of each step and job that runs."""

    def token(name) -> SecretStr:
        ran.append(name)
        return SecretStr("whole \U0001f600")

    def flow(job, ctx):
        secret = ctx.steps.run("token", token, job.name).get_secret_value()
        if job.name == "asleep":
            return secret, ctx.steps.sleep("nap", A_CENTURY)
        if job.name == "calling":
            return secret, ctx.steps.call("pages", [Page("one"), Page("two")], queue="children")
        return secret, [ctx.steps.receive(topic, timeout=A_CENTURY) for topic in ("read", "awaited", "unread")]

    def note(job, ctx):
        ran.append(job.name)
        if job.name == "a 1" and ctx.attempt == 1:
            raise Abort("It holds its line.")
        return job.name

    return [handler_for(Flow, flow), *(handler_for(record, note) for record in (Page, Hook, Export))]


def fill(kit):
    jobs, acme = kit.jobs, kit.jobs.for_tenant("acme")
    jobs.pause_queue("children")
    jobs.set_limit("exports", 0, key="blocked")
    *_, receiving = acme.enqueue_many([Flow("asleep"), Flow("calling"), Flow("receiving")])
    acme.send(receiving, "read", 1)
    acme.send(receiving, "unread", 3, idempotency_key="once")
    jobs.enqueue_many([Hook("a 1"), Hook("a 2"), Hook("a 3"), Export("blocked")])
    kit.drain(raise_errors=False)
    jobs.enqueue(Page("replaced"), debounce=LATER)
    jobs.enqueue(Page("debounced"), debounce=LATER)
    own = {"timeout": 90, "retries": 1, "expires": A_CENTURY, "unique_key": "held", "unique_until": "finished"}
    jobs.enqueue(Page("keyed"), queue="children", **own)
    acme.add_recurring(Recurring("friday", Page("tick"), cron="0 3 13 * 5", days="both", expires=60, headers={"a": 1}))
    acme.pause_recurring("friday")
