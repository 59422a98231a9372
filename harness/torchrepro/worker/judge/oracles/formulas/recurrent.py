"""oneDNN's and cuDNN's recurrent layers, by torch's native ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls.op_call import OpCall

_LAYERS = ("rnn_relu", "rnn_tanh", "lstm", "gru")
"""By cuDNN's number for each."""
_GATES = (1, 1, 4, 3)


def compute(call: OpCall) -> tuple[Any, ...]:
    if not call.traits.is_gpu_only:
        if call.traits.is_backward:
            return tuple(_gradients(call, _onednn_layer, call.tensors[:7]))
        return *_onednn_layer(call, call.tensors[:7]), None
    if not call.traits.is_backward:
        results = _cudnn_layers(call, _cudnn_inputs(call))
        return *results, *[None] * (5 - len(results))
    found = _gradients(call, _cudnn_layers, _cudnn_inputs(call))
    count = len(call.arguments["weight"])
    return *[*found[:-count], None][:3], found[-count:]


def _onednn_layer(call: OpCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One direction of one LSTM layer, whose input always has time first."""
    x, *weights, hidden, cell = tensors
    has_biases, is_reversed = call.arguments["has_biases"], call.arguments["reverse"]
    state = [each.reshape(1, *each.shape[-2:]).to(x.dtype) for each in (hidden, cell)]
    weights = [each.to(x.dtype) for each in weights[: 4 if has_biases else 2]]
    with flags.plain_kernels():
        y, *last = torch.lstm(
            x.flip(0) if is_reversed else x, state, weights, has_biases, 1, 0.0, False, False, False
        )
    return [y.flip(0) if is_reversed else y, last[0].view(hidden.shape), last[1].view(cell.shape)]


def _cudnn_layers(call: OpCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    given = call.arguments
    name = _LAYERS[given["mode"]]
    x, *rest = tensors
    state, weights = (rest[:2], rest[2:]) if name == "lstm" else (rest[0], rest[1:])
    has_biases = given["weight_stride0"] >= 4
    weights = _as_matrices(weights, given, has_biases)
    options = (has_biases, given["num_layers"], 0.0, False, given["bidirectional"])
    layers = getattr(torch, name)
    with flags.plain_kernels():
        if sizes := given["batch_sizes"]:
            return list(layers(x, torch.tensor(sizes, device="cpu"), state, weights, *options))
        return list(layers(x, state, weights, *options, given["batch_first"]))


def _as_matrices(
    weights: Sequence[torch.Tensor], given: Mapping[str, Any], has_biases: bool
) -> list[torch.Tensor]:
    """Autocast hands cuDNN each weight as one column of a flat buffer."""
    rows = _GATES[given["mode"]] * given["hidden_size"]
    biases = [(rows,)] * (2 if has_biases else 0)
    projection = [(given["proj_size"], -1)] if given["proj_size"] else []
    shapes = itertools.cycle([(rows, -1), (rows, -1), *biases, *projection])
    return [each.reshape(shape) for each, shape in zip(weights, shapes)]


def _cudnn_inputs(call: OpCall) -> list[torch.Tensor]:
    given = call.arguments
    state = [given["hx"], given["cx"]] if _LAYERS[given["mode"]] == "lstm" else [given["hx"]]
    return [given["input"], *state, *given["weight"]]


def _gradients(
    call: OpCall,
    layer: Callable[[OpCall, Sequence[torch.Tensor]], list[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
) -> list[torch.Tensor | None]:
    upstream = [call.arguments[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    leaves = [each.detach().requires_grad_() for each in inputs]
    with isolation.differentiating():
        pairs = [(y, g) for y, g in zip(layer(call, leaves), upstream) if g is not None]
        results, given = [y for y, _ in pairs], [g.reshape(y.shape).to(y.dtype) for y, g in pairs]
        return list(torch.autograd.grad(results, leaves, given, allow_unused=True))
