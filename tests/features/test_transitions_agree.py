"""One table of transitions, and the same answer from `compare`, `nightly` and the site."""

import random
import statistics
from collections import defaultdict
from typing import NamedTuple

import pytest

from dashboard_support import Results
from support import cell, run
from torchrepro.features.nightly import baseline
from torchrepro.model.cells.records import Expected
from torchrepro.model.changes.nights import JobReport, JobStatus, exit_status
from torchrepro.model.errors import Exit
from torchrepro.model.summaries.comparison import ChangeKind, compare
from torchrepro.services.history import store
from torchrepro.shared.messages.outcomes import Fault, FaultKind
from torchrepro.shared.messages.progress import Timing


def wrong(signature, **rest):
    return {"outcome": "wrong", "signature": signature, **rest}


def eight_outputs(last):
    faults = [Fault(f"y{number}", FaultKind.OFF, -1) for number in range(7)]
    return {**AND_MORE, "faults": (*faults, Fault("y7", *last))}


def takes(seconds, **rest):
    samples = tuple(seconds * each for each in (0.98, 0.99, 1, 1.01, 1.02))
    return {"timing": Timing(seconds, samples_s=samples, disturbed=rest.pop("busy", False)), **rest}


def takes_long(seconds):
    return {"timing": Timing(seconds, first_s=seconds, samples_s=(seconds,))}


def known(failure):
    return {**failure, "expected": Expected.KNOWN}


PASS = {}
UNCHECKED = {"checked": False}
SKIP = {"outcome": "skip", "message": "needs torch 2.5 or newer"}
INCONCLUSIVE = {"outcome": "inconclusive", "message": "ImportError: helper"}
ERROR = {"outcome": "error", "signature": "RuntimeError: A"}
OTHER_ERROR = {"outcome": "error", "signature": "RuntimeError: B"}
CRASH = {"outcome": "crash", "signature": "SIGSEGV"}
WRONG = wrong("y off by 1e-3")
AND_MORE = wrong("; ".join(f"y{number} off by 1e-1" for number in range(6)) + " and more")

ONE_JUDGE = {
    "pass_stays": (PASS, PASS, "same"),
    "pass_to_wrong": (PASS, WRONG, "new failure"),
    "pass_to_error": (PASS, ERROR, "new failure"),
    "pass_to_crash": (PASS, CRASH, "new failure"),
    "pass_to_timeout": (PASS, {"outcome": "timeout", "signature": "no end"}, "new failure"),
    "pass_to_known": (PASS, known(ERROR), "new failure"),
    "pass_to_skip": (PASS, SKIP, "lost"),
    "pass_to_inconclusive": (PASS, INCONCLUSIVE, "lost"),
    "pass_to_unchecked": (PASS, UNCHECKED, "lost"),
    "unchecked_stays": (UNCHECKED, UNCHECKED, "same"),
    "unchecked_to_pass": (UNCHECKED, PASS, "same"),
    "unchecked_to_wrong": (UNCHECKED, WRONG, "new failure"),
    "error_stays": (ERROR, ERROR, "same"),
    "error_is_accepted": (ERROR, known(ERROR), "same"),
    "error_to_another": (ERROR, OTHER_ERROR, "changed"),
    "error_to_crash": (ERROR, CRASH, "changed"),
    "error_to_pass": (ERROR, PASS, "fixed"),
    "error_to_unchecked": (ERROR, UNCHECKED, "fixed"),
    "error_to_skip": (ERROR, SKIP, "lost"),
    "known_stays": (known(ERROR), known(ERROR), "same"),
    "known_to_another_known": (known(ERROR), known(OTHER_ERROR), "changed"),
    "known_to_pass": (known(ERROR), {"expected": Expected.FIXED}, "fixed"),
    "wrong_stays": (WRONG, WRONG, "same"),
    "wrong_grows": (WRONG, wrong("y off by 1e2 or more"), "changed"),
    "wrong_to_nan": (WRONG, wrong("y has NaN"), "changed"),
    "wrong_spreads": (WRONG, wrong("y off by 1e-3; grad_x off by 1e-3"), "changed"),
    "wrong_in_another_order": (
        wrong("a differs; b differs"),
        wrong("b differs; a differs"),
        "same",
    ),
    "wrong_to_unchecked": (WRONG, UNCHECKED, "lost"),
    "partly_checked_wrong_to_unchecked": ({**WRONG, **UNCHECKED}, UNCHECKED, "lost"),
    "eighth_output_to_nan": (
        eight_outputs((FaultKind.OFF, -1)),
        eight_outputs((FaultKind.NAN,)),
        "changed",
    ),
    "unnamed_outputs_stay": (AND_MORE, AND_MORE, "same"),
    "skip_stays": (SKIP, SKIP, "same"),
    "skip_to_pass": (SKIP, PASS, "added"),
    "skip_to_wrong": (SKIP, WRONG, "new failure"),
    "skip_to_known": (SKIP, known(WRONG), "new failure"),
    "inconclusive_to_error": (INCONCLUSIVE, ERROR, "new failure"),
    "absent_to_pass": (None, PASS, "added"),
    "absent_to_error": (None, ERROR, "new failure"),
    "absent_to_known": (None, known(ERROR), "undecided"),
    "inconclusive_stays": (INCONCLUSIVE, INCONCLUSIVE, "undecided"),
    "pass_vanishes": (PASS, None, "lost"),
    "known_vanishes": (known(ERROR), None, "lost"),
    "long_step_slows": (takes_long(4), takes_long(5), "slower"),
    "long_step_stays": (takes_long(4), takes_long(4.2), "same"),
    "twice_as_slow": (takes(1), takes(2), "slower"),
    "a_fifth_slower": (takes(1), takes(1.2), "slower"),
    "a_tenth_slower": (takes(1), takes(1.1), "same"),
    "twice_as_fast": (takes(2), takes(1), "faster"),
    "slower_after_an_edit": (takes(1), takes(2, source_hash="edited"), "same"),
    "slower_on_one_thread": (takes(1), takes(2, threads=1), "same"),
    "slower_on_a_busy_machine": (takes(1), takes(2, busy=True), "same"),
}

