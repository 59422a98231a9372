"""Which axes of a sample to resize together. Torch refuses the guesses that are not valid."""

from __future__ import annotations

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.call_changes import Axes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.fuzz.drawing import CallSampler

_OWN_VALUES = ("a matrix", "a definite matrix", "an order")


def needs_own_values(operator: str) -> bool:
    """Whether random values would make its call invalid, or its problem ill-posed."""
    return traits_of(operator).needs in _OWN_VALUES


def draw_axes(call: Call, draw: CallSampler) -> Axes:
    """A guess at axes that belong together. Of matrices with a structure, only the batch."""
    tensors = {name: each for name, each in call.tensors.items() if each.shape}
    if not tensors or call.traits.needs == "an order":
        return {}
    shape = draw.one(*tensors.values()).shape
    if needs_own_values(call.operator):
        has_a_matrix = len(shape) > 2 and shape[0]  # An empty batch has no values to repeat.
        return call_changes.at(call, 0, shape[0]) if has_a_matrix else {}
    axis = draw.rng.randrange(len(shape))
    how = draw.one("from the start", "from the end", "from the end", "anywhere")
    if how != "anywhere":
        return call_changes.at(
            call, axis if how == "from the start" else axis - len(shape), shape[axis]
        )
    return call_changes.anywhere(call, shape[axis])
