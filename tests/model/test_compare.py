import dataclasses
import json
import random
import statistics

import pytest

from support import STACK, cell, run, step_case
from torchrepro.model.cells.records import Expected
from torchrepro.model.errors import Exit
from torchrepro.model.summaries import comparison_report
from torchrepro.model.summaries.comparison import ChangeKind, compare
from torchrepro.shared.messages.progress import Timing

ERROR = {"outcome": "error", "signature": "A"}


def timing(seconds, noise=0.02, draw=None, count=15, **rest):
    draw = draw or random.Random(0)
    samples = tuple(seconds * (1 + abs(draw.gauss(0, noise))) for _ in range(count))
    return Timing(statistics.median(samples), samples_s=samples, **rest)


@pytest.mark.parametrize(
    ("old", "new", "kinds", "status"),
    [
        ({}, {}, [], 0),
        (ERROR, ERROR, [], 0),
        ({}, ERROR, [ChangeKind.NEW_FAILURE], 1),
        ({}, {**ERROR, "expected": Expected.KNOWN}, [ChangeKind.NEW_FAILURE], 1),
        (None, ERROR, [ChangeKind.NEW_FAILURE], 1),
        (None, {}, [ChangeKind.ADDED], 0),
        (ERROR, {**ERROR, "signature": "B"}, [ChangeKind.CHANGED], 1),
        (ERROR, {}, [ChangeKind.FIXED], 0),
        (ERROR, {"outcome": "skip"}, [ChangeKind.LOST], 1),
        ({}, None, [ChangeKind.LOST], 1),
        ({}, {"outcome": "inconclusive"}, [ChangeKind.LOST], 1),
        ({}, {"checked": False}, [ChangeKind.LOST], 1),
        (
            {"backend": ("flash",)},
            {**ERROR, "backend": ("cudnn",)},
            [ChangeKind.NEW_FAILURE, ChangeKind.BACKEND],
            1,
        ),
        ({"timing": timing(1)}, {"timing": timing(1.25)}, [ChangeKind.SLOWER], 0),
        ({"timing": timing(1.25)}, {"timing": timing(1)}, [ChangeKind.FASTER], 0),
        ({"timing": timing(1, 0.8)}, {"timing": timing(1.25, 0.8)}, [], 0),
        ({"timing": timing(0.1, count=1)}, {"timing": timing(0.2, count=1)}, [], 0),
        (
            {"timing": timing(1, first_s=1)},
            {"timing": timing(1, first_s=90)},
            [ChangeKind.FIRST_STEP],
            0,
        ),
        (
            {"timing": timing(1, peak_bytes=0)},
            {"timing": timing(1, peak_bytes=1 << 30)},
            [ChangeKind.MEMORY],
            0,
        ),
    ],
)
def test_each_kind_of_change(old, new, kinds, status):
    runs = [run(cell("steady"), *([] if each is None else [cell(**each)])) for each in (old, new)]
    comparison = compare(*runs)
    assert [change.kind for change in comparison.changes] == kinds
    assert comparison.move.status == status
    assert (comparison.failing_on_slower().move.status == 1) is (
        status == 1 or ChangeKind.SLOWER in kinds
    )


def test_runs_with_nothing_in_common_say_nothing():
    assert compare(run(cell(outcome="skip")), run(cell())).move.status is Exit.UNKNOWN


@pytest.mark.parametrize(
    ("stack", "changes", "why"),
    [
        ({"cpu": "EPYC"}, {}, "hardware differs"),
        ({}, {"source_hash": "b"}, "case changed"),
        ({}, {"timing": timing(5, disturbed=True)}, "wait for cores"),
    ],
)
def test_timings_that_cannot_be_compared_say_why(stack, changes, why):
    new = run(cell(**{"timing": timing(5), **changes}), stack=dataclasses.replace(STACK, **stack))
    comparison = compare(run(cell(timing=timing(1))), new)
    assert not comparison.changes
    assert why in comparison.remarks[0]


