"""What the dashboard concludes from a folder of results."""

import pytest

from dashboard_support import Results, both, failing, timed
from support import STACK, cell
from torchrepro.features.dashboard.history import overview
from torchrepro.features.dashboard.history.states import CellState, StackVerdict
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Absence, Expected
from torchrepro.model.changes.nights import ChangedCell, JobStatus
from torchrepro.services.history import archive

KEY = CellId("conv", "reported", "cpu-native")
SUITE = [each for number in range(10) for each in both(f"case{number}")]


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path)


def stacks(results, bundled=()):
    found = overview.assemble(archive.read([results.folder]), bundled)
    return {each.name: each for each in found.stacks}


def story(results):
    changes = stacks(results)["main"].events
    return [(each.at, each.kind.value) for each in changes if each.cell == KEY]


@pytest.mark.parametrize(
    ("cells", "state", "verdict"),
    [
        (both(), CellState.PASS, StackVerdict.AS_EXPECTED),
        (failing(), CellState.NEW, StackVerdict.FAILING),
        (failing(known=True), CellState.KNOWN, StackVerdict.AS_EXPECTED),
        (both(outcome="wrong", expected=Expected.CHANGED), CellState.NEW, StackVerdict.FAILING),
        (both(expected=Expected.FIXED), CellState.FIXED, StackVerdict.AS_EXPECTED),
        (both(checked=False), CellState.UNCHECKED, StackVerdict.INCOMPLETE),
        (
            both(outcome="skip", message="needs torchvision"),
            CellState.SKIPPED,
            StackVerdict.INCOMPLETE,
        ),
        (both(outcome="inconclusive"), CellState.INCONCLUSIVE, StackVerdict.INCOMPLETE),
        (failing() + both(), CellState.NEW, StackVerdict.FAILING),
    ],
)
def test_each_result_has_its_state(results, cells, state, verdict):
    results.run(cells)
    main = stacks(results)["main"]
    assert (main.of(KEY).state, main.verdict) == (state, verdict)


def test_a_stack_on_which_little_ran_is_incomplete(results):
    results.run(SUITE, env="whole")
    results.run(both("case0"), env="one-case")
    results.run(SUITE[::2], env="one-mode")
    results.run(SUITE, env="cut", finished=False)
    results.run(SUITE, env="gpu-unused", stack=STACK)
    results.run(env="empty")
    found = {name: (each.verdict, *each.doubts) for name, each in stacks(results).items()}
    assert found == {
        "whole": (StackVerdict.AS_EXPECTED,),
        "one-case": (StackVerdict.INCOMPLETE, "only 1 of 10 cases were tried"),
        "one-mode": (StackVerdict.INCOMPLETE, "10 of 20 cells were not run"),
        "cut": (StackVerdict.INCOMPLETE, "the last run was cut short"),
        "gpu-unused": (StackVerdict.INCOMPLETE, "no cell ran on its device"),
        "empty": (StackVerdict.INCOMPLETE, "only 0 of 10 cases were tried"),
    }


def test_a_lone_run_is_measured_by_the_bundled_suite_and_a_nightly_by_its_own(results):
    results.run(both(), env="lone")
    results.run(both(), env="nightly", report={})
    found = stacks(results, bundled=["conv", "lstm", "norm"])
    assert found["lone"].doubts == ["only 1 of 3 cases were tried"]
    assert found["nightly"].headline == "As expected on 1 case"


def test_a_cpu_stack_is_not_blamed_for_cuda_cells(results):
    skips = both("cuda_only", "skip", absence=Absence.OTHER_DEVICE)
    results.run(both(), skips, [cell(mode="cuda-native", outcome="skip", absence=Absence.NO_GPU)])
    main = stacks(results)["main"]
    assert (main.verdict, main.counts) == (StackVerdict.AS_EXPECTED, {CellState.PASS: 2})


def test_a_later_run_of_one_case_hides_no_failure(results):
    results.run(SUITE, failing())
    results.run(both("case0"))
    assert stacks(results)["main"].verdict is StackVerdict.FAILING


def test_results_do_not_carry_over_to_new_versions(results):
    results.run(SUITE, both())
    results.run(both("case0"), torch="2.12.0")
    main = stacks(results)["main"]
    assert (main.of(KEY).state, main.verdict) == (CellState.NOT_RUN, StackVerdict.INCOMPLETE)


def test_skips_leave_a_stack_incomplete_unless_its_torch_is_too_old_for_them(results):
    for name, absence in (("old", Absence.OLD_TORCH), ("bare", None)):
        results.run(both("a"), *(both(each, "skip", absence=absence) for each in "bc"), env=name)
    assert {name: each.doubts for name, each in stacks(results).items()} == {
        "old": [],
        "bare": ["only 2 of 6 cells ran and were checked"],
    }


