"""`torchrepro fuzz`, on real faults of torch's and on spoilt kernels."""

import contextlib
import json
import math
import random
import re
import signal
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

import spoiling
from support import step_case, wait_for
from torchrepro.features.fuzz import confirming
from torchrepro.features.fuzz.children import FuzzChildren
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution.runner import Job
from torchrepro.shared.calls import stack_errors
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.fuzzing import Suspect
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.fuzz import layouts

ON_THE_CPU = ("--mode=cpu-onednn", "-n=1", "--seed=1")


def fuzz(project, *words):
    result = project.cli("fuzz", *ON_THE_CPU, "--json", *words)
    return result.status, json.loads(result.out)


@pytest.fixture
def has_the_fault(runner):
    if not Version("2.5") <= Version(runner.stack.torch) < Version("2.17"):
        pytest.skip("no published run shows the fault in this release")


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=5),
    st.sampled_from(layouts.ORDERS),
    st.lists(st.sampled_from(layouts.TWISTS), unique=True),
    st.integers(),
)
def test_a_layout_gives_each_element_its_own_place_unless_it_is_expanded(
    shape, order, twists, seed
):
    found = layouts.arranged(Layout(tuple(shape), ()), order, twists, random.Random(seed))
    places = torch.arange(found.offset + found.span).as_strided(shape, found.strides, found.offset)
    is_expanded = "expanded" in twists and max(shape) > 1
    assert (len(places.unique()) < math.prod(shape)) == is_expanded


@pytest.mark.parametrize(
    ("error", "is_fault"),
    [
        ('RuntimeError: x INTERNAL ASSERT FAILED at "a.cpp":1', True),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", True),
        ("RuntimeError: \"median\" not implemented for 'Bool'", False),
        ("RuntimeError: CUDA error: out of memory", False),
        ("RuntimeError: Expected 4-dimensional input", False),
        ("CUDA error: an illegal memory access\nCompile to enable device-side assertions.", True),
    ],
)
def test_a_clear_refusal_is_no_fault(error, is_fault):
    assert stack_errors.is_the_stacks(error) == is_fault


def test_a_known_fault_is_found_once_matched_and_replayed(project, runner, has_the_fault):
    status, found = fuzz(project, "--op=batch_norm", "--calls=400")
    (finding,) = [e for e in found["findings"] if e["advisory"] == "batch_norm_strided_weight"]
    assert status == any(not each["advisory"] for each in found["findings"])
    assert finding["outcome"] == "wrong" and re.search(
        "weight is (sliced|expanded)", finding["trigger"]
    )
    path = project.path / finding["case"]
    (case,) = runner.cases(path)
    assert finding["trigger"] in " ".join(path.read_text().split())
    assert runner.run(Job(case, case.variants[0], MODES[finding["mode"]])).outcome.value == "wrong"


@pytest.mark.long
def test_a_suspect_that_only_resembles_a_known_fault_does_not_hide_it(project, has_the_fault):
    """With this seed the first strided weight needs channels_last, which the case does not have."""
    words = ["--op=batch_norm", "--op=interpolate", "--mode=cpu", "--seed=2027", "--calls=6000"]
    _, found = fuzz(project, *words)
    assert "batch_norm_strided_weight" in {each["advisory"] for each in found["findings"]}


def hang_with(threads):
    loop = f"while torch.get_num_threads() >= {threads}:\n        pass"
    source = f"def f(x):\n    {loop}\n    return x\n"
    call = Call("f", "cpu", {"x": Layout((3,), (1,))}, {"x": {"tensor": "x"}}, source=source)
    call = replace(call, reference="def g(x):\n    return x\n")
    found = Investigation(call, Judgement(Outcome.TIMEOUT), reproduces=True)
    return confirming.Shrunk(found, "", MODES["cpu-onednn"])


def test_a_call_that_is_slow_only_while_its_threads_wait_is_no_hang(runner):
    with pytest.raises(confirming.Unconfirmed, match="gave `pass`"):
        confirming.confirm(runner, hang_with(threads=2))


@pytest.mark.long
def test_a_call_that_hangs_with_one_thread_is_confirmed(runner):
    assert confirming.confirm(runner, hang_with(threads=1)) is Outcome.TIMEOUT


def test_an_unknown_operator_gets_the_nearest_name(project):
    result = project.cli("fuzz", *ON_THE_CPU, "--op=batch_nrom")
    assert result.status == 2 and "batch_norm" in result.err and "Traceback" not in result.err


@pytest.mark.long
def test_the_same_seed_gives_the_same_calls_and_a_sound_operator_no_finding(project):
    runs = [fuzz(project, "--op=cumsum", "--calls=300", f"--seed={seed}") for seed in (1, 1)]
    counts = [[found[key] for key in ("calls", "checked", "refused")] for _, found in runs]
    assert counts[0] == counts[1] and counts[0][1] > 200
    assert (runs[0][0], runs[0][1]["findings"]) == (0, [])


