"""What queues with Celery's API share: `@app.task` declares a task, and `delay` enqueues it on Redis."""

import uvloop
from redis import Redis

from benchmarks.contestants.contestant import Contestant


class CeleryStyle(Contestant):
    new_loop = staticmethod(uvloop.new_event_loop)

    def new_app(self):
        raise NotImplementedError

    def declare(self, ran):
        self.app = self.new_app()

        @self.app.task(name="noop")
        def noop(number, text):
            ran(number)

        self.noop = noop

    def connect(self, stack):
        self.declare(ran=None)
        self.redis = stack.enter_context(Redis.from_url(self.url))

    def enqueue(self, number, text):
        self.noop.delay(number, text)
