"""Breaks the mechanisms that keep JobKit's promises, to show that the fault run's checks can fail."""

from itertools import cycle

from jobkit_core import StoreUnavailable
from jobkit_core.execution.attempt import Attempt
from jobkit_core.execution.step_sessions import StepTransaction
from jobkit_core.execution.waits import Waits
from jobkit_core.maintenance.rescuer import Rescuer
from jobkit_core.model import transitions
from jobkit_core.steps.children import Children
from jobkit_core.steps.journal import Journal, StoredSteps
from jobkit_core.steps.messages import Message, Messages
from jobkit_core.workflows import waits
from jobkit_core.workflows.settling import Workflows


def fencing():
    end = Attempt.end
    Attempt.end = lambda self, job: (
        transitions.conclude(job, self.started_at, self.ending)
        if type(self.ending) is transitions.Outcome
        else end(self, job)
    )


def rescue():
    Rescuer.rescue_dead_workers = lambda *_: None


def settling():
    Workflows.settle = Workflows.settle_leftovers = lambda *_: None


def order():
    """It is removed where its job is declared."""


def replay():
    Journal.steps_of = lambda *_: StoredSteps()


def joint_commit():
    """A `transaction` commits its effects without its step."""

    def commit(transaction, step, session):
        transaction._owned.commit_now(session)
        transaction._is_open = False
        return True

    StepTransaction._commit = commit


def child_ids():
    """A `call` does not note its children's ids before it inserts them."""
    Waits._note_open_call = lambda *_: None
    lose_replies_to_inserts_of_children()


def lose_replies_to_inserts_of_children():
    """The run's own faults seldom hit that moment. JobKit must survive this by itself."""
    insert, is_lost = Children.insert, cycle([True, False])

    def insert_and_fail(*arguments):
        insert(*arguments)
        if next(is_lost):
            raise StoreUnavailable("The reply was lost.")

    Children.insert = insert_and_fail


def message_keys():
    """A message that is sent again with its idempotency key is stored again."""
    entry = Message.entry
    Message.entry = lambda message: entry(message._replace(key=message.key + message.id))


def read_marks():
    """A message stays unread after a `receive` has taken it."""
    receive = Waits.receive

    def receive_and_keep(self, *arguments, **keywords):
        self._log.stored.read_messages.clear()
        self._store.forget = lambda *_: None
        return receive(self, *arguments, **keywords)

    Waits.receive = receive_and_keep


def early_messages():
    """A message is lost unless its job is already waiting for it."""
    deliver = Messages._deliver

    def deliver_if_awaited(self, message):
        is_awaited = any(waits.topic_of(job) == message.topic for job in self.store.get([message.job_id]))
        return deliver(self, message) if is_awaited else None

    Messages._deliver = deliver_if_awaited


def wakeups():
    """A message is stored, but does not wake its job."""
    Workflows.wake_receiver = lambda *_: None


SAFEGUARDS = {
    each.__name__: each
    for each in (
        fencing,
        rescue,
        settling,
        order,
        replay,
        joint_commit,
        child_ids,
        message_keys,
        read_marks,
        early_messages,
        wakeups,
    )
}


def remove(names):
    """Call it in each process of the run."""
    for name in names:
        SAFEGUARDS[name]()
