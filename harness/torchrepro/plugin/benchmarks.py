"""Handing a cell's timings to pytest-benchmark, which turns itself off under xdist."""

from __future__ import annotations

from types import SimpleNamespace

import pytest

from torchrepro.model.cells.records import Cell
from torchrepro.shared.messages.outcomes import Outcome

_ADDED = pytest.StashKey[set[str]]()
_ASKS_FOR_TABLE = ("compare", "only", "histogram", "verbose")
_SHAPES_TABLE = tuple(f"--benchmark-{name}" for name in ("columns", "sort", "group-by", "name"))


def is_timed(config: pytest.Config) -> bool:
    """As in pytest-benchmark, `--benchmark-enable` and `--benchmark-only` have the last word."""
    skips = _option(config, "skip") and not _option(config, "only")
    is_disabled = _option(config, "disable") and not _option(config, "enable")
    return not (skips or is_disabled or config.option.repro_no_timing)


def hide_unless_asked(config: pytest.Config) -> None:
    """Take the cells out of pytest-benchmark's table. A project's own benchmarks stay in it."""
    session = getattr(config, "_benchmarksession", None)
    # A project's settings may shape the table for every run, so only typed options count.
    is_typed = any(str(each).startswith(_SHAPES_TABLE) for each in config.invocation_params.args)
    if session is None or is_typed or any(_option(config, name) for name in _ASKS_FOR_TABLE):
        return
    ours = config.stash.get(_ADDED, set())
    session.groups = [
        (name, kept)
        for name, rows in session.groups or ()
        if (kept := [row for row in rows if row["fullname"] not in ours])
    ]


def _option(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"benchmark_{name}", False))


def add(config: pytest.Config, nodeid: str, cell: Cell) -> None:
    session = getattr(config, "_benchmarksession", None)
    timing = cell.timing
    if session is None or timing is None or cell.outcome not in (Outcome.PASS, Outcome.SLOW):
        return
    from pytest_benchmark.stats import Metadata

    fixture = SimpleNamespace(
        name=cell.label,
        fullname=nodeid,
        group=cell.case,
        param=f"{cell.variant}-{cell.mode}",
        params={"variant": cell.variant, "mode": cell.mode},
        extra_info={
            "first_s": timing.first_s,
            "peak_bytes": timing.peak_bytes,
            "backend": list(cell.backend),
        },
        cprofile_stats=None,
        has_error=False,
    )
    options = {"timer": "perf_counter", "warmup": True, "disable_gc": False}
    benchmark = Metadata(fixture, timing.calls_per_sample, options)
    for sample in timing.samples_s:
        benchmark.update(sample * timing.calls_per_sample)
    session.benchmarks.append(benchmark)
    config.stash.setdefault(_ADDED, set()).add(nodeid)
