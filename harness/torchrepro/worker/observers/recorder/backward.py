"""Following a recorded function into its backward passes, through hooks on its autograd nodes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchrepro.worker.observers.recorder.passes import CallRun, Passes
from torchrepro.worker.ops import descriptions
from torchrepro.worker.tensors import plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes


def follow(passes: Passes, run: CallRun, arguments: Any, result: Any) -> None:
    outputs = list(enumerate(tensors_in(result)))
    for node in nodes.made(result, nodes.of(arguments)):
        slots = [(index, each.output_nr) for index, each in outputs if each.grad_fn is node]
        _hook(node, passes, run, 1, slots)


def _hook(node: Any, passes: Passes, run: CallRun, order: int, slots: Any = ()) -> None:
    node.register_prehook(functools.partial(_before, passes, run, order, slots))
    node.register_hook(functools.partial(_after, passes, run))


def _before(
    passes: Passes, run: CallRun, order: int, slots: Sequence[tuple[int, int]], gradients: Any
) -> None:
    """`slots` pairs the place of an output in the call's results with that among the gradients."""
    if not passes.is_on:
        return
    with torch._C.DisableTorchFunction():
        for index, slot in slots:
            if gradients[slot] is not None and not plain.why_not_plain(gradients[slot]):
                run.gradients[str(index)] = descriptions.layout(gradients[slot])
                if passes.settings.save_tensors:
                    run.values[f"gradient{index}"] = gradients[slot].detach()
    passes.enter_backward(run, order)


def _after(passes: Passes, run: CallRun, results: Any, gradients: Any) -> None:
    if not passes.is_on:
        return
    passes.leave_backward(run)
    if torch.is_grad_enabled():  # Under create_graph=True, these are differentiated in turn.
        for node in set(nodes.of(results)) - {None, *nodes.of(gradients)}:
            _hook(node, passes, run, 2)
