"""Getting torch's compiler ready, and doing once what would otherwise slow every compile cell."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from typing import Any

import torch

_MODULES = (
    "torch._inductor.compile_fx",
    "torch._inductor.lowering",
    "torch._inductor.scheduler",
    "torch._inductor.codegen.triton",
)


def config(part: str) -> Any:
    """The settings of "dynamo", "functorch" or "inductor"."""
    return importlib.import_module(f"torch._{part}.config")


def find_conda() -> None:
    """Some of conda's builds look for their headers where activation would have said."""
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        os.environ["CONDA_PREFIX"] = sys.prefix


def prepare() -> None:
    """Set what the runner's variables cannot set on every release."""
    inductor = config("inductor")
    inductor.compile_threads = 1
    # A stored winner of autotuning would keep the other candidates from being built and run.
    if hasattr(inductor, "autotune_local_cache"):
        inductor.autotune_local_cache = False
    codecache = importlib.import_module("torch._inductor.codecache")
    if hasattr(codecache, "CacheBase"):
        codecache.CacheBase.get_local_cache = lambda _: {}


def warm_up(device: str) -> None:
    """In a fork server. Whatever fails here fails again in a cell, which can say why."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prepare()
        if device == "cpu":
            _compile_a_trifle()
        for name in _MODULES:
            importlib.import_module(name)


def _compile_a_trifle() -> None:
    """This probes the processor, builds the shared header and registers Inductor's patterns."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2))
    finally:
        torch._dynamo.reset()
