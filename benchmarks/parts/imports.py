"""How long a new process takes to import JobKit, and to set it up."""

import statistics
import subprocess
import sys
from functools import partial

from benchmarks.contestants.harness import milliseconds_of
from benchmarks.tables import cell, table

# `JobKit(app)` loads svcs and the store's libraries, which the import leaves out.
WITH_A_TASK = """
from flask import Flask
from jobkit_flask import JobKit

@JobKit(Flask("app")).task
def greet(name: str): ...
"""
WHOLE_APP = "a Flask app with one task on SQLite"
STARTS = {
    "`jobkit --help`": ["-m", "jobkit_core", "--help"],
    **{
        f"`{line}`": ["-c", line]
        for line in [
            "from jobkit_core import JobKit",
            "import flask",
            "from jobkit_flask import JobKit",
            "import fastapi",
            "from jobkit_fastapi import JobKit",
        ]
    },
    WHOLE_APP: ["-c", WITH_A_TASK],
}
OVER_FLASK = "JobKit, on top of Flask"


def time_starts(rounds):
    def start(words):
        return milliseconds_of(partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True), 1)

    runs = [{name: start(words) for name, words in STARTS.items()} for _ in range(rounds)]
    times = {name: statistics.median(run[name] for run in runs) for name in STARTS}
    return {**times, OVER_FLASK: times["`from jobkit_flask import JobKit`"] - times["`import flask`"]}


def measure(results, options):
    results.measure(["imports"], time_starts, max(1, round(options.seconds(5))), once=True)


def report(results):
    return table(["a new process", "ms"], [[name, cell(results, ["imports"], name)] for name in [*STARTS, OVER_FLASK]])