def test_leaving_a_failure_out_or_unchecked_does_not_fix_it(results):
    for name, later, torch in (("out", [], "3"), ("unchecked", both(checked=False), "2")):
        results.run(SUITE, both(outcome="wrong"), env=name, torch="2")
        results.run(SUITE, later, env=name, torch=torch)
    assert {name: each.doubts for name, each in stacks(results).items()} == {
        "out": ["2 cells failed on earlier versions and did not run since"],
        "unchecked": ["2 cells no longer ran, or went unchecked"],
    }


def test_a_case_that_the_nightly_dropped_fades_out_after_a_week(results):
    results.run(SUITE, failing(), report={})
    seen = []
    for _ in range(8):
        results.run(SUITE, report={})
        seen.append(stacks(results)["main"].verdict)
    assert seen == [StackVerdict.FAILING] * 7 + [StackVerdict.AS_EXPECTED]


def test_changes_are_told_across_runs_that_lack_the_cell(results):
    skipped = both(outcome="skip", message="needs more memory")
    for cells in (both(), [], failing(), failing(), failing(signature="other"), both(), skipped):
        results.run(SUITE, cells)
    assert story(results) == [
        (2, "broke"),
        (4, "fails differently"),
        (5, "fixed"),
        (6, "lost coverage"),
    ]
    main = stacks(results)["main"]
    assert [each.undone for each in main.events if each.cell == KEY] == [True, True, False, False]
    assert main.doubts == ["2 cells no longer ran, or went unchecked"]


def test_a_failure_that_passed_a_rerun_is_flaky_and_never_fixed(results):
    results.run(both(), report={})
    results.run(failing()[:1], both()[1:], report={"findings": (ChangedCell(*KEY, None, 3, 1),)})
    assert stacks(results)["main"].verdict is StackVerdict.FLAKY
    results.run(both(), report={})
    assert story(results) == [(1, "flaky")]
    assert stacks(results)["main"].of(KEY).state is CellState.FLAKY


@pytest.mark.parametrize(
    ("torch", "state"), [("2.11.0+cu130", CellState.FLAKY), ("3", CellState.FIXED)]
)
def test_a_failure_that_comes_and_goes_is_flaky_unless_a_version_explains_it(results, torch, state):
    results.run(both())
    results.run(failing())
    results.run(both(), torch=torch)
    assert stacks(results)["main"].of(KEY).state is state


@pytest.mark.parametrize(
    ("later", "parts", "told"),
    [
        ([timed(2.0)], {}, [(5, "slow once")]),
        ([timed(2.0)], {"torch": "3"}, [(5, "slower")]),
        ([timed(2.0)] * 2, {}, [(5, "slower")]),
        ([timed(2.0), timed(1.0)], {}, []),
        ([timed(0.5)] * 4, {}, [(5, "faster")]),
        ([timed(2.0, source_hash="edited")] * 4, {}, []),
        ([timed(2.0, threads=1)] * 4, {}, []),
        ([timed(2.0)] * 4, {"cpu": "another"}, []),
        ([timed(2.0, disturbed=True)] * 4, {}, []),
    ],
)
def test_slowdowns(results, later, parts, told):
    for cells in [timed(1.0)] * 5:
        results.run(cells, stack=STACK)
    for cells in later:
        results.run(cells, stack=STACK, **parts)
    assert story(results) == told


def test_a_failed_build_shows_on_its_stack_until_a_later_one_works(results):
    results.run(both(), report={})
    results.job(JobStatus.UNBUILT)
    results.job(JobStatus.UNBUILT, env="never")
    results.job(JobStatus.STARTED, env="killed")
    assert {name: each.verdict for name, each in stacks(results).items()} == {
        "main": StackVerdict.UNBUILT,
        "never": StackVerdict.UNBUILT,
        "killed": StackVerdict.INCOMPLETE,
    }
    results.run(both(), report={})
    results.run(both(), env="never", report={})
    assert [each.verdict for each in stacks(results).values()][1:] == [StackVerdict.AS_EXPECTED] * 2


def test_machines_merge_by_copying_and_a_second_copy_counts_once(results):
    path = results.run(both())
    results.run(failing(), cpu="EPYC")
    (results.folder / "node").mkdir()
    (results.folder / "node" / path.name).write_bytes(path.read_bytes()[:-200])
    found = overview.assemble(archive.read([results.folder])).stacks
    assert [(each.hardware, len(each.history.runs), each.verdict) for each in found] == [
        ("Xeon (AVX2)", 1, StackVerdict.AS_EXPECTED),
        ("EPYC (AVX2)", 1, StackVerdict.FAILING),
    ]
