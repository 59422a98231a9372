"""Advisories from made-up histories. In a history, each sign is the result on one release."""

import dataclasses
import json

import pytest

from support import SAMPLES, cell, run
from torchrepro.model.advisories import deriving, file_format, questions, report, weighing
from torchrepro.model.cells.records import Expected
from torchrepro.model.errors import UserError
from torchrepro.model.known.expectations import Expectation, unweighed
from torchrepro.model.summaries import closing
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo
from torchrepro.shared.messages.stacks import Stack

CASE = CaseInfo(
    "conv", "/cases/conv/case_conv.py", "now", (VariantInfo(),), workaround="Use float32."
)
RESULTS = {
    ".": {},
    "?": {"checked": False},
    "_": {"outcome": "skip"},
    "!": {"outcome": "inconclusive"},
    "X": {"outcome": "wrong", "signature": "y has NaN", "matches_report": True},
    "B": {"outcome": "wrong", "signature": "y has NaN; z off by 1e0", "matches_report": True},
    "E": {"outcome": "error", "signature": "RuntimeError: no kernel", "matches_report": True},
    "O": {"outcome": "error", "signature": "TypeError: other"},
}
CUDNN = "cuda-cudnn-default"


def stack(torch, on="AVX2", cudnn=None):
    return Stack(torch, cudnn=cudnn, gpu=on, cpu="Xeon", cpu_isa=on)


def one_run(result, on, mode="cpu-native", source="now", **header):
    fields = RESULTS[result] if isinstance(result, str) else result
    return run(cell(mode=mode, source_hash=source, **fields), stack=on, **header)


def history(signs, on="AVX2", **how):
    """The first sign is for torch 2.1.0, and so on. A space is a release that has no run."""
    numbered = [(minor, sign) for minor, sign in enumerate(signs, 1) if sign != " "]
    return [one_run(sign, stack(f"2.{minor}.0", on), **how) for minor, sign in numbered]


def derived(runs):
    """They pass through their file, so every test here holds of what is stored too."""
    found = deriving.derive(runs, {"conv": CASE})
    assert file_format.loads(file_format.dumps(found), "file") == found
    return found


def weighed(runs, result, on, mode="cpu-native", known=()):
    (seen,) = one_run(result, on, mode).cells
    return weighing.weigh(seen, on, derived(runs).by_case.get("conv"), known)


def verdict(*how, **more):
    found = weighed(*how, **more)
    if found.advisory and found.advisory.came_back:
        assert found.is_new_failure
        return "back"
    return found.expected.value if found.expected else "new" if found.outcome.failed else "pass"


def listed(runs, torch=None, cudnn=None):
    advisories = derived(runs)
    asked = questions.question(advisories, torch, cudnn)
    return questions.answers(advisories, asked)


def bounds(runs):
    found = [each for entry in report.for_json(listed(runs)) for each in entry["ranges"]]
    return [(each["introduced"], each["fixed"]) for each in found]


def wrong(signature):
    return {"outcome": "wrong", "signature": signature}


@pytest.mark.parametrize(
    ("signs", "ranges"),
    [
        ("..XX..", [("2.3.0", "2.5.0")]),
        ("XX", [(None, None)]),
        ("_?!X?!_", [(None, None)]),
        (". X_X .", [("2.3.0", "2.7.0")]),
        (".X.XX.", [("2.2.0", "2.3.0"), ("2.4.0", "2.6.0")]),
        (".OX", [("2.3.0", None), ("2.2.0", None)]),
        ("..?_", []),
    ],
)
def test_ranges_rest_on_checked_passes_alone(signs, ranges):
    assert bounds(history(signs)) == ranges


@pytest.mark.parametrize(
    ("signs", "result", "torch", "on", "expected"),
    [
        (".X.", "X", "2.2.0+cu121", "AVX2", "known"),
        (".X.", "X", "2.2.0", "NEON", "known"),
        (".X.", "X", "2.2.1", "AVX2", "known"),
        (".XX", "X", "3.0.0", "AVX2", "known"),
        ("X.", "X", "1.13.1", "AVX2", "known"),
        ("X.", "X", "no version", "AVX2", "known"),
        (".X.", "X", "2.3.0", "AVX2", "back"),
        (".X.", "X", "2.3.0.post101", "NEON", "back"),
        (".X.", "X", "2.9.0", "NEON", "back"),
        (".X.", "X", "2.3.0.dev20260101", "AVX2", "known"),
        (".X.", "X", "2.1.0", "AVX2", "back"),
        (".X.", "X", "2.1.0", "NEON", "known"),
        ("X?_!", "X", "2.4.0", "AVX2", "known"),
        ("X. .X", "X", "2.3.0", "AVX2", "back"),
        ("X. X.", "X", "2.3.0", "AVX2", "known"),
        ("X.XX.", "X", "2.4.0", "NEON", "known"),
        ("X.XX.", "X", "2.6.0", "AVX2", "back"),
        ("...", "X", "2.9.0", "AVX2", "new"),
        ("XXX", "E", "2.2.0", "AVX2", "changed"),
        ("XXX", "B", "2.2.0", "AVX2", "changed"),
        ("BBB", "X", "2.2.0", "AVX2", "known"),
        ("BXX", "B", "2.1.1", "AVX2", "known"),
        ("BXX", "B", "2.9.0", "AVX2", "back"),
        ("OXX", "O", "2.9.0", "AVX2", "back"),
        ("XOO", "X", "2.9.0", "AVX2", "known"),
        ("XX", ".", "2.2.0", "AVX2", "fixed"),
        ("XX", ".", "2.9.0", "AVX2", "fixed"),
        ("XX", ".", "2.2.0", "NEON", "pass"),
        ("XX", "?", "2.2.0", "AVX2", "pass"),
        ("X .", ".", "2.2.0", "AVX2", "pass"),
        (".X.", ".", "2.3.0", "AVX2", "pass"),
    ],
)
def test_what_is_known_and_what_is_red(signs, result, torch, on, expected):
    assert verdict(history(signs), result, stack(torch, on)) == expected


