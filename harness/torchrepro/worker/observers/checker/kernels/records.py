"""What is kept of a kernel's calls: of each distinct one, and of each that is under way."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.judge.kernels import rows
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.judge.kernels.well_known import Formula
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.observers.checker.kernels.overwrites import WeakView
from torchrepro.worker.observers.checker.registry import SeenCall
from torchrepro.worker.ops.kernels import judging
from torchrepro.worker.tensors import storages

_MOST_BYTES_ON_A_GPU = 1 << 26
"""Larger copies wait for the backward pass on the host, as the program's peak lies in between."""


@dataclass(eq=False)
class SeenKernel:
    """A distinct call at one line."""

    owner: Any
    place: CallSite
    forward: SeenCall
    backward: SeenCall | None = None
    tries: int = 0
    """How many of its runs were copied since one last got to a backward pass."""
    waiting: tuple[weakref.ref[Frame], int] | None = None
    """The run whose copies wait for its backward pass, and its step."""
    refusal: Judgement | None = None
    """Why its last run could not be made again."""
    needs_backward: bool = False
    leaks: int = 0
    """How many of its runs have been judged since one left memory unwritten."""
    formulas: Sequence[Formula] = ()
    """Those that its forward pass met."""
    overwrites: tuple[str, ...] = ()
    overwrites_later: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """What each pass changes behind autograd's back. In other strides it may work on a copy."""
    parts: dict[str, tuple[slice, ...]] = field(default_factory=dict)
    """Of each tensor in `overwrites`, the block that its last judged run changed."""
    written: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()
    """The arguments of a bare launch on which its results depend smoothly."""
    described: Call | None = None
    """For a case of its overwriting, whose reader comes when the copies are gone."""

    @property
    def owes_backward(self) -> bool:
        is_done = self.backward is not None and self.backward.is_judged
        return self.needs_backward and not (is_done or self.forward.is_faulty)


@dataclass(eq=False)
class Frame:
    """One run of a kernel. It answers for the kernels that run inside it, in either pass."""

    seen: SeenKernel | None
    launches: dict[str, None] = field(default_factory=dict)
    is_opaque: bool = False
    is_native: bool = False
    """Whether compiled code ran in it, of which nothing can be seen."""
    copies: KernelCall | None = None
    devices: dict[int, torch.device] = field(default_factory=dict)
    views: dict[str, WeakView] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    """The name of each tensor among its positional arguments, as its node has an edge for each."""
    places: dict[int, int] = field(default_factory=dict)
    """For each output of its node, the number among the floating-point results."""
    upstream: dict[int, torch.Tensor] = field(default_factory=dict)
    leaves: dict[str, tuple[torch.Tensor, int]] = field(default_factory=dict)
    """Its arguments that outlive a step, such as weights and buffers, with their versions."""
    state: Any = None
    picked: Sequence[int] = ()
    """If only a part of it is judged, the rows that were copied. The batch's last is among them."""

    def part(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.picked or (size := self.picked[-1] + 1) not in tensor.shape:
            return tensor.detach()
        places = torch.tensor(self.picked, device=tensor.device)
        return tensor.detach().index_select(tensor.shape.index(size), places)

    def copy(self, call: FunctionCall, fresh: Named, *, is_launch: bool) -> None:
        """Raises `TooLarge` if not even a part of it would fit."""
        try:
            self.copies = copied(call, fresh, is_launch=is_launch)
        except placing.TooLarge:
            picked = [] if is_launch or fresh else rows.ends(call.tensors)
            if not (picked and KernelCall(call).may_resize(picked[-1] + 1)):
                raise
            self.picked = picked
            self.copies = replace(copied(call.copy(self.part), {}, is_launch=False), is_part=True)

    def put_aside(self) -> None:
        assert self.copies
        tensors = self.copies.call.tensors.values()
        if sum(len(storages.span(each)) for each in tensors if each.is_cuda) > _MOST_BYTES_ON_A_GPU:
            self._move(lambda each: placing.HOST)

    def bring_back(self) -> KernelCall:
        if self.devices:
            devices = self.devices
            self._move(lambda each: devices[id(each)])
        copies, self.copies = self.copies, None
        assert copies
        return copies

    def _move(self, where: Any) -> None:
        assert self.copies
        memories: dict[int, Any] = {}
        self.devices = {}

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            key, device = storages.identity(tensor), where(tensor)
            if key not in memories:
                memories[key] = storages.of(storages.as_bytes(tensor).to(device))
            own = tensor.new_empty(0, device=device)
            own.set_(memories[key], tensor.storage_offset(), tensor.shape, tensor.stride())
            self.devices[id(own)] = tensor.device
            return own

        self.copies = replace(self.copies, call=self.copies.call.copy(moved))


def copied(call: FunctionCall, fresh: Named, *, is_launch: bool) -> KernelCall:
    """Raises `TooLarge` if judging it would not fit."""
    tensors = [each.detach() for each in call.tensors.values()]
    wholes = judging.whole_memories(tensors) if is_launch else []
    if not placing.fits(sum(each.numel() for each in wholes or tensors), call.device):
        raise placing.TooLarge
    copy = storages.copier([*wholes, *tensors])
    return KernelCall(
        call.copy(lambda each: copy(each.detach())),
        draws=[each.get_state() for each in isolation.generators(call.device)],
        fresh=fresh,
        memories=list(map(copy, wholes)) if is_launch else None,
    )
