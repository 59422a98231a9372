"""Random operators, as the overloads whose support and distribution the judge knows."""

from __future__ import annotations

from typing import Any

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, generates

_FILLS: dict[str, tuple[str, dict[str, tuple[float, ...]]]] = {
    "uniform": ("default", {"from": (-3.0, 0.0), "to": (0.5, 1.0, 100.0)}),
    "normal": ("default", {"mean": (0.0, -5.0), "std": (0.02, 1.0, 30.0)}),
    "log_normal": ("default", {"mean": (0.0, 1.0), "std": (0.25, 1.0)}),
    "exponential": ("default", {"lambd": (0.1, 1.0, 50.0)}),
    "cauchy": ("default", {"median": (0.0, 2.0), "sigma": (0.5, 1.0)}),
    "geometric": ("default", {"p": (0.05, 0.5, 0.99)}),
    "bernoulli": ("float", {"p": (0.0, 0.01, 0.5, 1.0)}),
    "random": ("from", {"from": (-7, 0), "to": (1, 2, 100)}),
}
"""Each one's overload, and the choices for its arguments."""
_CHANCES = ((0.0, 1.0), (0.0, 0.01), (0.9, 1.0))
_SIZES = ((0.1, 1.0), (1.0, 9.0), (10.0, 200.0))
"""The kernels change their methods at 1 and at 10."""
_OF_TENSORS: dict[str, tuple[str, dict[str, Any], dict[str, tuple[Any, ...]]]] = {
    "normal": ("Tensor_Tensor", {"mean": _SIZES, "std": _SIZES}, {}),
    "bernoulli": ("default", {"self": _CHANCES}, {}),
    "poisson": ("default", {"self": _SIZES}, {}),
    "binomial": ("default", {"count": ((1, 1), (9, 9), (200, 200)), "prob": _CHANCES}, {}),
    "_standard_gamma": ("default", {"self": _SIZES}, {}),
    "_sample_dirichlet": ("default", {"self": _SIZES}, {}),
    "multinomial": (
        "default",
        {"self": _SIZES},
        {"num_samples": (1, 2, 300), "replacement": (False, True)},
    ),
    "native_dropout": ("default", {"input": _SIZES}, {"p": (0.0, 0.1, 0.9, 1.0), "train": (True,)}),
}
"""These have the ranges of their tensors too."""


@generates(*sorted({*_FILLS, *_OF_TENSORS}), weight=0.7)
def random_call(name: str, draw: CallSampler) -> Call:
    shape = draw.sizes(draw.one(1, 2) if name == "multinomial" else draw.one(1, 2, 4), 1)
    ranges: dict[str, Any] = {"self": (None,)}
    if name in _FILLS and (name not in _OF_TENSORS or draw.chance()):
        name, (overload, numbers) = f"{name}_", _FILLS[name]
    else:
        overload, ranges, numbers = _OF_TENSORS[name]
    tensors = {k: draw.tensor(*shape, within=draw.one(*v), grad=False) for k, v in ranges.items()}
    chosen = {key: draw.one(*choices) for key, choices in numbers.items()}
    return draw.call(f"aten.{name}.{overload}", **tensors, **chosen)
