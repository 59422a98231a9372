"""The calls that would take other kernels under the operator mode, and so run outside it."""

from __future__ import annotations

import torch

from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Rerouted
from torchrepro.worker.backend import flags
from torchrepro.worker.tensors.plain import why_not_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall


def in_forward(call: LiveCall) -> bool:
    when = traits_of(call.name).rerouted
    tensors = tensors_in((call.args, call.kwargs)) if when else []
    if not tensors or any(map(why_not_plain, tensors)) or call.kwargs.get("out") is not None:
        return False
    if when is Rerouted.ALWAYS:
        return True
    if when is Rerouted.UNDER_AUTOCAST:
        return bool(flags.autocast(tensors[0].device.type))
    if torch.is_grad_enabled() and tensors[0].requires_grad:
        return False
    if when is Rerouted.AS_SPECTRAL_NORM:
        order, axes = [*call.args[1:3], None, None][:2]
        order = call.kwargs.get("ord", call.kwargs.get("p", order))
        is_of_a_matrix = tensors[0].dim() > 1 and not isinstance(call.kwargs.get("dim", axes), int)
        return order == "nuc" or (is_of_a_matrix and "p" not in call.kwargs and order in (2, -2))
    return when is Rerouted.WITHOUT_GRADIENT


def in_backward(call: LiveCall) -> bool:
    when = traits_of(call.name).rerouted
    if when is Rerouted.IN_VALUE_GRADIENT:
        return any(each.requires_grad for each in tensors_in((call.args[1:], call.kwargs)))
    return when is Rerouted.IN_GRADIENT
