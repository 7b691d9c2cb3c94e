"""Measures JobKit, saves the figures, and prints them as Markdown. Progress goes to standard error."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from benchmarks import manual
from benchmarks.entrants import ROOT
from benchmarks.parts import capacity, deployment, interfaces, peers
from benchmarks.results import Results
from benchmarks.servers import TITLES, USUAL_STORES

PARTS = {"peers": peers, "deployment": deployment, "capacity": capacity, "interfaces": interfaces}


class Options(argparse.Namespace):
    def scaled(self, size):
        return max(min(size, 10), round(size * self.scale))

    def seconds(self, seconds):
        """Waits shrink only at small scales, as they are short already."""
        return seconds * max(0.05, min(1, self.scale * 5))


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; all by default")
    add("--stores", nargs="+", choices=list(TITLES), default=USUAL_STORES)
    add("--runs", type=int, help="5 for the peers and 1 for the other parts by default")
    add("--cases", default="", metavar="REGEX", help="only the cases whose name, as progress shows it, matches")
    add("--scale", type=float, default=1, help="multiplies every size; each scale has its own saved results")
    add("--peers-python", default=ROOT / ".venv-peers/bin/python", help="has benchmarks/peers.txt installed")
    add("--no-peers", dest="peers_python", action="store_const", const=None, help="JobKit alone, and no chart")
    add("--results", type=Path, default=ROOT / ".bench", help="the folder of saved results")
    add("--saved", action="store_true", help="measure nothing, and use the saved results")
    add("--write", nargs="?", type=Path, const=ROOT / "docs", metavar="DOCS", help="update the manual's figures")
    options = parser.parse_args(namespace=Options())
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    if options.peers_python and not Path(options.peers_python).exists() and (options.write or not options.saved):
        parser.error(f"{options.peers_python} is missing: run `make bench`, or pass --no-peers")
    return options


def measure(name, results, options):
    began, runs = time.monotonic(), options.runs or PARTS[name].RUNS
    for run in range(runs):  # interleaved, so that a slow minute hits everyone
        print(f"{name}, run {run + 1} of {runs}", file=sys.stderr)
        PARTS[name].measure(results, options)
    print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes", file=sys.stderr)


def main():
    options, failures, tables = parse(), [], {}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is not compiled again at each start
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    scale = "" if options.scale == 1 else f"\n\nEvery size was multiplied by {options.scale:g}."
    for name in options.parts or PARTS:
        results = Results(name, options)
        if not options.saved:
            measure(name, results, options)
        for title, text in PARTS[name].report(results).items():
            if text:
                tables[title] = text + scale
                print(f"\n## {title}\n\n{tables[title]}", flush=True)
        if results.sittings() > 1:
            print(f"\nThe figures of {name} come from {results.sittings()} runs of this command.")
        failures += results.failures(only_new=not options.saved)
    if options.write:
        manual.write(tables, options)
    if failures:
        sys.exit("\n".join(["\nThese cases failed:", *failures]))


main()
