"""A worker process's line to its supervisor."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Queue

from jobkit_core.supervisor.messages import Rescue, Stop
from jobkit_core.supervisor.vitals import PULSE_INTERVAL, Vitals


class Link:
    """Its thread also beats the pulse, which stops while native code holds the interpreter lock."""

    def __init__(self, pipe: Connection, vitals: Vitals, rescues: list[Rescue]) -> None:
        self._pipe = pipe
        self.vitals = vitals
        # Not a SimpleQueue: on Python 3.11, a signal near the end of its timeout can make `get` wait for ever.
        self.rescues: Queue[Rescue] = Queue()
        for rescue in rescues:
            self.rescues.put(rescue)
        self.stopping = self.hurry = False
        threading.Thread(target=self._listen, name="jobkit-supervisor", daemon=True).start()

    def tell(self, report: object) -> None:
        with suppress(OSError):  # the supervisor is gone, which `_listen` deals with
            self._pipe.send(report)

    def stop(self) -> None:
        """A signal never hurries: one that is sent to every process arrives here and as an order too."""
        self.stopping = True

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.vitals.beat()
                match self._pipe.recv() if self._pipe.poll(PULSE_INTERVAL) else None:
                    case Stop(hurry):
                        self.stopping, self.hurry = True, self.hurry or hurry
                    case Rescue() as rescue:
                        self.rescues.put(rescue)
        self.stopping = self.hurry = True
