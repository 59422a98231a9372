"""`torchrepro check` with two stacks."""

import json
import shlex
import sys

import pytest

from torchrepro.features.check import gate_answers, report
from torchrepro.model.programs.checks import Checked, Coverage, Finding
from torchrepro.model.programs.followed_runs import Followed, FollowedRun
from torchrepro.model.programs.gates import Gate
from torchrepro.model.programs.watched_runs import Ending
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.logs.lockstep_log import Divergence, LocatedCall, Part
from torchrepro.shared.logs.watch_log import CallSite, Failure
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.shared.messages.stacks import Stack

HEAD = "import os, warnings, torch\nfrom torch.nn import functional as F\n"
IS_NEW = "is_new = os.environ['STACK'] == 'new'\n"


def gate(project, body):
    """Between two interpreters that differ in a variable, which the program may read."""
    project.write("train.py", HEAD + IS_NEW + body)
    for name in ("old", "new"):
        script = f'#!/bin/sh\nSTACK={name} exec {shlex.quote(sys.executable)} "$@"\n'
        project.write(name, script).chmod(0o755)
    result = project.cli("check", "--python=./old", "--python=./new", "--json", "--", "train.py")
    return result.status, json.loads(result.out)


def checked(*faults, ending=None):
    findings = tuple(Finding(n, CallSite("a.py", at), Judgement(Outcome.WRONG)) for n, at in faults)
    return Checked("a.py", Stack("2.0"), (), ending or Ending(), findings, None, Coverage(9, 9))


def test_only_a_fault_that_the_old_stack_lacks_is_new():
    found = Gate(checked(("mm", 1), ("tanh", 2)), checked(("mm", 1), ("mm", 3)))
    assert [each.place.number for each in found.new_faults] == [3]
    assert [each.operator for each in found.fixed] == ["tanh"]
    assert found.status == 1


@pytest.mark.parametrize(("faulty", "changes"), [("mm", 0), ("tanh", 1)])
def test_a_fault_hides_the_change_of_its_own_call_and_not_of_its_line(faulty, changes):
    site, fault = LocatedCall("mm", CallSite("a.py", 1)), Fault("result", FaultKind.OFF, 0)
    divergence = Divergence("", "", "result", Part.RESULT, site, 0, 0.0, fault, None, "float32")
    both = checked((faulty, 1))
    assert (
        len(Gate(both, both, Followed(FollowedRun(), FollowedRun(), (divergence,))).changes)
        == changes
    )


def test_runs_that_were_not_followed_are_never_safe():
    assert Gate(checked(("mm", 1)), checked(("mm", 1))).status == 125


def test_a_program_that_now_raises_has_its_error_as_plain_text_and_fixes_nothing():
    failure = Failure("Error: \x1b[1mbold\x1b[0m `@all` <b>\x1b[2J", CallSite("a.py", 7))
    found = Gate(checked(("mm", 9)), checked(ending=Ending(1, failure)))
    assert (found.status, found.fixed) == (1, [])
    page = report.for_markdown(gate_answers.of_gate(found))
    assert "`a.py:7`" in page and "`` Error: bold `@all` <b>\\x1b[2J ``" in page
    (finding,) = gate_answers.for_json(found)["findings"]
    assert (finding["outcome"], finding["line"], finding["new"]) == ("error", "a.py:7", True)


def test_a_changed_result_is_named_past_other_random_numbers(project):
    body = """\
torch.manual_seed(int(is_new))
weight = torch.randn(64, requires_grad=True)
y = F.gelu(weight.sin() * 3, approximate="tanh" if is_new else "none")
y.sum().backward()
"""
    status, found = gate(project, body)
    assert status == 1
    assert [(e["outcome"], e["line"]) for e in found["findings"]] == [("changed", "train.py:6")]


@pytest.mark.long
def test_values_that_the_old_stack_does_not_repeat_are_listed_as_not_compared(project):
    status, found = gate(project, "torch.ones(8).mul(os.getpid()).sum()\n")
    assert status == 0 and {each["operator"] for each in found["not_compared"]} == {"mul"}


@pytest.mark.long
def test_a_new_warning_and_a_fault_of_both_stacks_leave_it_green(project):
    body = """\
is_new and warnings.warn("going away", FutureWarning)
x, weight = torch.randn(8, 3, requires_grad=True), torch.randn(6)[::2]
(F.batch_norm(x, None, None, weight, training=True) * torch.randn(8, 3)).sum().backward()
"""
    status, found = gate(project, body)
    assert status == 0 and not any(each["new"] for each in found["findings"])
    assert [each["text"] for each in found["warnings"]] == ["going away"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "outcomes"),
    [
        ("mask[:, :2] = False\nloss(mask).backward()", [("changed", "train.py:6")]),
        ("loss(mask)\ntorch.save(range(3), 'f'), torch.load('f')", [("error", "train.py:8")]),
        ("loss(mask).backward()", []),
    ],
)
def test_the_move_from_a_real_old_release(project, body, outcomes):
    start = """\
q = torch.randn(1, 2, 8, 8, requires_grad=True)
mask = torch.ones(8, 8, dtype=torch.bool).tril()
def loss(mask):
    return F.scaled_dot_product_attention(q, q, q, mask).square().mean()
"""
    project.write("train.py", HEAD + start + body)
    result = project.cli("check", "--env=conda-2.4.1", "--env=current", "--json", "--", "train.py")
    found = json.loads(result.out)["findings"]
    assert [(each["outcome"], each["line"]) for each in found] == outcomes
    assert result.status == bool(outcomes)
