"""What the pipeline needs to know of anything that it judges."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType

import torch

from torchrepro.shared.operators.formats import HALVES
from torchrepro.shared.operators.traits import Traits
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.spec import Options
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.noise.choices import ChoiceReplayer, Choices
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision
from torchrepro.worker.judge.references.reference import Reference
from torchrepro.worker.tensors.plain import as_real

Named = Mapping[str, torch.Tensor]
Outputs = dict[str, Output]

GRADIENT = "grad_"
"""Starts the name of a result that is a gradient."""


class NoiseModel(Enum):
    """On what the subject's rounding is simulated."""

    OWN = auto()
    """On the operators that it ran."""
    FORMULA = auto()
    """On other operators that give the same values."""
    SOURCE = auto()
    """On the operators from which a compiler made its own."""
    ONE_RUN = auto()
    """On one run, which like the run that it is held against has real rounding errors."""


@dataclass(frozen=True)
class Rerun:
    """The subject, run once more under a recorder. Watching the judged run could change it."""

    choices: Choices
    outputs: Outputs | None = None


@dataclass(frozen=True)
class Perturbation:
    lanes: int = 1
    """The first has no noise."""
    strength: float = 1.0
    replayer: ChoiceReplayer | None = None
    overflows: bool = False
    """Whether a value beyond the range of its real dtype becomes infinite."""


@dataclass(frozen=True)
class ExtraRoundoff:
    """How many roundings the quick pass allows for, beside that of the result itself."""

    wide: float = 0.0
    """In float32, or in float64 for such results."""
    narrow: float = 0.0
    """In a coarser format."""
    is_slow_to_measure: bool = False
    """If so, a result of 32 bits or more gets the limit of a large step."""
    cancels: bool = False
    """Whether whole rows cancel to zero, as the gradient of a query that sees one key does."""


@dataclass(frozen=True)
class Drawn:
    """Marks a call that `fuzz` made up."""

    wrong_when_dense: Callable[[], Collection[str]]
    """The results that are wrong for the same values in dense tensors."""


@dataclass(frozen=True)
class Budget:
    """How much effort a call is worth."""

    is_ample: bool = False
    """Whether time matters little, as no program is waiting."""
    sampler: random.Random | None = None
    """With one, only a part that it picks of a large call is judged."""
    drawn: Drawn | None = None


class Subject:
    """Something that ran. It says what it owes, and how its reference is computed."""

    kernels: KernelPrecision
    options = Options()
    extra = ExtraRoundoff()
    explains_nan = False
    """Whether its reference makes NaN only where IEEE 754 does, and so shares no fault in that."""
    observed: Collection[str] = ()
    """The formats in which it is known to have worked, beside those of its outputs."""
    inputs: Named = MappingProxyType({})
    operators: Collection[Traits] = ()
    drawn: Drawn | None = None
    """Waivers go by these three. A case states none, so it gets few waivers."""

    def quick_reference(self) -> tuple[Outputs, Reference] | None:
        """Its outputs beside right values that are cheap to come by, if there are such."""
        return None

    def reference(self) -> tuple[Outputs, Reference]:
        """Its outputs, and every output that it owes."""
        raise NotImplementedError

    def perturbed(self, perturbation: Perturbation) -> Reference:
        """The reference once more, and other runs of it with simulated rounding."""
        raise NotImplementedError

    def own_perturbed(self, lanes: int) -> Reference | None:
        """The same for its own operators, if its reference is a formula and they can be run so."""
        return None

    @property
    def most_bytes(self) -> int:
        """For the float64 values of all perturbed runs together."""
        return 6 << 30

    @property
    def noise_model(self) -> NoiseModel:
        return NoiseModel.OWN

    @functools.cached_property
    def rerun(self) -> Rerun:
        return Rerun(Choices())

    def may_have(self, name: str, dtype: torch.dtype, right: Reference) -> bool:
        """Whether an output may have a dtype that is not its reference's.

        Under autocast, a fused kernel and its plain form may end in different types.
        """
        expected = right.outputs[name].dtype
        if not (right.uses_autocast and expected and precision.is_float(expected)):
            return False
        if not precision.is_float(dtype) or precision.of_dtype(dtype) not in (*HALVES, "float32"):
            return False
        again = (self.rerun.outputs or {}).get(name)
        is_fused = bool(self.rerun.choices.operators - right.operators)
        return is_fused and again is not None and again.dtype == dtype

    def stored_values(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The values that it stores by index, and those that lose their place to another."""
        return None

    def broken_relations(self) -> list[OutputVerdict]:
        """The faults that a reference cannot show. It is asked once the values are right."""
        return []


def as_output(tensor: torch.Tensor, device: torch.device) -> Output:
    return Output(as_real(tensor.detach().to(device)), tensor.dtype)
