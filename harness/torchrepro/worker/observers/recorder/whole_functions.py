"""Describing a public function that is recorded whole, without the data among its arguments."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call, tensor_names
from torchrepro.shared.operators import named_axes
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.references import placing
from torchrepro.worker.ops import descriptions
from torchrepro.worker.tensors.trees import map_tensors, tensors_in
from torchrepro.worker.watch.observer import LiveCall

_LENGTHS = ("input_lengths", "target_lengths")
_CUMULATIVE = "momentum"
"""A cumulative average has a new one in each step."""


def key(call: LiveCall) -> Hashable:
    given = _without_lengths(call)
    given.pop(_CUMULATIVE, None)
    device = placing.device_among(tensors_in(given)).type
    return (
        descriptions.key(call.function, (), given),
        descriptions.flags_of(call.function, device),
        *(each for each in given.values() if isinstance(each, float)),
    )


def describe(call: LiveCall) -> Call:
    given = _without_lengths(call)
    axes = named_axes.axes_of(call.name, given)
    for name in given.keys() - axes.of.keys() if axes and axes.of else ():
        # torch takes a tensor with no axes wherever it takes a number.
        given[name] = map_tensors(lambda each: each if each.dim() else each.item(), given[name])
    args = [given.pop(name) for name in list(given)[: len(call.args)]]
    found = descriptions.describe(call.function, args, given)
    # Options read better as keywords, and tensors that share memory could not change their sizes.
    names = list(found.arguments)[: len(args)]
    tensors = [
        at
        for at, name in enumerate(names, 1)
        if tensor_names(found.arguments[name]) or (axes and name in axes.of)
    ]
    apart = {name: replace(each, storage=None) for name, each in found.tensors.items()}
    return replace(found, tensors=apart, positional=max(tensors, default=0), order=0)


def lengths(call: LiveCall) -> dict[str, torch.Tensor]:
    """They are saved with the tensors, even if they were given as lists."""
    given = descriptions.by_parameter(call.function, call.args, call.kwargs)
    with isolation.isolated():
        return {name: torch.as_tensor(given[name]) for name in _LENGTHS if name in given}


def _without_lengths(call: LiveCall) -> dict[str, Any]:
    """Only whether every input is whole is kept of them, as that chooses cuDNN."""
    given = descriptions.by_parameter(call.function, call.args, call.kwargs)
    if _LENGTHS[0] not in given:
        return given
    with isolation.isolated():
        is_whole = bool((torch.as_tensor(given[_LENGTHS[0]]) == len(given["log_probs"])).all())
    lists = {name: None for name in _LENGTHS if not isinstance(given[name], torch.Tensor)}
    return {**given, **lists, "whole_inputs": is_whole}