ACROSS_JUDGES = {
    "judge_pass_stays": (PASS, PASS, "same"),
    "judge_wrong_stays": (WRONG, WRONG, "same"),
    "judge_pass_to_wrong": (PASS, WRONG, "rejudged"),
    "judge_wrong_to_pass": (WRONG, PASS, "rejudged"),
    "judge_pass_to_unchecked": (PASS, UNCHECKED, "rejudged"),
    "judge_wrong_grows": (WRONG, wrong("y off by 1e0"), "rejudged"),
    "judge_wrong_spreads": (WRONG, wrong("y off by 1e-3; z has NaN"), "rejudged"),
    "judge_names_more_outputs": (AND_MORE, eight_outputs((FaultKind.OFF, -1)), "rejudged"),
    "judge_pass_to_error": (PASS, ERROR, "new failure"),
    "judge_wrong_to_crash": (WRONG, CRASH, "changed"),
    "judge_error_to_pass": (ERROR, PASS, "fixed"),
    "judge_pass_to_skip": (PASS, SKIP, "lost"),
}
"""In these the new side has the second version of the judge."""
TABLE = ONE_JUDGE | ACROSS_JUDGES
BY_JUDGE = {1: ONE_JUDGE, 2: ACROSS_JUDGES}


class Answer(NamedTuple):
    """One answer in the words of each front."""

    compare: ChangeKind | None
    status: Exit
    history: tuple[str, ...]
    page: tuple[str, ...]


ANSWERS = {
    "same": Answer(None, Exit.OK, ("",), ("", "still passes", "still fails")),
    "new failure": Answer(
        ChangeKind.NEW_FAILURE, Exit.FAILED, ("broke", "failed at first run"), ("broke",)
    ),
    "changed": Answer(ChangeKind.CHANGED, Exit.FAILED, ("fails differently",), ("changed",)),
    "lost": Answer(ChangeKind.LOST, Exit.FAILED, ("lost coverage",), ("lost",)),
    "fixed": Answer(ChangeKind.FIXED, Exit.OK, ("fixed",), ("fixed",)),
    "rejudged": Answer(ChangeKind.REJUDGED, Exit.UNKNOWN, ("judged differently",), ("rejudged",)),
    "undecided": Answer(ChangeKind.UNDECIDED, Exit.UNKNOWN, ("",), ("undecided",)),
    "added": Answer(ChangeKind.ADDED, Exit.OK, ("",), ("added",)),
    "slower": Answer(ChangeKind.SLOWER, Exit.OK, ("slower",), ("slower",)),
    "faster": Answer(ChangeKind.FASTER, Exit.OK, ("faster",), ("faster",)),
}
ROWS = pytest.mark.parametrize("name", TABLE)
OLD, NEW = 0, 1


def judge(name):
    return 2 if name in ACROSS_JUDGES else 1


def cells(side, names):
    rows = [(name, TABLE[name][side]) for name in names]
    return [cell("steady"), *(cell(name, **row) for name, row in rows if row is not None)]


@ROWS
def test_compare(name):
    answer = ANSWERS[TABLE[name][2]]
    found = compare(run(*cells(OLD, [name])), run(*cells(NEW, [name]), judge=judge(name)))
    assert [each.kind for each in found.changes] == ([answer.compare] if answer.compare else [])
    assert found.move.status is answer.status


