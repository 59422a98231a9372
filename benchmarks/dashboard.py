"""The dashboard on a generated year of nightlies: 10 stacks of 500 cells, 1.8 million records.

python benchmarks/dashboard.py [--nights 365] [--keep DIR]

It needs 2 GB of disk, Playwright and a chromium on PATH.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from dashboard_data import write_night
from playwright.sync_api import sync_playwright

STACKS, CASES = 10, 100
PAGES = {
    "index.html": "table.stacks time[title]",
    "matrix.html": "#matrix tbody a",
    "compare.html": "#sides table",
    "cases/attention_mask_3.html": "#chart canvas",
}


def build(results: Path, scratch: Path) -> str:
    """Wall time, CPU time and peak memory, each with the worker processes."""
    command = [sys.executable, "-m", "torchrepro", "dashboard", f"--results={results}"]
    variables = {**os.environ, "TORCHREPRO_CACHE": str(scratch / "cache")}
    before, started, peak = _cpu_of_children(), time.perf_counter(), 0
    child = psutil.Popen(command, cwd=scratch, env=variables, stdout=subprocess.DEVNULL)
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [child, *child.children()]))
        time.sleep(0.1)
    assert child.returncode == 0
    wall, cpu = time.perf_counter() - started, _cpu_of_children() - before
    return f"{wall:5.1f} s wall  {cpu:5.1f} s CPU  {peak / 2**20:4.0f} MiB"


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def parsing_alone(results: Path) -> float:
    """The CPU time of `json.loads` over every line, from one file in twenty."""
    paths = sorted(results.glob("*.jsonl"))
    started = time.process_time()
    for path in paths[::20]:
        for line in path.read_text().splitlines():
            json.loads(line)
    return (time.process_time() - started) * len(paths) / len(paths[::20])


def open_pages(site: Path) -> None:
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for name, ready in PAGES.items():
            times = []
            for _ in range(3):
                page = browser.new_page()
                page.goto((site / name).as_uri())
                assert page.query_selector(ready)
                painted = (
                    "new Promise(done => requestAnimationFrame(() => done(performance.now())))"
                )
                times.append(page.evaluate(painted) / 1000)
                page.close()
            print(f"{name:28} drawn in {sorted(times)[1]:.2f} s (median of 3)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--keep", type=Path, help="keep the generated year here, or reuse it")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        results = (given.keep or scratch / "results").absolute()
        results.mkdir(exist_ok=True)
        shutil.rmtree(results / "tonight", ignore_errors=True)
        if not any(results.iterdir()):
            for night in range(given.nights):
                write_night(results, night, given.nights, STACKS, CASES)
        runs = list(results.iterdir())
        size = sum(path.stat().st_size for path in runs)
        print(f"{len(runs):,} runs, {len(runs) * CASES * 5:,} records, {size / 2**30:.2f} GiB")
        print(f"json.loads of every line                    {parsing_alone(results):5.1f} s CPU")
        print(f"first build                   {build(results, scratch)}")
        (results / "tonight").mkdir()
        write_night(results / "tonight", given.nights, given.nights, STACKS, CASES)
        print(f"one more night                {build(results, scratch)}")
        open_pages(scratch / "site")


if __name__ == "__main__":
    main()
