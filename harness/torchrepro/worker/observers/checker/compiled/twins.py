"""Tensors that stand in for the program's own, and the sandbox that tapes what is done to them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.kernels.sandbox import Sandbox
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.sources import tape
from torchrepro.worker.observers.checker.compiled.reachable import Refused
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain, why_not_plain
from torchrepro.worker.watch import nodes

_ALWAYS_COPIED_BYTES = 1 << 24
"""Beyond these, a twin shares the program's memory, and may only be read."""


@dataclass
class Twin:
    name: str
    original: torch.Tensor
    own: torch.Tensor
    leaf: torch.Tensor
    """What gets its gradient."""
    is_a_weight: bool
    is_shared: bool
    layout: tuple[Any, ...]
    grad: torch.Tensor | None = None

    @property
    def has_moved(self) -> bool:
        """As after `t_()` or an assignment to its `data`."""
        return _layout(self.own) != self.layout


class Alias(torch.autograd.Function):
    """Gives `values[0]` the history of `source`. It is no view, so it may be changed in place."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        return values.pop()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        return upstream, None


class TwinSandbox(Sandbox):
    def __init__(self, copied: Collection[bool]) -> None:
        """`copied` has True if large weights are to be copied too, and False for the rest."""
        super().__init__((), fresh=False, margins=False, choice=None)
        self.lend: Callable[[Any, str], Any] = lambda value, _: value
        self.twins: list[Twin] = []
        self.memory: dict[int, torch.Tensor] = {}
        """The tape's inputs, as they were."""
        self.tape = tape.Tape(self._keep)
        self.written: set[int] = set()
        self.reads = 0
        """How often Python has read values that rounding may have changed."""
        self.is_steered_by_chance = self.has_run_backward = self.has_subclasses = False
        self.refusal: str | None = None
        self.lacks_a_copy: bool | None = None
        """As for `copied`, if the refusal was of a write to shared memory."""
        self.strays: list[torch.Tensor] = []
        """The tensors that were read, and that nothing stood in for."""
        self.unawaited: list[torch.Tensor] = []
        """Copies that did not block. Their memory has right values, which would hide a race."""
        self._copied, self._node = copied, nodes.current()
        self._storages: dict[int, Any] = {}
        self._shared: dict[int, bool] = {}
        self._room = dict.fromkeys((False, True), _ALWAYS_COPIED_BYTES)

    def refuse(self, words: str) -> NoReturn:
        self.refusal = self.refusal or words
        raise Refused(words)

    _refuse = refuse

    def twin(self, tensor: torch.Tensor, name: str, is_a_gradient: bool = False) -> torch.Tensor:
        if not is_plain(bare := self.bare(tensor)) or storages.is_freed(tensor):
            self.refuse(f"works on {why_not_plain(tensor) or 'tensor subclasses'}")
        if self._is_own(bare):
            return tensor
        is_a_weight = is_a_gradient or isinstance(tensor, torch.nn.Parameter)
        with torch.set_grad_enabled(False):  # The plain form of `jvp` refuses `no_grad`.
            storage = self._storage(tensor, is_a_weight)
            own, leaf = (laid_over(storage, tensor) for _ in range(2))
        if tensor.requires_grad and not tensor.is_leaf:
            with torch.enable_grad():
                own = Alias.apply(leaf.requires_grad_(), [own])
                own = own if bare is tensor else own.as_subclass(type(tensor))
        else:
            own = leaf = torch.Tensor._make_subclass(type(tensor), own, tensor.requires_grad)
        is_shared = storages.identity(own) in self._shared
        found = Twin(name, tensor, own, leaf, is_a_weight, is_shared, _layout(own))
        self.twins.append(found)
        if tensor.is_leaf and tensor.grad is not None and is_plain(tensor.grad):
            own.grad = found.grad = self.twin(tensor.grad, f"{name}.grad", is_a_weight)
        return own

    def bare(self, tensor: torch.Tensor) -> torch.Tensor:
        """The plain tensor beneath a subclass that overrides functions, and no operators."""
        if type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter):
            return tensor
        with torch._C.DisableTorchFunction():
            if why_not_plain(tensor) or storages.is_freed(tensor):
                return tensor
            self.has_subclasses = True
            return laid_over(storages.of(tensor), tensor)

    def release(self) -> None:
        self.twins, self.strays, self.unawaited = [], [], []
        self.memory, self._storages, self._node = {}, {}, None

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        self._own.add(storages.identity(tensor))
        return tensor

    def read(self, tensor: torch.Tensor, may_write: bool = False) -> None:
        """By Python, whose further course may depend on the values."""
        with torch._C.DisableTorchFunction():
            if not is_plain(tensor) or (may_write and not self._is_own(tensor)):
                self.refuse("hands a tensor to NumPy")
            slot = self.tape.slot_of(tensor)
        self.reads += may_write or slot in self.tape.rounded or self._is_backward()
        self.is_steered_by_chance |= slot in self.tape.drawn
        # In 16 bits a compiled run may rightly read quite another number.
        self.is_steered_by_chance |= slot in self.tape.rounded and self.tape.has_halves

    def handle(self, call: OpCall) -> Any:
        if not (call.written or all(map(is_plain, call.tensors))):
            call = call.mapped(self.bare)
        if not all(map(is_plain, call.tensors)):
            self.refuse(f"calls {call.name}")
        if call.traits.is_custom:  # The operators that its Python calls are taped in its place.
            owner = identities.owner(call.operator.function)
            if not (identities.definition_of(owner) or call.name in identities.implementations):
                self.refuse(f"calls {call.name}")
            for each in call.written:
                self._before_writing(each)
            self.lend(tuple(identities.functions_of(owner)), call.name)
            return self._enter(call)
        self.has_run_backward |= self._is_backward()
        if call.traits.gives_number:
            self.read(call.tensors[0])
        elif tape.has_tag(call, "dynamic_output_shape"):
            masks = [each for each in call.tensors[1:] if each.dtype is torch.bool]
            for each in masks if call.tensors[1:] else call.tensors:
                self.read(each)
        for each in call.written if not tape.has_tag(call, "inplace_view") else ():
            self._before_writing(each)
        result = self.tape.record(call, lambda: super(TwinSandbox, self).handle(call))
        self.unawaited += [result] if call.arguments.get("non_blocking") else []
        return result

    def _is_backward(self) -> bool:
        return nodes.current() is not self._node

    def _before_writing(self, tensor: torch.Tensor) -> None:
        if (is_a_weight := self._shared.get(storages.identity(tensor))) is not None:
            self.lacks_a_copy = is_a_weight
            self.refuse("writes to more memory than can be copied")
        slot = self.tape.view(tensor).slot
        if slot in self.memory and slot not in self.written and self._is_own(tensor):
            self.memory[slot] = self.memory[slot].clone()
        self.written.add(slot)

    def _keep(self, slot: int, tensor: torch.Tensor) -> None:
        self.memory[slot] = tape.flat(tensor)
        if not self._is_own(tensor) and storages.identity(tensor) not in self._shared:
            self.strays.append(tensor)

    def _storage(self, tensor: torch.Tensor, is_a_weight: bool) -> Any:
        if (key := storages.identity(tensor)) not in self._storages:
            size = storages.of(tensor).nbytes()
            has_room = is_a_weight in self._copied and placing.fits(size // 8, tensor.device)
            if has_room or size <= self._room[is_a_weight]:
                self._room[is_a_weight] -= size * (not has_room)
                self._storages[key] = storages.of(self.adopt(storages.as_bytes(tensor).clone()))
            else:
                self._storages[key], self._shared[key] = storages.of(tensor), is_a_weight
        return self._storages[key]

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return super()._is_own(tensor) and storages.identity(tensor) not in self._shared

    def _with_margin(self, made: torch.Tensor, call: OpCall) -> torch.Tensor:
        return made.zero_() if call.traits.is_uninitialised and is_plain(made) else made

    def _launch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.refuse("launches a Triton kernel")

    _tune = _launch


def laid_over(storage: Any, like: torch.Tensor) -> torch.Tensor:
    own = torch.empty(0, dtype=like.dtype, device=like.device)
    own.set_(storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(own, like.is_conj())
    torch._C._set_neg(own, like.is_neg())
    return own


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storages.identity(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
