"""Reporting the tensors that `make` gives a case, from which `export` writes plain torch."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.shared.calls.description import CaseInput
from torchrepro.shared.messages import wire
from torchrepro.worker.ops import descriptions


def report(path: str, place: str, made: Any) -> Any:
    """Appends a `CaseInput` to `path` at once, since the case may crash next. Returns `made`."""
    tensor = made
    if isinstance(made, torch.nn.Module):
        weights = (each for each in made.state_dict().values() if each.is_floating_point())
        tensor = next(weights, torch.empty(0))
    with open(path, "ab") as file:
        file.write(wire.dumps(CaseInput(place, descriptions.layout(tensor))))
    return made
