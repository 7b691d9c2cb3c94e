"""The long fault run. It exits with 1 if any promise was broken. Set SLOWDOWN=5 for an emulated server."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.reports import report_broken
from tests.chaos.run import fault_run
from tests.chaos.safeguards import SAFEGUARDS
from tests.chaos.servers import SERVERS, empty_store
from tests.chaos.workload import SLOWDOWN

LARGEST_SMALL_DISK = 2**30


def small_disk(text):
    folder = Path(text)
    if not folder.is_mount() or shutil.disk_usage(folder).total > LARGEST_SMALL_DISK:
        raise argparse.ArgumentTypeError("the run fills it, so give the mount point of a spare 1 GB or less")
    return folder


def safeguards(text):
    if unknown := set(text.split(",")) - {"", *SAFEGUARDS}:
        raise argparse.ArgumentTypeError(f"there is no {unknown.pop()!r}: choose from {', '.join(SAFEGUARDS)}")
    return text


def median_and_longest(seconds):
    return f"{statistics.median(seconds):.1f}, {max(seconds):.1f}" if seconds else "none"


parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--stores", nargs="+", choices=list(SERVERS), default=[name for name in SERVERS if name != "mongo"])
parser.add_argument("--jobs", type=int, default=500_000)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--pause", type=float, default=SLOWDOWN, help="mean seconds between faults")
parser.add_argument("--only", nargs="+", metavar="NAME", help="faults and drills, by their names in the source")
parser.add_argument(
    "--without",
    type=safeguards,
    default="",
    help=f"safeguards to remove, with commas, to see the checks fail: {', '.join(SAFEGUARDS)}",
)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--small-disk", type=small_disk, help="a file system to keep SQLite on, and to fill for real")
parser.add_argument(
    "--open-transaction",
    action="store_true",
    help="keep one PostgreSQL transaction open throughout, and so restart no server",
)
options = vars(parser.parse_args())
stores = options.pop("stores")
variant = ""
for option, store in (("small_disk", "sqlite"), ("open_transaction", "postgres")):
    if options[option]:
        variant = f" `--{option.replace('_', '-')}`"
        if stores != [store]:
            parser.error(f"{variant.strip(' `')} needs --stores {store}")

print(
    "| run | jobs | faults | lost | broken promises | attempts repeated | failed for five crashes "
    "| s to run again: median, longest | of those, s with a worker up | peak MB | minutes |"
)
print("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
failed = False
for store in stores:
    folder, began = Path(tempfile.mkdtemp(prefix="jobkit-chaos-")), time.monotonic()
    with empty_store(store, options["small_disk"]) as (url, server):
        verdict = fault_run(url, server, folder, patience=60 * SLOWDOWN, **options)
    print(
        f"| {store}{variant} | {verdict.accepted:,} | {verdict.faults.total()} | {len(verdict.broken.get('lost', ()))} "
        f"| {sum(map(len, verdict.broken.values()))} | {verdict.repeats:,} | {verdict.crashed_out} "
        f"| {median_and_longest([each.seconds for each in verdict.recoveries])} "
        f"| {median_and_longest([each.served for each in verdict.recoveries])} "
        f"| {verdict.peak_memory >> 20} | {(time.monotonic() - began) / 60:.0f} |",
        flush=True,
    )
    failed |= report_broken(store, folder, verdict)
sys.exit(failed)
