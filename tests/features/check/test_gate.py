"""`torchrepro check` with two stacks."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from torchrepro.features.check import following, gate_answers, report
from torchrepro.features.check.programs import Program
from torchrepro.model.programs import commands
from torchrepro.model.programs.checks import Checked, Coverage, Finding
from torchrepro.model.programs.followed_runs import Followed, FollowedRun
from torchrepro.model.programs.gates import Gate, changed_packages
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs.workspaces import Workspace
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Carrier, Cause, NonFinite, Origin
from torchrepro.shared.logs.lockstep_log import (
    Divergence,
    LocatedCall,
    NoiseCheck,
    NoWork,
    OutOfRoom,
    Part,
    Visit,
)
from torchrepro.shared.logs.watch_log import Began, CallSite, Failure
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.shared.messages.stacks import Stack

HEAD = "import os, warnings, torch\nfrom torch.nn import functional as F\n"
IS_NEW = "is_new = os.environ['STACK'] == 'new'\n"


def stacks(project):
    """Two interpreters that differ in a variable, which the program may read."""
    for name in ("old", "new"):
        script = f'#!/bin/sh\nSTACK={name} exec {shlex.quote(sys.executable)} "$@"\n'
        project.write(name, script).chmod(0o755)
    return "--python=./old", "--python=./new"


def gate(project, body, *words, command=("train.py",)):
    project.write("train.py", HEAD + IS_NEW + body)
    result = project.cli("check", *stacks(project), "--json", *words, "--", *command)
    return result.status, json.loads(result.out)


def gaps(found):
    rows = found["coverage"]["unchecked"]
    return {(each["why"], each["line"]) for each in rows if each["gap"]}


def visit(operator, number, key=None, process="main", is_compared=True):
    site = LocatedCall(operator, CallSite("a.py", number))
    return Visit(process, key or f"{operator}{number}", site, is_compared, True, True)


def followed_run(*entries, **ending):
    entries = (visit("ones", 1), *entries)
    return FollowedRun((Process(Began(1, True), entries),), Ending(**ending))


def followed(old, new, lead=(), follower=(), *found):
    both = Followed(followed_run(*lead), followed_run(*follower), *found)
    return Gate(old, new).after_following(both)


def divergence(operator="mm", part=Part.RESULT, operators=("mm",)):
    site, fault = LocatedCall(operator, CallSite("a.py", 1)), Fault("result", FaultKind.OFF, 0)
    return Divergence("", "", "result", part, site, 0, 0.0, fault, None, "float32", None, operators)


def raised(message, number=7):
    return Ending(1, Failure(message, CallSite("a.py", number)))


def checked(*faults, ending=None):
    findings = tuple(Finding(n, CallSite("a.py", at), Judgement(Outcome.WRONG)) for n, at in faults)
    return Checked("a.py", Stack("2.0"), (), ending or Ending(), findings, None, Coverage(9, 9))


def test_only_a_fault_that_the_old_stack_lacks_is_new():
    found = Gate(checked(("mm", 1), ("tanh", 2)), checked(("mm", 1), ("mm", 3)))
    assert [each.place.number for each in found.new_faults] == [3]
    assert [each.operator for each in found.fixed] == ["tanh"]
    assert found.status == 1


@pytest.mark.parametrize("part", [Part.RESULT, Part.GRADIENT, Part.INPUT])
@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("mm", None, 0), ("mm", "mm", 125), ("tanh", None, 1), ("tanh", "tanh", 1)],
)
def test_a_fault_hides_the_change_of_its_own_call_and_not_of_its_line(part, old, new, status):
    checks = checked((old, 1)), checked(*[(new, 1)] * bool(new))
    found = followed(*checks, (), (), (divergence(part=part),))
    assert found.status == status
    assert "same results" not in gate_answers.of_gate(found).headline


@pytest.mark.parametrize(
    ("check", "status"),
    [
        (None, 125),
        (NoiseCheck(divergence(), False, Reason.UNREPEATABLE), 125),
        (NoiseCheck(divergence(), False, Reason.NEAR_TIES), 0),
        (NoiseCheck(divergence(part=Part.INPUT, operators=()), False, Reason.UNREPEATABLE), 0),
        (NoiseCheck(divergence(), False), 0),
        (NoiseCheck(divergence(), True), 1),
    ],
)
def test_only_rounding_turns_a_difference_into_the_same_results(check, status):
    suspects = Followed(followed_run(), followed_run(), (divergence(),))
    found = Gate(checked(), checked()).after_following(
        suspects.after_control([check] * bool(check))
    )
    is_same = "the same results" in gate_answers.of_gate(found).headline
    assert (found.status, is_same) == (status, check == NoiseCheck(divergence(), False))


@pytest.mark.parametrize(
    ("lead", "follower", "ending", "lines"),
    [
        ([visit("sin", 2)], [], {}, [2]),
        ([], [visit("sin", 2, is_compared=False)], {}, [2]),
        ([visit("sin", 2)], [NoWork("sin", "a.py:2")], {}, []),
        ([visit("ones", 1, "again")], [], {}, [1]),
        ([visit("ones", 1, "again")], [], {"stopped": True}, []),
        ([visit("sin", 2)], [], {"stopped": True}, [2]),
        ([visit("sin", 2)], [], {"interrupted": True}, []),
        ([OutOfRoom()], [visit("sin", 2, is_compared=False)], {}, []),
    ],
)
def test_a_result_of_only_one_run_is_a_gap(lead, follower, ending, lines):
    both = Followed(followed_run(*lead, **ending), followed_run(*follower, **ending))
    assert [each.place.number for each in both.not_compared()] == lines


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        (raised("KeyError: 'a'"), raised("KeyError: 'b'"), 125, "on both stacks it raised"),
        (None, raised("ModuleNotFoundError: No module named 'timm'"), 125, "timm is missing"),
        (raised("ModuleNotFoundError: No module named 'timm'"), None, 125, "old stack timm is"),
        (None, raised("ImportError: Trainer needs `Accelerate`"), 125, "accelerate is missing"),
        (raised("OSError: [Errno 75] Value too large"), None, 125, "pass --copy-folder"),
        (None, Ending(127), 125, "a command is missing"),
        (None, Ending(-9), 125, "killed by SIGKILL"),
        (None, Ending(-2, interrupted=True), 130, "it was interrupted"),
        (None, raised("ModuleNotFoundError: No module named 'torch._six'"), 1, "it now fails"),
        (None, raised("ImportError: cannot import name 'a' from 'torch'"), 1, "it now fails"),
        (None, Ending(-11), 1, "it now fails"),
    ],
)
def test_which_bad_ends_are_the_upgrades_fault(old, new, status, words):
    packages = changed_packages({"accelerate": "1", "torch": "1"}, {"torch": "2"})
    found = Gate(checked(ending=old), checked(ending=new), packages=packages)
    answer = gate_answers.of_gate(found)
    assert (found.status, words in answer.headline) == (status, True)
    assert answer.remarks[:2] == [("packages", "torch 1 to 2"), ("only old", "accelerate")]


def test_a_fault_is_not_new_where_the_old_stack_never_came_or_fails_its_case():
    early = checked(ending=raised("KeyError: 'a'"))
    assert followed(early, checked(("ones", 1))).status == 1
    assert followed(early, checked(("mm", 9))).status == 125
    new = checked(("mm", 9))
    new = replace(new, findings=(replace(new.findings[0], case="case_mm.py"),))
    assert replace(followed(checked(), new), old_cases={"case_mm.py"}).status == 0


def test_a_loss_that_turns_to_nan_is_new_only_where_it_did_not_before():
    spoilt = replace(checked(), non_finite=NonFinite(Carrier.LOSS, "NaN", 3, Origin(Cause.GIVEN)))
    pairs = [(checked(), spoilt), (spoilt, spoilt), (spoilt, checked())]
    assert [followed(*each).status for each in pairs] == [1, 125, 0]


def test_runs_that_did_far_less_than_the_first_are_not_safe():
    assert followed(replace(checked(), steps=9), checked()).status == 125


def test_another_interpreter_says_nothing_of_either_stack():
    found = followed(checked(), replace(checked(("mm", 1)), other_python="/opt/python"))
    assert (found.status, found.doubt.endswith("of its own: /opt/python")) == (125, True)


def test_an_interrupted_lead_leaves_no_gap_to_accept():
    assert Followed(followed_run(interrupted=True), FollowedRun()).not_compared() == []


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


def test_two_equal_stacks_are_green_and_leave_the_folder_as_it_was(project):
    source = """
        import concurrent.futures, multiprocessing, os, torch
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.GELU())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def serve(size):
            return model[0](torch.full((2, 8), size / 8)).sum().item()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(serve, range(4), chunksize=1)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(serve, range(9)))
        assert open("best.pt").read() == "precious"
        for _ in range(int(input())):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
        torch.save(model.state_dict(), "best.pt")
    """
    project.write("train.py", source)
    project.write("best.pt", "precious")
    project.write("run.sh", "PYTHONPATH=. python train.py && echo done >> train.log")
    python = shlex.quote(sys.executable)
    line = f"echo 2 | {python} -m torchrepro check --python {python} --env current -- sh run.sh"
    ran = subprocess.run(line, shell=True, cwd=project.path, stdout=subprocess.PIPE, text=True)
    assert ran.returncode == 0, ran.stdout
    assert "and the same results" in ran.stdout and "calls in 2 steps" in ran.stdout
    assert {each.name for each in project.path.iterdir()} == {"train.py", "run.sh", "best.pt"}
    assert (project.path / "best.pt").read_text() == "precious"


@pytest.mark.long
def test_changes_in_a_thread_a_pool_and_a_child_are_named(project):
    body = """\