@pytest.mark.long
def test_a_kernel_that_is_spoilt_for_one_layout_is_a_new_finding(project):
    is_transposed = "x.dim() > 1 and not x.is_contiguous() and x.mT.is_contiguous()"
    code = f"spoiling.spoil('cumsum', spoiling.one_element, when=lambda _, x, *__: {is_transposed})"
    python = spoiling.python_that_runs(code, project.path)
    status, found = fuzz(project, "--op=cumsum", "--calls=300", f"--python={python}")
    (finding,) = found["findings"]
    assert (status, finding["advisory"]) == (1, None) and "permuted" in finding["trigger"]


@pytest.mark.long
def test_a_kernel_that_is_wrong_only_in_its_tail_is_found_and_its_case_fails(project):
    is_far = "x.numel() and x.abs().min() > 9.5"
    code = f"spoiling.spoil('asinh', spoiling.scaled(1.5), when=lambda _, x: {is_far})"
    python = spoiling.python_that_runs(code, project.path)
    status, found = fuzz(project, "--op=asinh", "--calls=200", f"--python={python}")
    assert status == 1 and any("lies between" in each["trigger"] for each in found["findings"])


@pytest.mark.long
def test_like_explores_round_a_captured_model(project, has_the_fault):
    step = "torch.nn.BatchNorm1d(3)(torch.randn(8, 3, requires_grad=True)).sum().backward()"
    project.write("train.py", f"import torch\n{step}\n")
    project.cli("capture", "--out=case_model.py", "--", "train.py")
    _, found = fuzz(project, "--like=case_model.py", "--calls=1000")
    assert found["operators"] < 10
    assert "batch_norm_strided_weight" in {each["advisory"] for each in found["findings"]}


@pytest.mark.long
def test_ctrl_c_keeps_the_findings(project, has_the_fault):
    process = project.start("torchrepro", "fuzz", *ON_THE_CPU, "--op=batch_norm", "--json")
    wait_for(lambda: list(project.path.glob("findings/*.py")), 300)
    process.send_signal(signal.SIGINT)
    result = project.finish(process)
    found = json.loads(result.out)
    assert result.status == 130 and found["interrupted"] and found["calls"]
    assert all((project.path / each["case"]).exists() for each in found["findings"])


@pytest.mark.long
def test_each_night_fuzzes_with_a_new_seed_and_the_site_lists_the_findings(project, has_the_fault):
    project.case(step_case("pass"), "mine/case_mine.py")
    words = ["mine", "--mode=cpu-onednn", "--no-timing", "--fuzz=30", "--fuzz-op=batch_norm"]
    nights = [project.cli("nightly", *words).out for _ in range(2)]
    seeds = {each.partition("fuzz --seed ")[2].partition(":")[0] for each in nights}
    assert len(seeds) == 2
    rows = json.loads((project.path / "site/data/fuzz.json").read_text())["fuzz"]
    assert "batch_norm_strided_weight" in {each["advisory"] for each in rows}


@pytest.mark.gpu
def test_on_a_gpu_a_sound_operator_has_no_finding(project):
    result = project.cli("fuzz", "--mode=cuda", "-n=1", "--op=cumsum", "--calls=200", "--json")
    found = json.loads(result.out)
    assert (result.status, found["findings"], found["gpus"]) == (0, [], 1) and found["checked"]


@pytest.mark.gpu
def test_a_stale_plan_of_cudnn_is_confirmed_after_the_dense_call(runner):
    if Version(runner.stack.torch).release[:2] != (2, 11):
        pytest.skip("the fault was seen in torch 2.11")
    cuda = {"device": "cuda", "requires_grad": True}
    tensors = {
        "input": Layout((2, 1), (1, 2), **cuda),
        "weight": Layout((2, 1, 1), (1, 1, 2), **cuda),
    }
    arguments = {name: {"tensor": name} for name in tensors}
    arguments.update(stride=[3], output_padding=[1], dilation=[3], groups=2)
    call = Call("torch.nn.functional.conv_transpose1d", "cuda", tensors, arguments, positional=2)
    upstream = {"0": Layout((2, 2), (1, 2), device="cuda")}
    call = replace(call, order=1, gradients=upstream, returns_one=True)
    suspect = Suspect(encode(call), 0, encode(Judgement(Outcome.WRONG)), "")
    with contextlib.closing(FuzzChildren(runner)) as children:
        shrunk = confirming.shrink(children, suspect, 2)
    assert shrunk.investigation.call.name == "conv_transpose1d_after_dense"
    assert confirming.confirm(runner, shrunk) is Outcome.WRONG
