"""mayu: a sync task on one thread, a prefetch of 512, and stored results."""

import mayu
from mayu.worker import WorkerRunner

from benchmarks.contestants.celery_style import CeleryStyle


class Queue(CeleryStyle):
    def new_app(self):
        return mayu.App(self.url, result_ttl=86_400)

    def work(self, ran):
        self.declare(ran)
        WorkerRunner(self.app, threads=1, prefetch_multiplier=512, gpu_monitor="off").run()

    def unfinished(self):
        return self.app.client.queue_stats("default")["stream"]

    def succeeded(self):
        return len(self.redis.keys("mayu:result:*"))