def test_a_pass_on_hardware_that_never_failed_is_no_fix():
    runs = history(".XX") + history("  ..", on="AVX512")
    (found,) = report.for_json(listed(runs))[0]["ranges"]
    assert (found["fixed"], found["hardware"], found["not_on"]) == (None, ["AVX2"], ["AVX512"])
    assert verdict(runs, "X", stack("2.4.0")) == "known"
    assert verdict(runs, "X", stack("2.4.0", "AVX512")) == "back"


def test_modes_share_a_fault_within_their_family_but_are_fixed_one_by_one():
    runs = history("X..") + history("XXX", mode="cpu-onednn")
    modes = ("cpu-native", "cpu-onednn", "cpu-compile", "cuda-native")
    found = [verdict(runs, "X", stack("2.9.0"), mode) for mode in modes]
    assert found == ["back", "known", "new", "new"]
    assert verdict(history("X", mode="cpu-onednn"), "X", stack("2.9.0"), "cpu-native") == "known"


def test_a_fix_in_cudnn_needs_that_cudnn():
    def on(torch, cudnn):
        return stack(torch, "H200", cudnn)

    runs = [
        one_run(sign, stack("2.11.0", "H100", cudnn), mode)
        for sign, cudnn, mode in [("X", "9.14.0", CUDNN), (".", "9.19.0", CUDNN)]
    ]
    stacks = [on("2.14.0", "9.14.0"), on("2.9.0", "9.19.0"), on("2.14.0", "9.20.0")]
    assert [verdict(runs, "X", each, CUDNN) for each in stacks] == ["known", "known", "back"]
    (found,) = report.for_json(listed(runs))[0]["ranges"]
    assert (found["fixed"], found["cudnn"]["fixed"]) == (None, "9.19.0")
    asked = [("2.11", None), ("2.11", "9.19"), (None, "91400"), (None, "9.24"), (None, "9.16")]
    statuses = [listed(runs, *each)[0].status.value for each in asked]
    assert statuses == ["present", "absent", "present", "likely absent", "unknown"]


def test_a_compiled_fault_that_never_reached_cudnn_is_not_put_down_to_it():
    runs = [
        one_run(sign, stack("2.11.0", "H100", cudnn), "cuda-compile")
        for sign, cudnn in [("X", "9.14.0"), (".", "9.19.0")]
    ]
    assert verdict(runs, "X", stack("2.11.0", "H100", "9.19.0"), "cuda-compile") == "known"
    assert report.for_json(listed(runs))[0]["ranges"][0]["cudnn"] is None


@pytest.mark.parametrize(
    ("published", "now", "expected"),
    [
        (["y off by 1e-2"], "y off by 1e-1", "known"),
        (["y off by 1e-2"], "y off by 1e0", "changed"),
        (["y off by 1e0"], "y has NaN", "changed"),
        (["y off by 1e0"], "z off by 1e0", "changed"),
        (["y off by 1e1"], "y off by 1e2 or more", "known"),
        (["y off by 1e2 or more"], "y has NaN", "known"),
        (["y off by 1e2 or more"], "y has NaN; z has NaN", "changed"),
        (["y has NaN", "y off by 1e2 or more"], "z has the wrong Inf; w off by 1e-1", "known"),
        (["y has NaN", "y off by 1e2 or more"], "y has the wrong shape", "changed"),
        (["y has NaN", "y off by 1e0"], "z has NaN", "changed"),
        (["AssertionError: too far"], "AssertionError: too far", "known"),
        (["AssertionError: too far"], "AssertionError: too far off", "changed"),
    ],
)
def test_how_far_wrong_values_may_vary(published, now, expected):
    runs = [one_run(wrong(each), stack("2.1.0")) for each in published]
    assert verdict(runs, wrong(now), stack("2.1.0", "NEON")) == expected


