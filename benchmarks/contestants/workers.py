"""A contestant's worker processes."""

import asyncio
import gc
import inspect
import multiprocessing
from contextlib import suppress

import psutil

from benchmarks.contestants.tally import Tally

_STARTS_WITHIN = 120
_STOPS_WITHIN = 5


def run_to_end(result, new_loop):
    if not inspect.iscoroutine(result):
        return result
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(result)


def _work(kind, url, mode, tally_path, imported):
    contestant, tally = kind(url, mode), Tally(tally_path)
    gc.collect()  # or the collection that the imports made due would fall into a short drain
    imported.wait(_STARTS_WITHIN)
    run_to_end(contestant.work(tally.ran), contestant.new_loop)


class Workers:
    """They begin together, once all have done their imports. Only "spawn" gives a true figure for memory."""

    def __init__(self, contestant, tally, count=1, start_method="spawn", url=None):
        context = multiprocessing.get_context(start_method)
        self._imported = context.Barrier(count + 1)
        arguments = (type(contestant), url or contestant.url, contestant.mode, tally.path, self._imported)
        self._processes = [context.Process(target=_work, args=arguments, daemon=True) for _ in range(count)]
        self._stopping = False
        self.peak_mb = 0

    def __enter__(self):
        for process in self._processes:
            process.start()
        self._watched = [psutil.Process(process.pid) for process in self._processes]
        self._imported.wait(_STARTS_WITHIN)
        return self

    def watch(self):
        """Samples their memory, and raises if one has ended unasked."""
        if not self._stopping and not all(process.is_alive() for process in self._processes):
            raise RuntimeError("A worker ended early.")
        with suppress(psutil.Error):
            self.peak_mb = max(self.peak_mb, *(each.memory_info().rss / 2**20 for each in self._watched))

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self._watched)

    def stop(self):
        if not self._stopping:
            self._stopping = True
            for process in self._processes:
                process.terminate()

    def __exit__(self, *exc_info):
        self.stop()
        for process in self._processes:
            process.join(_STOPS_WITHIN)
            process.kill()
            process.join()
