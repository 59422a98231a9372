"""A captured call replays as it ran. torch's profiler is the witness, not the recorder."""

import json
import re
import runpy
import tempfile
from pathlib import Path

import pytest
import torch

import capture_zoo
import torchrepro
from support import ROOT, SAMPLES
from torchrepro.model.cells.modes import select
from torchrepro.services.execution.runner import Job
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import SPEC_ATTRIBUTE

KERNELS = re.compile(
    r"conv|(?<!vector)_norm|pool|attention|encoder_layer|grid_sampler|ctc_loss|lstm|gru|rnn"
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def kernels(work):
    """Each kernel that `work` reaches, with its inputs' types, shapes and strides."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:  # In torch 2.11, only a trace has strides.
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return {
        (
            each["name"],
            *(str(each["args"].get(f"Input {key}")) for key in ("type", "Dims", "Strides")),
        )
        for each in events
        if each.get("name", "").startswith("aten::") and KERNELS.search(each["name"])
        if "flatten_weight" not in each["name"]  # That is part of building an RNN.
    }


def replay(path, device):
    functions = [f for f in runpy.run_path(str(path)).values() if hasattr(f, SPEC_ATTRIBUTE)]
    steps = [function(Make(device=device)) for function in functions]
    return kernels(lambda: [step() and None for step in steps])


def failures(runner, path, modes):
    jobs = [Job(case, case.variants[0], mode) for case in runner.cases(path) for mode in modes]
    cells = [  # A fork costs less than sharing does, and a CUDA context far more.
        runner.run(e) if e.mode.device == "cpu" else runner.run_shared(e, lambda _: False)
        for e in jobs
    ]
    cells = [each for each in cells if each.message != "runs only on cpu"]
    print(path.name, len(cells), "cells")
    return [(c.label, c.message) for c in cells if c.outcome.value != "pass" or not c.checked]


@pytest.mark.parametrize("device", DEVICES)
def test_every_operator_replays_with_its_layout_and_passes(device, runner, tmp_path):
    out = tmp_path / "case_zoo.py"
    alone = kernels(lambda: capture_zoo.everything(device))
    with torchrepro.capture(out):
        observed = kernels(lambda: capture_zoo.everything(device))
    assert observed == alone
    assert any("_transformer_encoder_layer_fwd" in each[0] for each in observed)
    replayed = replay(out, device)
    assert {each[0] for each in replayed} == {each[0] for each in alone}
    public = re.compile(
        r"aten::(conv(_transpose)?\dd|[a-z]+_norm|\w+_pool\dd|scaled\w+|grid_sampler)$"
    )
    missing = {each for each in alone - replayed if public.match(each[0])}
    assert not missing
    assert len(runner.cases(out)) - out.read_text().count(", one operator, at ") == 33
    modes = select(["cpu-onednn" if device == "cpu" else "cuda"])
    assert not failures(runner, out, modes)


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["resnet50", "vit_b_32", "r3d_18", "whisper"])
def test_a_real_model_replays_with_the_same_strides_and_backend(name, device, runner, tmp_path):
    pytest.importorskip("transformers" if name == "whisper" else "torchvision")
    models = runpy.run_path(str(ROOT / "benchmarks" / "capture_models.py"))
    step, out = models["training_step"](name, device, 2), tmp_path / f"case_{name}.py"
    alone = kernels(step)
    with torchrepro.capture(out):
        assert kernels(step) == alone
    assert replay(out, device) == alone
    assert not failures(runner, out, select([device]))


def test_a_file_of_format_1_still_runs_with_its_tensors(runner):
    path = SAMPLES / "captured-1.py"
    assert torch.load(path.with_suffix(".tensors.pt"), weights_only=True)["format"] == 1
    case = runner.cases(path)[0]
    cell = runner.run(Job(case, case.variants[0], select(["cpu-native"])[0]))
    assert cell.matches_report
    assert "input_lengths" in cell.message
