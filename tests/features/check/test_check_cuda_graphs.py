"""Replays of CUDA graphs against the same work, run eagerly."""

import contextlib

import pytest
import torch
from torch import nn

from checking_support import first_look

pytestmark = pytest.mark.gpu


def relations(answer):
    gaps = [each for each in answer["coverage"]["unchecked"] if each["gap"]]
    assert not gaps, gaps
    assert all("test_check_cuda_graphs.py" in each["line"] for each in answer["findings"])
    return [each["relation"] for each in answer["findings"]]


def layers(dropout=0.0):
    torch.manual_seed(0)
    parts = (
        nn.Linear(16, 32),
        nn.BatchNorm1d(32),
        nn.GELU(),
        nn.Dropout(dropout),
        nn.Linear(32, 4),
    )
    return nn.Sequential(*parts).cuda()


def batch():
    return torch.randn(8, 16, device="cuda")


def captured(work):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work(), work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def trained(dropout):
    model, x, losses = layers(dropout), batch(), []
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, loss = captured(step)
    for _ in range(8):
        x.copy_(batch())
        graph.replay()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_captured_training_step_is_checked_and_keeps_its_bits(dropout):
    alone = trained(dropout)
    with first_look() as answer:
        assert trained(dropout) == alone
    assert relations(answer) == []


@pytest.mark.parametrize("how", ["copy", "data", "parameter", "equal", "input", "host"])
def test_a_tensor_that_is_replaced_after_the_capture_is_stale(how):
    model, given = layers().eval(), {"x": batch(), "scale": torch.tensor(1.0)}
    with first_look() as answer, torch.no_grad():
        graph, _ = captured(lambda: model(given["x"]) * given["scale"])
        old = model[0].weight.detach()
        for step in range(40):
            if step == 20 and how == "copy":
                model[0].weight.copy_(old * 2)
            elif step == 20 and how in ("data", "equal"):
                model[0].weight.data = old * (1.01 if how == "data" else 1)
            elif step == 20 and how == "parameter":
                model[0].weight = nn.Parameter(old * 2)
            elif step == 20 and how == "input":
                given["x"] = batch()
            elif step == 2 and how == "host":
                given["scale"].fill_(2)
            graph.replay()
    assert relations(answer) == ([] if how in ("copy", "equal") else ["stale_memory"])


def test_a_capture_with_a_compiled_function_in_it_stays_a_gap():
    fast, x = torch.compile(lambda x: x.sin() + 1, backend="aot_eager"), batch()
    with first_look() as answer:
        captured(lambda: fast(x) * 2)[0].replay()
    gaps = [each["why"] for each in answer["coverage"]["unchecked"] if each["gap"]]
    assert "graph_replay" in gaps and not answer["findings"]


@pytest.mark.parametrize("use", ["train", "keep", "two passes"])
def test_a_graphed_module_overwrites_its_last_result(use):
    model = layers()
    with first_look() as answer:
        model = torch.cuda.make_graphed_callables(model, (batch(),))
        if use == "train":
            for _ in range(6):
                result = model(batch())
                result.square().sum().backward()
        elif use == "keep":
            torch.cat([model(batch()).detach() for _ in range(3)])
        else:
            sum(model(batch()).sum() for _ in range(2)).backward()
    assert relations(answer) == ["overwritten_result"] * (use != "train")


@pytest.mark.parametrize("clones", [False, True])
def test_reduce_overhead_overwrites_its_last_result(clones):
    torch._dynamo.reset()
    fast = torch.compile(layers().eval(), mode="reduce-overhead")
    with first_look() as answer, torch.no_grad():
        for _ in range(4):
            fast(batch())
        results = (fast(batch()) for _ in range(3))
        torch.cat([each.clone() if clones else each for each in results])
    assert relations(answer) == ["overwritten_result"] * (not clones)


def test_training_under_reduce_overhead_has_no_gap_and_keeps_its_bits():
    runs = []
    for watching in (contextlib.nullcontext(), first_look()):
        torch._dynamo.reset()
        model, losses = layers(), []
        fast = torch.compile(model, mode="reduce-overhead")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watching as answer:
            for _ in range(8):
                optimizer.zero_grad()
                result = fast(batch())
                result.square().mean().backward()
                optimizer.step()
                losses.append(result.sum().item())
        runs.append(losses)
    assert relations(answer) == [] and runs[0] == runs[1]
