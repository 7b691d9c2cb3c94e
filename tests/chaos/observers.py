"""A signal receiver and a filter that fail now and then, and are slow while a file exists."""

import os
import random
import time

from jobkit_core import Filter
from tests.chaos.workload import MeantToFail

SLOW_FILE = "observers-are-slow"  # in the run's folder, which is each process's working directory


def observe(*_, **__):
    if os.path.exists(SLOW_FILE):
        time.sleep(0.1)
    if random.random() < 0.01:
        raise MeantToFail


class Observer(Filter):
    def on_state_changed(self, event):
        observe()