@pytest.mark.parametrize(("scatter", "planted"), [(0.01, 1.25), (0.08, 2.5)])
def test_scatter_between_processes_is_no_slowdown_but_a_planted_one_is(scatter, planted):
    draw = random.Random(1)

    def suite(first):
        times = [first, *(draw.lognormvariate(0, scatter) for _ in range(99))]
        return run(*(cell(f"c{i}", timing=timing(t, draw=draw)) for i, t in enumerate(times)))

    for _ in range(10):
        assert [each.case for each in compare(suite(1), suite(planted)).of(ChangeKind.SLOWER)] == [
            "c0"
        ]


@pytest.mark.parametrize("scattered", ["best samples", "medians"])
def test_scatter_in_either_measure_raises_the_threshold(scattered):
    def suite(first, seed):
        draw = random.Random(seed)
        pairs = [(first, first)] + [
            (draw.uniform(0.5, 1), 1) if scattered == "best samples" else (1, draw.uniform(1, 2))
            for _ in range(20)
        ]
        return run(
            *(
                cell(f"c{i}", timing=Timing(median, samples_s=(best, *[median] * 9)))
                for i, (best, median) in enumerate(pairs)
            )
        )

    assert not compare(suite(1, 0), suite(1.25, 1)).of(ChangeKind.SLOWER)
    assert [each.case for each in compare(suite(1, 0), suite(2.5, 1)).of(ChangeKind.SLOWER)] == [
        "c0"
    ]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            run(cell("steady"), finished=False),
            run(cell("steady"), cell(**ERROR, expected=Expected.KNOWN)),
            "1 could not be compared",
        ),
        (run(cell(), finished=False), run(cell(), finished=False), "the new run was cut short"),
        (
            run(cell()),
            run(cell(outcome="wrong", signature="y has NaN"), judge=2),
            "the judge's version changed from 1 to 2",
        ),
    ],
)
def test_a_move_is_safe_only_on_evidence(old, new, said):
    comparison = compare(old, new)
    shown = comparison_report.for_terminal(comparison)
    assert comparison.move.status is Exit.UNKNOWN
    assert said in shown and "Not known to be safe" in shown and "Nothing broke" not in shown


def once(seconds, first_s=None):
    return Timing(seconds, first_s, samples_s=(seconds,))


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (once(4, 4), once(8, 8), Exit.FAILED),
        (once(4, 4), once(8, 4), Exit.FAILED),
        (timing(2.5), once(5, 5), Exit.FAILED),
        (once(4, 4), once(4.1, 4.3), Exit.OK),
        (once(4, 4), once(4.7, 4.1), Exit.OK),
        (once(0.4), once(0.4), Exit.UNKNOWN),
        (timing(1), timing(1, disturbed=True), Exit.UNKNOWN),
        (timing(1), None, Exit.UNKNOWN),
        (None, None, Exit.UNKNOWN),
    ],
)
def test_the_gate_on_time_passes_only_what_it_compared(old, new, status):
    comparison = compare(*(run(cell(timing=each), cell("script")) for each in (old, new)))
    assert (comparison.move.status, comparison.failing_on_slower().move.status) == (Exit.OK, status)
    shown = comparison_report.for_terminal(comparison.failing_on_slower())
    assert ("Nothing broke" in shown) is (status is Exit.OK)


def test_hostile_text_stays_text():
    hostile = cell(outcome="error", signature="a | `b` <img src=x> @all\n# \x1b[2J")
    comparison = compare(run(cell()), run(hostile))
    row = next(r for r in comparison_report.for_markdown(comparison).splitlines() if "img" in r)
    assert row.endswith("| `` error: a \\| `b` <img src=x> @all # \\x1b[2J `` |")
    assert "\x1b" not in comparison_report.for_terminal(comparison)


def test_the_command_compares_two_real_runs(project):
    project.case(step_case("if os.path.exists('upgraded'): y = -y"))
    for name in ("before", "upgraded"):
        project.write(name, "")
        project.cli("run", ".", "--mode", "cpu-native", "--no-timing")
    result = project.cli("compare", "latest~1", "latest")
    assert result.status == 1
    assert "planted[reported-cpu-native]  pass -> wrong: y off by 1e0" in result.out
    back = project.cli("compare", "latest", "latest~1", "--json")
    assert (back.status, json.loads(back.out)["fixes"][0]["case"]) == (0, "planted")
