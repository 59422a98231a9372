"""What an observer is shown of a running program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.ops.functions import short_name
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.watch import nodes

Proceed = Callable[[], Any]


@dataclass
class LiveCall:
    """A call that the program is about to make, with its real arguments."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    place: Callable[[], CallSite]
    eager: Any = None
    """For a compiled graph, the `GraphModule` that it was made from."""
    is_whole: bool = False
    """For a function that runs with no operator shown, as it would take other kernels then."""
    note: Call | None = None
    """What an observer leaves on a function, and `Watch.note` gives back in its backward pass."""
    source: Source | None = None

    @property
    def name(self) -> str:
        return short_name(self.function)

    def pinned(self) -> LiveCall:
        """For a report that is made later: it keeps its line, and none of the program's tensors."""
        place = self.place()
        return LiveCall(self.function, (), {}, lambda: place)


class LiveKernel(LiveCall):
    """A call of a kernel that is not torch's. `function` makes it again, past the watch."""

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        place: Callable[[], CallSite],
        kind: KernelKind,
        owner: Any,
    ) -> None:
        super().__init__(function, args, kwargs, place)
        self.kind, self.owner = kind, owner
        self.wants_gradients, self.born = torch.is_grad_enabled(), nodes.count()
        self.is_owed = False
        """An observer sets this to be shown the next such call too, even in a quiet step."""
        self.is_unanswered = False
        """And this, if the call is left to be a gap."""

    @property
    def name(self) -> str:
        return self.owner if isinstance(self.owner, str) else identities.name_of(self.owner)

    @property
    def data(self) -> dict[str, Any]:
        """Its keywords, without those that only steer a launch."""
        steering = ("grid", "warmup") if self.kind is KernelKind.LAUNCH else ()
        return {name: each for name, each in self.kwargs.items() if name not in steering}


class SourceKind(Enum):
    COMPILED = auto()
    EXPORTED = auto()
    PACKAGE = auto()
    """No operator is shown inside, so it is a gap unless its source is at hand."""
    TRANSFORM = auto()


@dataclass(frozen=True)
class Source:
    """Plain Python that must give the results of a call."""

    function: Any
    owner: Any
    """The program's own function or object, by which its calls are counted."""
    kind: SourceKind = SourceKind.COMPILED
    name: str = "torch.compile"
    part: Callable[[Any], Any] | None = None
    """Cuts the call's result down to what `function` computes."""
    find: Callable[[], Any] | None = None
    """In the place of `function`. It gives None once nothing stands for the call."""


class Capture:
    """Follows the capture of one CUDA graph, in which nothing may wait for the GPU."""

    is_opaque = False
    """Whether it holds work that no operator shows."""

    def operator(self, function: Any, args: Any, kwargs: dict[str, Any], proceed: Proceed) -> Any:
        return proceed()

    def end(self) -> None: ...


class Observer:
    """`operator`, `function` and `graph` return what the program is to get: `proceed()`.

    If a method raises, the call is written down as unseen, and the program goes on.
    """

    samples = False
    """Whether calls that differ only in their sizes from earlier ones may run unseen."""

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        """A call below autograd, in the forward pass, the backward pass or an optimizer."""
        return proceed()

    def wrapped(self, call: LiveCall, proceed: Proceed) -> Any:
        """An operator on a tensor subclass, whose own operators are shown while it proceeds."""
        return proceed()

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        """An outermost public function. Its operators are shown while it proceeds."""
        return proceed()

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        """A run of a graph that `torch.compile` made. No operator is shown inside."""
        return proceed()

    def compiled(self, call: LiveCall, proceed: Proceed) -> Any:
        """An outermost call of compiled, exported or transformed code, with its `call.source`."""
        return proceed()

    def before_capture(self) -> None: ...

    def begin_capture(self, graph: Any) -> Capture:
        """Asked of the first observer that has `replay`."""
        return Capture()

    def replay(self, call: LiveCall, proceed: Proceed) -> Any:
        """Of the program's own CUDA graph, which is `call.function`."""
        return proceed()

    def graphed(self, call: LiveCall, proceed: Proceed) -> Any:
        """A call of what `make_graphed_callables` has made."""
        return proceed()

    def kernel(self, call: LiveKernel, proceed: Proceed) -> Any:
        """An `autograd.Function`, a Triton launch, an extension's function, or a callable that has
        a reference. Those inside it are shown while it proceeds."""
        return proceed()

    def wants(self, step: int) -> bool:
        """Whether all of this step is to be shown, even the parts that have brought no new call."""
        return False

    def wants_lengths(self, lengths: set[int]) -> bool:
        """If it samples: whether to show the rest of this step, which has these new sizes."""
        return True

    def before_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Before a model's forward pass, shown or not."""

    def loss(self, tensors: Sequence[torch.Tensor]) -> None:
        """Before each outermost `backward()`."""

    def after_backward(self) -> None: ...

    def output(self, module: torch.nn.Module, result: Any) -> None:
        """After each call of a model that is not being trained."""

    def before_update(self, optimizer: Any) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def forked(self) -> None:
        """In a forked child, which has a log of its own."""

    def raised(self, error: BaseException) -> None:
        """The exception that ends the program, before `close`."""

    def close(self, interrupted: bool) -> None: ...