import concurrent.futures, multiprocessing, subprocess, sys
x, library = torch.linspace(-3, 3, 64), torch.library.Library("mine", "DEF")
library.define("act(Tensor x) -> Tensor")
library.impl("act", torch.sin if is_new else torch.cos, "CPU")
def in_a_thread(n): return torch.ops.mine.act(x * n).sum().item()
def in_a_pool(n): return torch.ops.mine.act(x * n).sum().item()
if sys.argv[1:]:
    torch.ops.mine.act(x)
else:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(in_a_pool, [1, 2, 3])
    list(concurrent.futures.ThreadPoolExecutor(2).map(in_a_thread, [1, 2, 3]))
    subprocess.run(["python", __file__, "child"], check=True)
"""
    status, found = gate(project, body)
    assert status == 1
    changed = {each["line"] for each in found["findings"] if each["outcome"] == "changed"}
    assert changed == {f"train.py:{number}" for number in (8, 9, 11)}


@pytest.mark.long
def test_what_cannot_be_compared_is_a_gap_that_can_be_accepted(project):
    project.write("site-packages/scores.py", "def score(x, scale): return (x * scale).tolist()")
    body = """\
import sys; sys.path.append("site-packages"); import scores
x = torch.linspace(0, 1, 8)
x.mul(os.getpid()).sum()
x.sin() if is_new else x.cos()
scores.score(x, 1 + is_new)
torch.tensor(list(os.urandom(8)), dtype=torch.float).sum()
torch.normal(0, 1 + is_new, (8,))
repr(x.to(torch.float8_e5m2))
"""
    status, found = gate(project, body)
    lines = {"unrepeatable": 6, "unmatched": 7, "read_by_library": 8}
    lines |= {"other_draws": 10, "not_plain": 11}
    assert (status, gaps(found)) == (125, {(why, f"train.py:{n}") for why, n in lines.items()})
    assert gate(project, body, "--accept")[0] == 0


@pytest.mark.long
def test_a_launcher_that_picks_its_own_interpreter_is_not_safe(project):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", project.path / "own"], check=True
    )
    (packages,) = project.path.glob("own/lib/*/site-packages")
    (packages / "all.pth").write_text("\n".join(sys.path))
    command = ("sh", "-c", "own/bin/python train.py; true")
    status, found = gate(project, "torch.ones(2).exp()", command=command)
    assert (status, found["other_python"]) == (125, str(project.path / "own/bin/python"))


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


@pytest.mark.long
def test_two_ranks_with_a_prefetching_thread_are_stopped_with_no_gap(project, monkeypatch):
    source = """
        import itertools, queue, threading, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer, batches = torch.optim.Adam(model.parameters()), queue.Queue(8)
        def prefetch():
            for number in itertools.count(torch.distributed.get_rank()):
                batches.put((torch.arange(8.0) + number).sin())
        threading.Thread(target=prefetch, daemon=True).start()
        while True:
            model(batches.get()).square().mean().backward()
            optimizer.step()
    """
    project.write("train.py", source)
    monkeypatch.chdir(project.path)
    command = commands.parse(["torchrun", "--standalone", "--nproc-per-node=2", "train.py"])
    program = Program(Interpreter(), command, Workspace.of(command))
    found = following.follow(program, program, 3)
    assert (found.divergences, found.not_compared(), found.lead.steps) == ((), [], 3)
    assert found.doubt(Ending(), Ending()) is None
