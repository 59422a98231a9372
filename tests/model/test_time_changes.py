"""Both clocks, and the statistics of times that were taken in turn."""

import json
import math
import random

import pytest

from support import cell, run
from torchrepro.features.bisect import questions
from torchrepro.features.bisect.results import VersionResult
from torchrepro.model.changes import paired_times, time_changes
from torchrepro.model.errors import Exit
from torchrepro.model.running.controls import against_control
from torchrepro.model.summaries import comparison_report
from torchrepro.model.summaries.comparison import ChangeKind, compare
from torchrepro.shared.messages.case_info import ControlInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Timing


def timing(wall, disturbed=False, **kernels):
    total = sum(kernels.values()) or None
    return Timing(wall, None, (wall,) * 5, 1, None, disturbed, total, (), kernels)


def on_gpu(wall, **rest):
    return cell(mode="cuda-native", timing=timing(wall, **rest))


OLD = on_gpu(0.01, gemm=0.002, relu=0.001)


@pytest.mark.parametrize(
    ("new", "kind", "remark"),
    [
        (
            on_gpu(0.01, gemm=0.002, relu=0.002),
            ChangeKind.SLOWER,
            "kernel time; wall time showed no change; most of all relu",
        ),
        (
            on_gpu(0.02, gemm=0.002, relu=0.001),
            ChangeKind.SLOWER,
            "wall time; kernel time showed no change",
        ),
        (
            on_gpu(0.02, fft=0.009, relu=0.001),
            ChangeKind.SLOWER,
            "wall time; kernel time 3 ms to 10 ms; most of all fft",
        ),
        (
            on_gpu(0.005, gemm=0.003, relu=0.001),
            ChangeKind.SLOWER,
            "kernel time; wall time 10 ms to 5 ms; most of all gemm",
        ),
        (
            on_gpu(0.01, gemm=0.001, relu=0.001),
            ChangeKind.FASTER,
            "kernel time; wall time showed no change; most of all gemm",
        ),
        (
            on_gpu(0.05, disturbed=True, gemm=0.004, relu=0.001),
            ChangeKind.SLOWER,
            "kernel time; most of all gemm",
        ),
    ],
)
def test_a_change_names_its_clock_and_its_kernel(new, kind, remark):
    found = compare(run(OLD), run(new))
    assert [(each.kind, each.remark) for each in found.changes] == [(kind, remark)]
    assert remark in comparison_report.for_terminal(found)


def test_a_record_without_kernel_times_compares_by_wall_time():
    found = compare(run(on_gpu(0.005)), run(OLD))
    assert [(each.ratio, each.kernel) for each in found.of(ChangeKind.SLOWER)] == [(2, None)]
    assert "only one run has kernel times" in found.remarks[0]
    assert compare(run(on_gpu(0.01)), run(OLD)).failing_on_slower().move.status is Exit.OK


def test_a_few_microseconds_of_a_kernel_are_no_change():
    assert not compare(run(on_gpu(1e-4, add=2e-6)), run(on_gpu(1e-4, add=4e-6))).changes


def test_a_kernel_that_only_entered_the_list_is_not_blamed():
    common = dict.fromkeys("abcd", 2.0)
    old, new = timing(1, **common, e=1.0), timing(1, **common | {"a": 2.5}, f=1.1)
    assert time_changes.moved_kernel(old, new) == "a"


def test_a_controls_note_agrees_with_its_figures():
    mine, twin = cell(timing=Timing(6.09e-6)), cell(timing=Timing(3.25e-6))
    (note,) = against_control(mine, twin, ControlInfo("twin", 1.5, "time")).notes
    assert note.startswith("step time is 1.9x that of twin: 6.09 us against 3.25 us, limit 15 us")


