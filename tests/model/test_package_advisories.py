"""Advisories that go by a package's releases, from a made-up history."""

import dataclasses

import pytest

from support import cell, run
from torchrepro.model.advisories import deriving, file_format, questions, report, weighing
from torchrepro.model.cells.records import Expected
from torchrepro.model.errors import UserError
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo
from torchrepro.shared.messages.outcomes import JUDGE_VERSION
from torchrepro.shared.messages.stacks import Stack

WRONG = {"outcome": "wrong", "signature": "y has NaN", "matches_report": True}
CASES = {
    "rope": CaseInfo("rope", "/cases/a/b.py", "", (VariantInfo(needs=("liger_kernel.ops",)),)),
    "conv": CaseInfo("conv", "/cases/a/c.py", "", (VariantInfo(),)),
}


def stack(liger, torch="2.9.0"):
    return Stack(torch, liger_kernel=liger, cpu_isa="AVX2")


@pytest.fixture(scope="module")
def advisories():
    """`rope` fails from 0.5.9 to 0.5.10, and on a source tree. `conv` fails throughout."""
    history = {"0.5.8": {}, "0.5.9": WRONG, "0.5.10": WRONG, "0.6.0": {}, None: WRONG}
    runs = [
        run(cell("rope", **result), cell("conv", **WRONG), stack=stack(liger), judge=JUDGE_VERSION)
        for liger, result in history.items()
    ]
    found = deriving.derive(runs, CASES)
    assert file_format.loads(file_format.dumps(found), "file") == found
    return found


@pytest.mark.parametrize("torch", ["2.4.0", "2.9.0", "2.14.0"])
def test_the_packages_release_decides_whatever_the_torch(advisories, torch):
    def weighed(liger, **result):
        return weighing.weigh(
            cell("rope", **result), stack(liger, torch), advisories.by_case["rope"]
        )

    known = weighed("0.5.10", **WRONG)
    assert known.expected is Expected.KNOWN
    assert dataclasses.astuple(known.advisory)[:2] == ("liger-kernel 0.5.9", "liger-kernel 0.6.0")
    back = weighed("0.7.0", **WRONG)
    assert back.is_new_failure and back.advisory.came_back == "it was fixed in liger-kernel 0.6.0"
    assert weighed("0.5.8", **WRONG).is_new_failure
    assert (weighed("0.5.9").expected, weighed("0.6.0").expected) == (Expected.FIXED, None)


@pytest.mark.parametrize(
    ("torch", "liger", "statuses"),
    [
        (None, None, {"conv": None, "rope": None}),
        ("2.9.0", None, {"conv": "present"}),
        (None, "0.5.9", {"rope": "present"}),
        (None, "0.4.0", {"rope": "unknown"}),
        (None, "0.7.0", {}),
        ("2.9.0", "0.5", {"conv": "present", "rope": "present"}),
    ],
)
def test_a_question_is_answered_for_what_it_names(advisories, torch, liger, statuses):
    asked = questions.question(advisories, torch, None, [("Liger_Kernel", liger)] if liger else [])
    listed = report.for_json(questions.answers(advisories, asked))
    assert {each["case"]: each["status"] for each in listed} == statuses


def test_the_answer_names_the_package(advisories):
    asked = questions.question(advisories, None, None, [("liger-kernel", "0.5.9")])
    answers = questions.answers(advisories, asked)
    said = report.for_terminal(answers, asked, 0)
    assert "found in liger-kernel 0.5.9, fixed in liger-kernel 0.6.0" in said
    (found,) = report.for_json(answers)
    bounds = [found["ranges"][0][key] for key in ("introduced", "last_seen", "fixed")]
    assert (found["package"], bounds) == ("liger-kernel", ["0.5.9", "0.5.10", "0.6.0"])


def test_an_unknown_package_is_not_called_safe(advisories):
    with pytest.raises(UserError, match="did you mean 'liger-kernel'"):
        questions.question(advisories, None, None, [("liger", "0.5.9")])
