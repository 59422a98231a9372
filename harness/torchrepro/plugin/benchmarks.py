"""Handing a cell's timings to pytest-benchmark, which turns itself off under xdist."""

from __future__ import annotations

from types import SimpleNamespace

import pytest

from torchrepro.model.records import Cell
from torchrepro.protocol import Outcome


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