def test_an_error_may_be_reworded_while_it_keeps_the_reports_symptom():
    reworded = {"outcome": "error", "signature": "NotImplementedError: there is no kernel"}
    found = [
        verdict(history("E"), {**reworded, "matches_report": each}, stack("2.9.0"))
        for each in (True, False)
    ]
    assert found == ["known", "changed"]


@pytest.mark.parametrize(
    ("old", "new", "ranges"),
    [
        (".XX.", " X  ", [("2.2.0", "2.4.0")]),
        ("X...", "XX  ", [(None, None)]),
        ("....", "    X", [(None, None)]),
        ("XXXX", " .  ", []),
        ("X   ", " .. ", [(None, "2.2.0")]),
    ],
)
def test_an_older_form_of_a_case_fills_in_unless_it_is_shown_up(old, new, ranges):
    late = {"started": "2026-02-01T00:00:00Z"}
    assert bounds(history(old, source="before", **late) + history(new)) == ranges


def test_a_fault_that_passes_now_and_then_is_present():
    assert verdict(history("XX") + history("X."), "X", stack("2.2.0")) == "known"


def test_results_of_what_no_longer_exists_are_passed_over():
    gone = [cell("other", **RESULTS["X"]), cell(variant="old", **RESULTS["X"])]
    assert derived([run(*gone, cell(mode="cpu-gone", **RESULTS["X"]))]).by_case == {}


def test_a_users_expectation_covers_a_return_and_weighing_can_be_undone():
    runs, on = history("X."), stack("2.9.0")
    assert verdict(runs, "X", on, known=[Expectation("conv")]) == "known"
    assert verdict(runs, "X", stack("2.1.0"), known=[Expectation("conv", signature="z")]) == "known"
    for result in "XE.":
        assert unweighed(weighed(runs, result, on)) == one_run(result, on).cells[0]


def test_the_summary_lists_silent_faults_first_and_says_what_has_come_back():
    on = stack("2.2.0")
    cells = {
        "loud": weighed(history("EE."), "E", on),
        "odd": weighed(history("OO"), "O", on),
        "unfixed": weighed(history("XX"), "X", on),
        "mended": weighed(history(".XX."), "X", on),
        "again": weighed(history("X."), "X", on),
    }
    named = [dataclasses.replace(each, case=name) for name, each in cells.items()]
    assert cells["loud"].expected is Expected.KNOWN
    assert closing.lines(on, named)[4:] == [
        "  again[reported] in cpu-native: wrong: y has NaN "
        "(this fault has come back: it was fixed in 2.2.0)",
        "known faults: 4 present, 2 of them silent (wrong values, no error)",
        "  mended (silent): found in 2.2.0, fixed in 2.4.0; way round: Use float32.",
        "  unfixed (silent): found in 2.1.0, no fix known; way round: Use float32.",
        "  loud (error): found in 2.1.0, fixed in 2.3.0; way round: Use float32.",
        "  odd (error): found in 2.1.0, no fix known",
    ]


def test_a_release_that_was_not_measured_is_inferred_or_unknown_but_never_absent():
    runs = history(". . X X . .")
    found = [listed(runs, f"2.{minor}")[0].status.value for minor in range(13)]
    assert found == [
        *("unknown", "absent", "likely absent", "absent", "unknown"),
        *("present", "likely present", "present"),
        *("unknown", "absent", "likely absent", "absent", "likely absent"),
    ]
    assert [len(report.for_json(listed(runs, each))) for each in ("2.3", "2.4", "2.5")] == [0, 1, 1]


@pytest.mark.parametrize("word", ["2.5", "2.5.0", "v2.5.0", " 2.5.0+cu121 ", "2.5.0.post104"])
def test_a_version_as_people_write_it(word):
    assert listed(history("   .X."), word)[0].status.value == "present"


@pytest.mark.parametrize(
    ("word", "words"),
    [
        ("2,5", "is no version of torch; did you mean 2.5?"),
        ("25.0", "is no known release of torch; did you mean 2.5.0?"),
        ("2.50", "did you mean 2.5.0?"),
        ("2", "write one such as 2.6.0"),
        ("", "is no version"),
        ("\u0662.\u0665", "is no version"),
        ("9" * 5000, "is no version"),
    ],
)
def test_a_slip_in_a_version_is_named(word, words):
    with pytest.raises(UserError, match=r"published runs cover torch 2\.4\.0 to 2\.6\.0") as raised:
        listed(history("   .X."), word)
    assert words in str(raised.value)


def test_the_first_format_still_opens_and_a_newer_one_is_refused():
    content = (SAMPLES / "advisories-1.json").read_text()
    advisories = file_format.loads(content, "file")
    (found,) = questions.answers(advisories, questions.question(advisories, "2.5.1", None))[:1]
    assert (found.advisory.case, found.status.value) == ("sdpa_nan_query", "present")
    with pytest.raises(UserError, match="file: format 2 is newer"):
        file_format.loads(json.dumps({**json.loads(content), "format": 2}), "file")
