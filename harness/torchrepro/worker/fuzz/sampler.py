"""Drawing sizes at the edges of vectors, tiles and grids, and the table of calls' generators."""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Callable, TypeVar

from torchrepro.shared.calls.description import Call, Layout, Values
from torchrepro.shared.operators.formats import FORMATS

T = TypeVar("T")
G = TypeVar("G", bound=Callable[[str, "CallSampler"], Call])

SMALL = (1, 1, 1, 2, 2, 3, 3, 4, 5, 6)
VECTORS = (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65)
TILES = (127, 128, 129, 255, 256, 257, 511, 512, 513, 1023, 1024, 1025, 2049, 4097)
GRIDS = (65535, 65536, 65537)
"""CUDA allows 65,535 blocks along a grid's second and third axes."""
FLOATS = ("float32", "float32", "float32", "float16", "bfloat16", "float64")
_WORK_PER_ELEMENT = 40
F = "torch.nn.functional."


class Unsuitable(Exception):
    """These draws make no valid call, or too large a one. The caller draws again."""


class CallSampler:
    """The random choices for one call."""

    def __init__(self, rng: random.Random, device: str, most_elements: int) -> None:
        self.rng = rng
        self.device = device
        self.most_elements = most_elements
        self.dtype: str = rng.choice(FLOATS)
        self._is_long = most_elements > 2 * GRIDS[-1] and rng.random() < 0.75
        """One axis is as long as a grid, so that the others must be short."""
        self._sizes_before_long = rng.randrange(5)
        self._is_positive = rng.random() < 0.15
        """A narrow running sum goes wrong only if its terms do not cancel."""

    def size(self, least: int = 0) -> int:
        if self._is_long:
            self._sizes_before_long -= 1
            return max(
                self.rng.choice(GRIDS if self._sizes_before_long == -1 else SMALL[:7]), least
            )
        kind = self.rng.choices(((0,), SMALL, VECTORS, TILES), (1.5, 58, 33, 7.5))[0]
        return max(self.rng.choice(kind), least)

    def sizes(self, count: int, least: int = 0) -> list[int]:
        return [self.size(least) for _ in range(count)]

    def one(self, *choices: T) -> T:
        return self.rng.choice(choices)

    def each(self, count: int, *choices: T) -> list[T]:
        """One choice for each of `count` axes; often the same for all."""
        if self.chance(0.5):
            return [self.one(*choices)] * count
        return [self.one(*choices) for _ in range(count)]

    def chance(self, probability: float = 0.5) -> bool:
        return self.rng.random() < probability

    def maybe(self, value: T, probability: float = 0.5) -> T | None:
        return value if self.chance(probability) else None

    def require(self, condition: object) -> None:
        if not condition:
            raise Unsuitable

    def work(self, operations: float) -> None:
        """For a call that computes much more than it reads."""
        self.require(operations <= self.most_elements * _WORK_PER_ELEMENT)

    def fits(self, elements: float) -> None:
        self.require(elements <= self.most_elements)

    def tensor(
        self,
        *shape: int,
        dtype: str | None = None,
        within: tuple[float, float] | None = None,
        items: Sequence[float] = (),
        grad: bool = True,
    ) -> Layout:
        """`grad` says whether its gradient may be taken. `items` are repeated to fill it."""
        if not within and self._is_positive and (dtype or self.dtype) in FORMATS:
            within = (0.25, 1.0)
        values = Values(float(within[0]), float(within[1])) if within else None
        if items:
            values = Values(items=tuple(items))
        layout = Layout(shape, (), 0, dtype or self.dtype, self.device, values=values)
        self.fits(layout.count)
        return replace(layout.dense(), requires_grad=grad and layout.is_float)

    def indices(self, *shape: int, below: int, dtype: str = "int64") -> Layout:
        self.require(below > 0)
        return self.tensor(*shape, dtype=dtype, within=(0, below - 1))

    def call(self, operator: str, /, **arguments: Any) -> Call:
        """The tensors that come first are passed by position."""
        tensors: dict[str, Layout] = {}

        def plain(name: str, value: Any) -> Any:
            if isinstance(value, Layout):
                tensors[name] = value
                return {"tensor": name}
            if isinstance(value, (list, tuple)):
                return [plain(f"{name}{index}", each) for index, each in enumerate(value)]
            return value

        named = {name: plain(name, value) for name, value in arguments.items()}
        leading = [isinstance(each, Layout) for each in arguments.values()]
        positional = [*leading, False].index(False)
        return Call(operator, self.device, tensors, named, positional=positional)

    def program(self, source: str, /, **arguments: Any) -> Call:
        """A call of the one function that `source` defines."""
        name = source.partition("(")[0].removeprefix("def ")
        return replace(self.call(name, **arguments), source=source, positional=0)


@dataclass(frozen=True)
class Generator:
    draw: Callable[[CallSampler], Call]
    weight: float
    """Its share of the time, where an operator with only samples has 1."""


GENERATORS: dict[str, Generator] = {}


def generates(*names: str, weight: float = 2) -> Callable[[G], G]:
    """The function is given the operator's name, and the draws."""

    def register(function: G) -> G:
        for name in names:
            GENERATORS[name] = Generator(functools.partial(function, name), weight)
        return function

    return register


def rank_of(name: str) -> int:
    """The 2 of `max_pool2d`."""
    return int(name[-2])
