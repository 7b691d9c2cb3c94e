"""Celery: the solo pool, late acknowledgements, a large prefetch, and no results, gossip or heartbeats."""

from celery import Celery

from benchmarks.contestants.celery_style import CeleryStyle


class Queue(CeleryStyle):
    def new_app(self):
        app = Celery(broker=self.url)
        app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=1000)
        return app

    def work(self, ran):
        self.declare(ran)
        without = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        self.app.worker_main(["--quiet", "worker", "--pool=solo", "--loglevel=ERROR", *without])

    def unfinished(self):
        return self.redis.llen("celery") + self.redis.hlen("unacked")
