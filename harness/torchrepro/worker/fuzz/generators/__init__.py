"""Generators of valid calls at any size, for the operators that have many kernels."""

from torchrepro.worker.fuzz.generators import (  # noqa: F401
    attention,
    chains,
    convolution,
    draws,
    indexing,
    modules,
    nested,
    networks,
    normalisation,
    optimizers,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
)
from torchrepro.worker.fuzz.sampler import GENERATORS

__all__ = ["GENERATORS"]
