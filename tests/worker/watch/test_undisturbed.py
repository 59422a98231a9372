"""A program does under `check` just what it does alone, whatever goes wrong in the watch."""

import json
from pathlib import Path

import pytest
import torch

import spoiling
from checking_support import first_look
from torchrepro.worker.observers.checker.checker import Checker

PROGRAMS = Path(__file__).with_name("delicate_programs.py")


@pytest.mark.parametrize("which", ["quick", pytest.param("all", marks=pytest.mark.long)])
def test_delicate_programs_keep_their_results(stack, which):
    alone = stack.alone(PROGRAMS, "alone.json", which)
    assert alone.returncode == 0, alone.stderr
    _, found = stack.check(PROGRAMS, "watched.json", which)
    assert found["ending"] == "ran to its end" and not found["findings"]
    expected, got = (
        json.loads((stack.project.path / f"{each}.json").read_text())
        for each in ("alone", "watched")
    )
    assert got == expected
    assert "torchrepro itself" not in str(found["coverage"]["unchecked"])


def fail(*_):
    raise ZeroDivisionError


def fail_afterwards(self, call, proceed):
    proceed()
    fail()


@pytest.mark.parametrize(
    ("method", "broken"),
    [
        *((each, fail) for each in ("operator", "function", "loss", "before_update")),
        *((each, fail_afterwards) for each in ("operator", "function")),
    ],
)
def test_a_fault_of_an_observer_is_a_gap_and_the_call_runs_once(method, broken, monkeypatch):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer, x = torch.optim.SGD(model.parameters(), 1.0), torch.ones(1)
    torch.nn.init.zeros_(model.weight)
    monkeypatch.setattr(Checker, method, broken)
    with first_look() as found:
        model(x.add_(1)).backward(torch.ones(1))
        optimizer.step()
        with pytest.raises(RuntimeError, match="size"):
            torch.ones(2).add(torch.ones(3))
    assert model.weight.item() == -2
    rows = [
        each for each in found["coverage"]["unchecked"] if "ZeroDivisionError" in each["reason"]
    ]
    assert rows and all(each["gap"] and "test_undisturbed.py" in each["line"] for each in rows)
    assert found["status"] == 125


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_the_kernel_that_runs_alone_is_the_one_judged():
    def has_no_vectors(result, matrix, is_full=False, has_vectors=True, *_):
        return result.dtype == torch.float32 and not has_vectors

    change = spoiling.scaled(1.03)
    with (
        spoiling.spoilt("_linalg_svd", change, when=has_no_vectors, place=1),
        first_look() as found,
    ):
        largest = torch.linalg.svdvals(torch.eye(3))[0].item()
    assert largest == pytest.approx(1.03)
    assert [each["operator"] for each in found["findings"]] == ["svdvals"]


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_a_layer_in_inference_mode_keeps_its_kernel():
    """`matmul` folds the batch into one product only for a weight that requires a gradient."""
    layer, x = torch.nn.Linear(6, 6), torch.randn(2, 6, 4).mT
    with torch.inference_mode(), spoiling.spoilt("bmm", torch.zeros_like):
        alone = layer(x)
        with first_look() as found:
            assert torch.equal(layer(x), alone)
    assert found["status"] == 0
