"""One seed for every generator that a program can leave unseeded."""

from __future__ import annotations

import os
import random
import sys

import torch


class Seeds:
    """A program that sets seeds of its own does so later, and keeps them."""

    def __init__(self, rank: int | None) -> None:
        self._source = random.Random(rank or 0)
        random.seed(self._source.getrandbits(32))
        torch.manual_seed(self._source.getrandbits(32))
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(self._source.getrandbits(32))
            # This is where `default_rng()` gets its entropy.
            numpy.random.bit_generator.randbits = self._source.getrandbits
        os.register_at_fork(after_in_parent=self._source.random)

    def forked(self) -> None:
        """Python seeds its own generator anew in each child."""
        random.seed(self._source.getrandbits(32))
