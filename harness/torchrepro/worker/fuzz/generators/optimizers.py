"""Steps of each optimizer, in its plain, foreach and fused forms."""

from __future__ import annotations

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, generates

_OPTIONS: dict[str, dict[str, object]] = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {"amsgrad": True},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {"rho": 0.5},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "ASGD": {},
}
_FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
# With one gradient in both steps, Adam's update would not depend on its size.
_STEPS = """\
def {name}(weights, gradients):
    optimizer = torch.optim.{name}(weights, {options})
    for _ in range(2):
        for weight, gradient in zip(weights, gradients):
            weight.grad = gradient.add_(-0.375)
        optimizer.step()
    return weights
"""


@generates(*_FUSED, weight=2)
@generates(*sorted(_OPTIONS.keys() - set(_FUSED)), weight=0.5)
def steps(name: str, draw: CallSampler) -> Call:
    if draw.dtype == "float16":  # The default epsilon is zero in it.
        draw.dtype = "float32"
    options = {**_OPTIONS[name], "weight_decay": 0.125, "maximize": True}
    chosen = {"lr": 0.25, **{key: value for key, value in options.items() if draw.chance(0.4)}}
    form = "fused" if name in _FUSED and draw.chance(0.6) else "foreach"
    chosen[form] = form == "fused" or draw.chance(0.7)
    shapes = [draw.sizes(draw.one(1, 2, 2, 4)) for _ in range(draw.one(1, 2, 3))]
    written = ", ".join(f"{key}={value}" for key, value in chosen.items())
    return draw.program(
        _STEPS.format(name=name, options=written),
        weights=[draw.tensor(*shape, grad=False) for shape in shapes],
        gradients=[draw.tensor(*shape, within=(1, 3), grad=False) for shape in shapes],
    )
