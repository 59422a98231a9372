import json

import pytest

from support import SAMPLES, cell
from torchrepro.model.advisories import advice, effects
from torchrepro.model.advisories.advice import CheckReport, ReportedFinding
from torchrepro.model.advisories.effects import Column, MeasuredStack, MoveTable
from torchrepro.model.changes.transitions import Behaviour, Presumed
from torchrepro.shared.messages.stacks import Stack

PASS, SKIP = (Behaviour.of(cell(outcome=each)) for each in ("pass", "skip"))
ERROR = Behaviour.of(cell(outcome="error", signature="RuntimeError: A"))
WRONG = Behaviour.of(cell(outcome="wrong", signature="y has NaN"))
COLUMNS = (
    Column("a", "cpu", False, True),
    Column("b", "cpu", False, True),
    Column("unseen", "cpu", True),
)


@pytest.mark.parametrize(
    ("cells", "letter"),
    [
        ([(PASS, WRONG)], "B"),
        ([(PASS, ERROR), (PASS, None)], "b"),
        ([(ERROR, WRONG)], "B"),
        ([(WRONG, WRONG), (PASS, WRONG)], "C"),
        ([(SKIP, WRONG)], "M"),
        ([(Presumed.ABSENT, ERROR)], "m"),
        ([(WRONG, PASS), (WRONG, SKIP)], "L"),
        ([(WRONG, PASS), (WRONG, WRONG)], "P"),
        ([(WRONG, PASS), (PASS, PASS)], "F"),
        ([(None, None)], "n"),
        ([(SKIP, SKIP)], "-"),
    ],
)
def test_what_a_move_does_to_a_fault(cells, letter):
    assert effects.letter(cells, is_known_fault=True) == letter


def advised(moves, findings=None, finished=True, **rest):
    """`moves` lead from 2.0.0 to the releases after it, newest first."""
    ahead = {f"2.{len(moves) - at}.0": letters for at, letters in enumerate(moves)}
    stacks = [
        MeasuredStack(v, v, v, None, "Xeon", False, finished, ahead if v == "2.0.0" else {})
        for v in ("2.0.0", *ahead)
    ]
    found = tuple(ReportedFinding(advisory=each) for each in findings or ())
    facts = {"reached": ("b",), **rest}
    check = None if findings is None else CheckReport(Stack("2.0.0"), found, **facts)
    return advice.advise(MoveTable(COLUMNS, tuple(stacks)), Stack("2.0.0+cpu"), check).sentence


@pytest.mark.parametrize(
    ("moves", "how", "start"),
    [
        (["fBo", "foo", "ooo"], {}, "Move to 2.2.0: it brings no known fault, and fixes 1."),
        (["fBo", "fco"], {}, "Stay on 2.0.0: each newer"),
        *((["fBo", f"f{gap}o"], {}, "Too little") for gap in "mlun"),
        (["---"], {}, "Too little"),
        (["foo"], {"finished": False}, "Too little"),
        ([], {}, "Too little was measured: nothing newer"),
        (["koo", "foo"], {"findings": ["a"]}, "Move to 2.1.0:"),
        (["foo"], {"findings": ["a", None]}, "Move to 2.1.0: it brings no known fault that your"),
        (["fbo", "koo"], {"findings": ["a"]}, "Stay on 2.0.0: each release that fixes a finding"),
        (["poo", "klo"], {"findings": ["a"]}, "Stay on 2.0.0: no newer release was seen to fix"),
        (["loo"], {"findings": ["a"]}, "Too little"),
        (["foo"], {"findings": [None]}, "Too little was measured: no known fault explains"),
        (["foo"], {"findings": [], "reached": ()}, "Too little was measured: your program"),
        (["foo"], {"findings": [], "reached": ("b", "gone")}, "Too little"),
        (["foo"], {"findings": [], "status": 125}, "Too little was measured: your check"),
        (["fob"], {"findings": ["a"]}, "Move to 2.1.0, unless your program meets unseen,"),
        (["fob", "foo"], {"findings": ["a"]}, "Move to 2.1.0:"),
        (["fob"], {"findings": ["a"], "compiled": False}, "Move to 2.1.0:"),
    ],
)
def test_the_advice(moves, how, start):
    assert advised(moves, **how).startswith(start)


def test_the_command_reads_a_stored_check_and_refuses_other_files(project):
    said = json.loads(project.cli("advisories", "--check", SAMPLES / "check-1.json", "--json").out)
    assert said["on"] == "torch 2.14.1" and said["answer"] != advice.MOVE
    assert [(each["advisory"], each["fix"]) for each in said["findings"]] == [
        ("sdpa_nan_query", advice.FIXES["none"])
    ]
    refused = project.cli("advisories", "--check", project.write("list.json", "[]"))
    assert refused.status == 2 and "list.json: not the output of" in refused.err