@ROWS
def test_nightly(name, tmp_path):
    _, new, answer = TABLE[name]
    results = Results(tmp_path)
    results.run(cells(OLD, [name]), report={})
    tonight = store.read_run(results.run(cells(NEW, [name]), judge=judge(name)))
    blank = JobReport("id", "", "main", "here", JobStatus.DONE)
    report = baseline.compared(blank, baseline.read(results.folder, tonight), tonight)
    listed = [each.case for each in report.findings + report.known]
    assert listed == ([name] if answer in ("new failure", "changed") else [])
    assert (report.fixed, report.slower) == (answer == "fixed", answer == "slower")
    assert bool(report.doubt) is (answer in ("lost", "rejudged") or new is INCONCLUSIVE)
    assert [each.case for each in report.rejudged] == ([name] if answer == "rejudged" else [])
    assert bool(report.remark) is (name in ACROSS_JUDGES)
    if listed:  # A failure that an expectation covers is listed, and leaves the night green.
        assert exit_status([report]) is (Exit.OK if new == known(new) else Exit.FAILED)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Three nights on each side, which is how long a small step in time must last."""
    results = Results(tmp_path_factory.mktemp("history"))
    for side in (OLD, OLD, OLD, NEW, NEW, NEW):
        for version, rows in BY_JUDGE.items():
            how = {"env": f"judge-{version}", "judge": version if side == NEW else 1}
            results.run(cells(side, rows), torch=f"2.{side}", report={}, **how)
    results.build()
    found = defaultdict(list)
    for row in results.data("changes"):
        if int(row["run"].removeprefix("run-")) >= 6:
            found[row["case"]].append(row["change"])
    return found


@ROWS
def test_the_sites_history(name, history):
    assert ", ".join(history[name]) in ANSWERS[TABLE[name][2]].history


def groups_on_the_page(browser, folder, old, new, judge=1):
    results = Results(folder)
    results.run(old, env="old", torch="2.0")
    results.run(new, env="new", torch="2.1", judge=judge)
    results.build()
    page = browser.new_page()
    page.goto(f"{results.out.as_uri()}/compare.html")
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    found = defaultdict(list)
    for section in page.locator("details").all():
        section.locator("table").wait_for()
        for case in section.locator("tbody th").evaluate_all(
            "a => a.map(th => th.firstChild.data)"
        ):
            found[case].append(section.get_attribute("data-group"))
    assert ("The judge's version changed" in page.inner_text("#summary")) is (judge != 1)
    page.close()
    return found


@pytest.fixture(scope="module")
def groups(browser, tmp_path_factory):
    found = defaultdict(list)
    for version, rows in BY_JUDGE.items():
        sides = cells(OLD, rows), cells(NEW, rows)
        found |= groups_on_the_page(browser, tmp_path_factory.mktemp("page"), *sides, version)
    return found


@ROWS
def test_the_compare_page(name, groups):
    assert groups["steady"] == ["still passes"]
    assert ", ".join(groups[name]) in ANSWERS[TABLE[name][2]].page


def test_the_page_finds_the_same_slowdowns_among_noisy_timings(browser, tmp_path):
    draw = random.Random(0)

    def noisy(number, level):
        noise = draw.choice([0.02, 0.1, 0.8])
        samples = tuple(level * (1 + abs(draw.gauss(0, noise))) for _ in range(draw.randint(2, 12)))
        return cell(f"c{number}", timing=Timing(statistics.median(samples), samples_s=samples))

    old = [noisy(number, 1) for number in range(120)]
    new = [noisy(number, 1 if number % 3 else draw.uniform(0.4, 2.5)) for number in range(120)]
    found, comparison = (
        groups_on_the_page(browser, tmp_path, old, new),
        compare(run(*old), run(*new)),
    )
    for kind in (ChangeKind.SLOWER, ChangeKind.FASTER):
        expected = {each.case for each in comparison.of(kind)}
        assert expected and {case for case in found if kind.value in found[case]} == expected


def on_gpu(name, wall, **kernels):
    timing = Timing(wall, samples_s=(wall,) * 3, device_s=sum(kernels.values()), kernels_s=kernels)
    return cell(name, mode="cuda-native", timing=timing)


KERNELS_OLD = [on_gpu(name, 0.01, gemm=0.002, relu=2e-6) for name in ("hidden", "both", "less")]
KERNELS_NEW = [
    on_gpu("hidden", 0.01, gemm=0.002, relu=0.001),
    on_gpu("both", 0.005, gemm=0.004, relu=2e-6),
    on_gpu("less", 0.01, gemm=0.001, relu=2e-6),
]


def test_the_page_weighs_both_clocks_as_compare_does(browser, tmp_path):
    changes = compare(run(*KERNELS_OLD), run(*KERNELS_NEW)).changes
    expected = {"hidden": ["slower"], "both": ["slower"], "less": ["faster"]}
    assert {each.case: [each.kind.value] for each in changes} == expected
    assert groups_on_the_page(browser, tmp_path, KERNELS_OLD, KERNELS_NEW) == expected


def test_the_sites_history_names_the_clock_and_the_kernel(tmp_path):
    results = Results(tmp_path)
    for each in [KERNELS_OLD] * 3 + [KERNELS_NEW] * 3:
        results.run(each)
    results.build()
    found = {row["case"]: row for row in results.data("changes")}
    for change in compare(run(*KERNELS_OLD), run(*KERNELS_NEW)).changes:
        assert found[change.case]["change"] == change.kind.value
        assert change.remark in found[change.case]["detail"] and change.kernel in change.remark