@pytest.mark.parametrize(("seconds", "outcome"), [(0.009, Outcome.SLOW), (0.007, Outcome.PASS)])
def test_a_control_limits_the_kernels_too(seconds, outcome):
    mine = on_gpu(0.012, disturbed=True, fft=seconds, relu=0.001)
    judged = against_control(mine, OLD, ControlInfo("twin", 3, "time"))
    assert judged.outcome is outcome
    assert ("3.3x" in str(judged.message) and "fft" in judged.message) is outcome.failed


def test_bisect_follows_kernels_that_the_wall_clock_hides():
    new = VersionResult("new", cells=(on_gpu(0.01, gemm=0.005, relu=0.001),))
    (seen,) = questions.judged(VersionResult("old", cells=(OLD,)), new, 1.5).cells
    assert seen.outcome is Outcome.SLOW
    assert seen.message.endswith("wall time 1.00x, kernel time 2.00x, most of all gemm")


@pytest.mark.parametrize(
    ("risk", "freedom", "expected"),
    [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.01, 5, 4.032), (0.001, 10, 4.587), (0.05, 23, 2.069)],
)
def test_students_t_is_that_of_the_tables(risk, freedom, expected):
    assert paired_times.t_quantile(risk, freedom) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("count", [3, 8, 27])
def test_a_95_percent_interval_holds_the_truth_that_often(count):
    draw = random.Random(count)
    trials = ([(1, draw.lognormvariate(0, 0.1)) for _ in range(count)] for _ in range(1000))
    ranges = [paired_times.trimmed_mean(each).interval(0.05) for each in trials]
    assert 930 <= sum(low <= 1 <= high for low, high in ranges) <= 975


def sampled_until_settled(draw, ratio, scatter, cells=50):
    """One process in twenty is twice as slow throughout."""
    pairs = []
    for count in paired_times.LOOKS:
        while len(pairs) < count:
            noise = [draw.lognormvariate(0, scatter) * (1 + (draw.random() < 0.05)) for _ in "ab"]
            pairs.append((timing(noise[0]), timing(noise[1] * ratio)))
        if (found := paired_times.weigh(pairs, cells)).is_settled:
            break
    return found


def test_many_cells_raise_no_alarm_and_a_planted_one_is_found():
    draw = random.Random(0)
    assert not any(sampled_until_settled(draw, 1, 0.08).readings[0].moved for _ in range(200))
    assert sum(sampled_until_settled(draw, 1.25, 0.05).readings[0].moved for _ in range(50)) >= 47


def test_a_change_under_the_least_effect_does_not_count():
    found = paired_times.weigh([(timing(1, k=1), timing(1.05, k=1.05))] * 8, 1)
    assert [each.moved for each in found.readings] == [False, True]


@pytest.mark.parametrize(
    ("pairs", "verdict", "status"),
    [
        ([(timing(1), timing(each)) for each in (0.99, 1, 1.01)], "same", Exit.OK),
        ([(timing(1), timing(each)) for each in (0.8, 1, 1.4)], "in doubt", Exit.UNKNOWN),
        ([(timing(1), timing(1, disturbed=True))] * 5, "in doubt", Exit.UNKNOWN),
        ([(timing(1), timing(e)) for e in (1.5, 1.51, 1.5, 9, 1.49)], "in doubt", Exit.UNKNOWN),
        ([(timing(1), timing(each)) for each in (9, *[1.49, 1.5] * 3)], "slower", Exit.FAILED),
    ],
)
def test_the_gate_passes_only_where_a_slowdown_was_ruled_out(pairs, verdict, status):
    old, new = (cell(timing=paired_times.merged(pairs, side)) for side in (0, 1))
    found = compare(run(old), run(new), {old.id: paired_times.weigh(pairs, 1)})
    (row,) = json.loads(json.dumps(comparison_report.for_json(found)))["ratios"]
    assert (row["verdict"], found.failing_on_slower().move.status) == (verdict, status)
    assert math.isclose(row["ratio"], row["new_s"] / row["old_s"])
    for report in (comparison_report.for_terminal, comparison_report.for_markdown):
        assert "{:.2f} to {:.2f}".format(*row["interval"]) in report(found)
