from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, case

Weights = dict[str, torch.Tensor]


def four_blocks(x: torch.Tensor, w: Weights) -> torch.Tensor:
    for block in range(4):
        x = F.conv2d(x, w[f"conv{block}.weight"], w[f"conv{block}.bias"], padding=1)
        x = F.batch_norm(x, None, None, w[f"norm{block}.weight"], w[f"norm{block}.bias"], True)
        x = F.max_pool2d(F.relu(x), 2)
    return F.linear(x.flatten(1), w["head.weight"], w["head.bias"])


def one_filter(x: torch.Tensor, w: Weights) -> torch.Tensor:
    x = F.conv2d(x, w["conv.weight"], w["conv.bias"])
    return F.linear(x.flatten(1), w["head.weight"], w["head.bias"])


@case(
    source="https://github.com/pytorch/pytorch/issues/2419",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    family="conv",
    differs="The report gives no image size, ways, shots or step size; these are usual for MAML.",
    workaround="Turn cuDNN off for the inner step.",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "tiny": {"tiny": True, "rate": 0.01}},
)
def maml_second_order(
    make: Make, *, ways: int = 5, shots: int = 5, rate: float = 0.4, tiny: bool = False
) -> Step:
    """One MAML step: backward through an inner gradient update of a convolutional network."""
    layers = nn.ModuleDict()
    if tiny:
        layers.update({"conv": nn.Conv2d(1, 3, 2), "head": nn.Linear(3, 2)})
        forward, shape, classes = one_filter, (1, 1, 2, 2), 2
    else:
        for block in range(4):
            layers[f"conv{block}"] = nn.Conv2d(64 if block else 1, 64, 3, padding=1)
            layers[f"norm{block}"] = nn.BatchNorm2d(64)
        layers["head"] = nn.Linear(64, ways)
        forward, shape, classes = four_blocks, (ways * shots, 1, 28, 28), ways
    weights: Weights = dict(make.module(layers).named_parameters())
    support, query = make.rand(shape), make.rand(shape)
    labels = make.tensor(torch.arange(shape[0]) % classes)

    def step() -> dict[str, torch.Tensor]:
        inner = F.cross_entropy(forward(support, weights), labels)
        grads = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        updated = {name: w - rate * grad for (name, w), grad in zip(weights.items(), grads)}
        loss = F.cross_entropy(forward(query, updated), labels)
        return {"loss": loss, **make.grads(loss, weights, torch.ones_like(loss))}

    return step
