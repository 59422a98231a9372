"""A run with more rounding than the program has, which shows how far rounding can move a point."""

from __future__ import annotations

import functools
import random
from typing import Any

import torch

from torchrepro.shared.logs.meeting_log import LEAST_NOISE, Rounds
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.noise import narrow_runs
from torchrepro.worker.observers.following import tensors
from torchrepro.worker.observers.following.models import ModelPoints
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed

_EXACT = (Kind.VIEW, Kind.CONSTANT, Kind.RANDOM, Kind.MOVE)
_BLOCK = 1 << 22
_offsets = random.Random(0)


class Control(ModelPoints):
    """It works in place and in each result's own dtype, since the model may fill its device."""

    def wants(self, step: int) -> bool:
        return True

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        returned = proceed()
        is_wide = isinstance(returned, torch.Tensor) and returned.element_size() > 2
        if not hasattr(call.function, "_schema") or (self._is_updating and is_wide):
            return returned
        invocation = OpCall.bind(call.function, call.args, call.kwargs)
        learns = torch.is_grad_enabled() and any(e.requires_grad for e in invocation.tensors)
        if invocation.kind in _EXACT or not (learns or self._watch.regions.is_inside):
            return returned
        made = {id(each): each for each in (*tensors_in(returned), *invocation.written)}.values()
        results = [each for each in made if tensors.is_plain(each) and each.is_floating_point()]
        worked_in = narrow_runs.format_of(invocation, results)
        roundoff = FORMATS[worked_in].roundoff
        if self._is_updating:  # The weights must stay those of the other runs.
            is_coarse = roundoff > LEAST_NOISE
            results = [e for e in results if is_coarse and tensors.memory(e) not in self._weights]
        elif results:
            self._watch.write_once(Rounds(worked_in))
        for each in results:
            _perturb(each, max(roundoff, LEAST_NOISE))
        return returned


def _perturb(tensor: torch.Tensor, strength: float) -> None:
    """No value passes a whole number, so masks and counts stay, and a probability stays one."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        dense = tensor.data.permute(sorted(range(tensor.dim()), key=lambda e: -tensor.stride()[e]))
        for part in dense.view(-1).split(_BLOCK) if dense.is_contiguous() else ():
            first = _offsets.randrange(_BLOCK // 4)
            noise = _noise(part.device, part.dtype)[first : first + len(part)]
            torch.clamp(
                part.addcmul(part, noise, value=strength), part.floor(), part.ceil(), out=part
            )


@functools.cache
def _noise(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    own = torch.Generator().manual_seed(0)
    draws = torch.rand(_BLOCK + _BLOCK // 4, generator=own, dtype=torch.float32, device="cpu")
    return draws.mul_(2).sub_(1).to(device, dtype)


observer = Control
