"""Which axes of a sample to resize together. Torch refuses the guesses that are not valid."""

from __future__ import annotations

import re

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.call_changes import Axes
from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.drawing import Draw

_MATRICES = re.compile(
    r"linalg\.(?!(vector_|matrix_)?norm|vecdot|cross|multi_dot|diagonal)"
    r"|cholesky|\blu\b|\blu_|solve|svd|inverse|logdet|geqrf|ormqr|matrix_exp"
)
# Repeating their values would repeat an index, or undo an order, and so leave the result open.
_ORDERED = re.compile(
    r"index_(copy|put)|\b(put|scatter)_?$|unpool|searchsorted|bucketize|histogram|\bgradient$"
    r"|embedding_bag|ctc_loss|multilabel_margin|\bcov$|istft"
)


def needs_own_values(operator: str) -> bool:
    """Whether random values would make its call invalid, or its problem ill-posed."""
    return bool(_MATRICES.search(operator) or _ORDERED.search(operator))


def draw_axes(call: Call, draw: Draw) -> Axes:
    """A guess at axes that belong together. Of matrices with a structure, only the batch."""
    tensors = {name: each for name, each in call.tensors.items() if each.shape}
    if not tensors or _ORDERED.search(call.operator):
        return {}
    shape = draw.one(*tensors.values()).shape
    if _MATRICES.search(call.operator):
        has_a_matrix = len(shape) > 2 and shape[0]  # An empty batch has no values to repeat.
        return call_changes.at(call, 0, shape[0]) if has_a_matrix else {}
    axis = draw.rng.randrange(len(shape))
    how = draw.one("from the start", "from the end", "from the end", "anywhere")
    if how != "anywhere":
        return call_changes.at(
            call, axis if how == "from the start" else axis - len(shape), shape[axis]
        )
    return call_changes.anywhere(call, shape[axis])
