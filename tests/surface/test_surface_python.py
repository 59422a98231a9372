"""The names that a case or a notebook imports."""

import inspect
import re
import typing
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from surface_support import CHECKOUT, missing

import torchrepro
from torchrepro import Control, Make, Step, Tolerance, Variant, capture, case, check

MAKE_METHODS = [
    *("randn", "rand", "randint", "tensor", "module", "grads", "cotangent"),
    *("autocast", "dtype", "cap_memory", "skip", "note"),
]


def parameters(name, function):
    """A line for each way to pass each parameter, so that a new parameter breaks no line."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind is each.VAR_POSITIONAL:
            yield f"{name}: any number of arguments"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}: argument {position}, {each.name}{default}"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}: keyword {each.name}{default}"


def test_the_package_under_test_is_this_checkouts():
    assert Path(torchrepro.__file__).resolve().is_relative_to(CHECKOUT)


def test_exported_names():
    assert {"Control", "Make", "Step", "Tolerance", "Variant", "case"} <= set(torchrepro.__all__)
    assert re.match(r"\d+\.\d+\.\d+", torchrepro.__version__)
    assert typing.get_origin(Step) is Callable


def test_entry_points():
    lines = (CHECKOUT / "pyproject.toml").read_text().splitlines()
    assert 'torchrepro = "torchrepro.cli:main"' in lines
    assert '"torchrepro.plugin" = "torchrepro.plugin"' in lines


def test_parameters_and_their_defaults():
    functions = {f"make.{name}": getattr(Make(), name) for name in MAKE_METHODS}
    functions |= {"Control": Control, "Tolerance": Tolerance, "Variant": Variant}
    functions |= {"capture": capture, "check": check}
    found = [line for name, each in functions.items() for line in parameters(name, each)]
    assert missing("parameters", found) == []


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("kind", ["bug", "limit", "model"]),
        ("reference", ["cpu", "same-device", None, lambda make: None]),
        ("devices", ["cpu", "cuda", ["cpu", "cuda"]]),
        ("heavy", [False, True, "cpu", "cuda"]),
        ("attention", ["cudnn", "flash", "efficient", "math"]),
        ("precision", ["float64", "float32", "tf32", "float16", "bfloat16"]),
    ],
)
def test_an_option_of_case_takes_its_values_and_refuses_others(option, values):
    def function(make):
        return dict

    for value in values:
        assert case(**{option: value})(function) is function
    with pytest.raises(ValueError, match="nonsense"):
        case(**{option: "nonsense"})


def test_case_refuses_an_unknown_option():
    with pytest.raises(TypeError, match="nonsense"):
        case(nonsense=1)


def test_what_make_gives():
    make = Make()
    assert (make.device, make.is_reference, make.data) == (torch.device("cpu"), False, None)
    x, layer = make.randn(3, 2, requires_grad=True), make.module(torch.nn.Linear(2, 1))
    assert torch.equal(x, Make().randn(3, 2))
    assert list(make.grads(layer(x), {"x": x})) == ["grad_x"]
    assert list(make.grads(layer(x), layer)) == ["grad_weight", "grad_bias"]
    assert torch.equal(make.grads(x * 1, {"x": x})["grad_x"], make.cotangent(x))
    assert make.randint(5, 6, (2,)).tolist() == [5, 5]
    assert make.tensor([1.0], make.dtype(torch.float16)).dtype == torch.float16
    with make.autocast():
        assert layer(x).dtype == torch.bfloat16


def test_capture_in_a_notebook_writes_a_case_that_runs(shell):
    with capture(shell.folder / "case_model.py"):
        torch.nn.Conv2d(2, 2, 1)(torch.ones(1, 2, 4, 4))
    shell.run("torchrepro run case_model.py --mode cpu-native --no-timing")
    assert {each["outcome"] for each in shell.records()[1:-1]} == {"pass"}
