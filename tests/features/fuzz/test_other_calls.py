"""Random operators, nested tensors and modules, and whose crash a crash is."""

import contextlib
import json
import random
from dataclasses import replace

import pytest

import spoiling
from torchrepro.features.fuzz import confirming
from torchrepro.features.fuzz.children import FuzzChildren
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution.runner import Job
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.fuzzing import RoundTask, Suspect
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.fuzz import trials
from torchrepro.worker.fuzz.generators import GENERATORS, chains
from torchrepro.worker.fuzz.round_stats import RoundStats
from torchrepro.worker.fuzz.sampler import CallSampler, Unsuitable
from torchrepro.worker.ops import functions

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
can_spoil = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="this torch cannot be spoilt")


def drawn(generator, device="cpu", wanted=""):
    """Its first float32 call that runs, and whose source has these words."""
    for seed in range(2000):
        with contextlib.suppress(Unsuitable):
            call = GENERATORS[generator].draw(CallSampler(random.Random(seed), device, 3000))
            is_wide = next(iter(call.tensors.values())).dtype == "float32"
            if is_wide and wanted in (call.source or "") and not trials.run(call, 0).error:
                return call
    raise AssertionError(f"{generator} drew no such call")


def cell_of(call, judgement, runner, folder):
    mode = MODES[call.mode]
    shrunk = confirming.Shrunk(Investigation(call, judgement, reproduces=True), "", mode)
    finding = confirming.keep(folder, shrunk, judgement.outcome, runner.stack, None)
    (case,) = runner.cases(folder / finding.case)
    return runner.run(Job(case, case.variants[0], mode))


@can_spoil
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kernel", "factor"), [("exponential_", -1), ("exponential_", 1.3), ("poisson", 2)]
)
def test_a_draw_outside_its_support_or_its_distribution_is_a_fault(device, kernel, factor):
    call = drawn(kernel.rstrip("_"), device)
    assert trials.judge(call, 0).shows_no_fault
    with spoiling.spoilt(kernel, spoiling.scaled(factor), device):
        assert trials.judge(call, 0).outcome is Outcome.WRONG


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("generator", "wanted"), [("nested", "jagged_gelu"), ("modules", "Norm")])
def test_a_sound_program_passes_and_so_does_its_case(device, generator, wanted, runner, tmp_path):
    call = drawn(generator, device, wanted)
    assert trials.judge(call, 0).outcome is Outcome.PASS
    assert cell_of(call, Judgement(Outcome.WRONG), runner, tmp_path).outcome is Outcome.PASS


def test_a_nested_call_that_mixes_up_its_samples_is_a_fault_and_its_case_fails(runner, tmp_path):
    call = drawn("nested", wanted="jagged_gelu")
    call = replace(call, source=call.source.replace("in results", "in results[::-1]"))
    call = call.with_tensor("padded", Layout((3, 4, 2), ()).dense())
    found = trials.judge(call, 0)
    assert found.outcome is cell_of(call, found, runner, tmp_path).outcome is Outcome.WRONG


def test_a_real_fault_of_jagged_tensors_is_matched_and_its_case_fails(runner, tmp_path):
    if not runner.stack.torch.startswith("2.14"):
        pytest.skip("the fault was seen in torch 2.14")
    call = replace(drawn("nested", wanted="jagged)\n    results = (x.softmax(1)"), order=1)
    found = trials.judge(call, 0)
    assert confirming.advisory(call, found, runner.stack, call) == "jagged_softmax_gradient"
    assert cell_of(call, found, runner, tmp_path).outcome is Outcome.WRONG


def test_a_stack_of_modules_is_named_by_them_and_runs_without_any_one():
    call = drawn("modules", wanted="Conv2d")
    assert "Conv2d" in chains.operators(call)
    assert all(not trials.run(each, 0).error for each in chains.shorter(call))


@can_spoil
@pytest.mark.long
def test_a_spoilt_draw_is_found_and_confirmed_by_its_case(project):
    python = spoiling.python_that_runs(
        "spoiling.spoil('uniform_', spoiling.scaled(0.8), when=lambda _, x, *a: a[1:2] == (100,))",
        project.path,
    )
    words = ["--mode=cpu-onednn", "-n=1", "--seed=1", "--op=uniform", "--calls=40", "--json"]
    (finding,) = json.loads(project.cli("fuzz", *words, f"--python={python}").out)["findings"]
    assert "checked_draw(" in (project.path / finding["case"]).read_text()


def slow_call(body="pass", reference="pass"):
    """Its name makes it run only once, inside the judge, as a compiled call does."""
    source, right = (
        f"def {name}(x):\n    {code}\n    return x + 1\n"
        for name, code in (("f_past_2g", body), ("right", reference))
    )
    tensors, arguments = {"x": Layout((3,), (1,))}, {"x": {"tensor": "x"}}
    return Call("f_past_2g", "cpu", tensors, arguments, source=source, reference=right)


def test_a_round_blames_a_call_only_while_it_runs():
    sent = []
    call = slow_call(*(f"{name}()" for name in ("in_call", "in_reference")))
    blamed = {"in_call": [], "in_reference": []}
    for source, (name, seen) in zip((call.source, call.reference), blamed.items(), strict=True):
        own = functions.defined_by(source).__globals__
        own[name] = lambda seen=seen: seen.append(sent[-1].running is not None)
    stats = RoundStats(RoundTask("", "f", "0", (MODES["cpu-onednn"],), ()), sent.append)
    assert stats.run_and_judge(call).outcome is Outcome.PASS
    assert blamed["in_call"][0] and set(blamed["in_reference"]) == {False}


def test_a_crash_of_the_reference_is_no_fault_of_the_call(runner):
    def shrink(**where):
        suspect = Suspect(encode(slow_call(**where)), 0, encode(Judgement(Outcome.CRASH)), "")
        return confirming.shrink(children, suspect, 2).investigation.judgement.outcome

    crash = "__import__('os').abort()"
    with contextlib.closing(FuzzChildren(runner)) as children:
        with pytest.raises(confirming.Unconfirmed, match="did not fail again"):
            shrink(reference=crash)
        assert shrink(body=crash) is Outcome.CRASH
    found = Investigation(slow_call(reference=crash), Judgement(Outcome.CRASH), reproduces=True)
    with pytest.raises(confirming.Unconfirmed, match="inconclusive"):
        confirming.confirm(runner, confirming.Shrunk(found, "", MODES["cpu-onednn"]))
