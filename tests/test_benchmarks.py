"""The benchmarks' JobKit cases still run, at a size too small to time, and their figures reach the manual."""

import json
import shutil
import subprocess
import sys
from argparse import Namespace

import pytest

from benchmarks import manual, standings, tables, targets
from benchmarks.contestants.tally import new_tally
from benchmarks.results import Results
from tests.support.processes import ROOT
from tests.support.servers import NotInstalled, RedisServer


def bench(folder, *arguments):
    tiny = ["--scale=0.00001", "--runs=1", f"--results={folder}"]
    command = [sys.executable, "-m", "benchmarks", *arguments, *tiny]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def results_of(folder, cases):
    results = Results(Namespace(results=folder, scale=1, cases="", runs=None, list=False))
    for name, figures in cases.items():
        results.measure([name], dict, figures)
    return results


def test_the_parts_run_and_their_figures_reach_the_manual(tmp_path):
    skip_without_redis()
    peers = "peers / sqlite / latency|steps / sqlite / (many.*async|one of 10)"
    cases = (
        f"{peers}|(workloads|mixed|million|waiting) / sqlite|interfaces / sqlite / sync / 50 B|2 threads|redis / lone"
    )
    done = bench(tmp_path, "--no-peers", "--cases", cases)
    assert done.returncode == 0, done.stderr

    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    assert bench(tmp_path, "--saved", f"--write={tmp_path}").stdout == done.stdout
    page = (tmp_path / "performance.md").read_text()
    wanted = [each.title for each in targets.TARGETS if each.case != ("costs", "idle")]
    assert [title for title in wanted if f"| {title} |" not in page] == []
    assert "Every size was multiplied by 1e-05." in page


def test_a_failed_case_fails_the_command_and_the_others_are_kept(tmp_path):
    done = bench(tmp_path, "peers", "--stores=sqlite", "--cases=enqueue")  # Huey is not installed
    assert done.returncode == 1
    assert "These cases failed:\npeers / sqlite / enqueue / Huey sync" in done.stderr
    assert "| one caller enqueueing | **failed** |" in done.stdout
    (saved,) = tmp_path.iterdir()
    assert json.loads(saved.read_text())["peers / sqlite / enqueue / JobKit sync"]["runs"][0]["one"] > 0


def test_a_later_command_replaces_only_its_own_cases(tmp_path):
    results_of(tmp_path, {"kept": {"rate": 1}, "again": {"rate": 2}})
    results = results_of(tmp_path, {"again": {"rate": 4}})
    assert [results.median([name], "rate") for name in ("kept", "again")] == [1, 4]


@pytest.mark.parametrize(("runs", "shown"), [([90, 100, 130], "100 ±20%"), ([0, 0, 1], "0")])
def test_a_median_shows_its_spread_unless_it_is_zero(tmp_path, runs, shown):
    results = results_of(tmp_path, {})
    for wait in runs:
        results.measure(["case"], dict, {"wait": wait})
    assert tables.cell(results, ["case"], "wait", spread=True) == shown


def test_the_lead_is_over_the_best_peer_and_a_loss_is_listed(tmp_path):
    cases = {
        "peers / redis / drain / JobKit sync": {"drain": 150},
        "peers / redis / drain / mayu sync": {"drain": 100},
        "peers / redis / drain / Celery sync": {"drain": 10},
        "peers / redis / latency / JobKit sync": {"latency": 2},
        "peers / redis / latency / mayu sync": {"latency": 3},
        "peers / redis / latency / Celery sync": {"latency": 1},
    }
    results = results_of(tmp_path, cases)
    assert standings.leads(results).splitlines()[2:] == [
        "| drain, sync handler | 150/s, 1.50x mayu |",
        "| latency p50 | 2 ms, 0.50x Celery, **missed** 1x |",
    ]
    assert standings.losses(results) == "- Redis, latency p50: Celery, with 1 ms to JobKit's 2 ms."


def test_the_manual_keeps_no_figure_that_the_results_lack(tmp_path):
    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    manual.write(results_of(tmp_path, {"million / redis": {"rare name": 201}}), tmp_path)
    assert "≤ 200 ms | 201 ms **missed** |" in (tmp_path / "performance.md").read_text()
    manual.write(results_of(tmp_path / "none", {}), tmp_path)
    assert "201 ms" not in (tmp_path / "performance.md").read_text()


@pytest.mark.parametrize("ran", [[0], [0, 1, 1]])
def test_a_job_that_is_missed_or_repeated_fails_its_case(ran):
    with new_tally(2) as tally:
        for number in ran:
            tally.ran(number)
        with pytest.raises(RuntimeError, match="1 of 2 jobs did not run exactly once"):
            tally.check()


def skip_without_redis():
    try:
        RedisServer().command()
    except NotInstalled as missing:
        pytest.skip(str(missing))
