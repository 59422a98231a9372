"""A run with more rounding than the program has, which shows how far rounding can move a point."""

from __future__ import annotations

import functools
import random
from typing import Any

import torch

from torchrepro.shared.logs.meeting_log import LEAST_NOISE, Chooses, Rounds
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.noise import choices, narrow_runs
from torchrepro.worker.observers.following import tensors
from torchrepro.worker.observers.following.models import ModelPoints
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed

_EXACT = (Kind.VIEW, Kind.CONSTANT, Kind.RANDOM, Kind.MOVE)
_STRENGTH = 1.25
"""With less, a value just above a power of two always rounds back to itself."""
_BLOCK, _SAMPLE = 1 << 22, 255
_offsets = random.Random(0)


class Control(ModelPoints):
    """It works in place and in each result's own dtype, since the model may fill its device."""

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        returned = proceed()
        is_wide = isinstance(returned, torch.Tensor) and returned.element_size() > 2
        if not hasattr(call.function, "_schema") or (self._is_updating and is_wide):
            return returned
        invocation = OpCall.bind(call.function, call.args, call.kwargs)
        learns = torch.is_grad_enabled() and any(e.requires_grad for e in invocation.tensors)
        if not (learns or self._watch.regions.is_inside):
            return returned
        if not self._is_updating and choices.is_choice(invocation):
            self._watch.write_once(Chooses())
        if invocation.kind in _EXACT:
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
        cancels = invocation.traits.family in (Family.MATRIX, Family.CONVOLUTION)
        for each in results:
            # A product in 16 bits adds up in 32, and rounds only its result.
            _perturb(
                each, max(_STRENGTH * roundoff, LEAST_NOISE), cancels and each.element_size() > 2
            )
        return returned


def _perturb(tensor: torch.Tensor, strength: float, cancels: bool) -> None:
    """Whole numbers stay, as masks and counts must. A sum whose terms cancel can change sign."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        dense = tensor.data.permute(sorted(range(tensor.dim()), key=lambda e: -tensor.stride()[e]))
        for part in dense.view(-1).split(_BLOCK) if dense.is_contiguous() and dense.numel() else ():
            first = _offsets.randrange(_BLOCK // 4)
            noise = _noise(part.device, part.dtype)[first : first + len(part)]
            size = part.abs().nan_to_num_(0.0, 0.0)
            if cancels:
                size += size[:: len(part) // _SAMPLE | 1].median()
                part.addcmul_(size.mul_(part != part.floor()), noise, value=strength)
            else:  # A probability stays one.
                moved = part.addcmul(size, noise, value=strength)
                torch.clamp(moved, part.floor(), part.ceil(), out=part)


@functools.cache
def _noise(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    own = torch.Generator().manual_seed(0)
    draws = torch.rand(_BLOCK + _BLOCK // 4, generator=own, dtype=torch.float32, device="cpu")
    return draws.mul_(2).sub_(1).to(device, dtype)


observer = Control
