"""Getting torch's compiler ready, and doing once what would otherwise slow every compile cell."""

from __future__ import annotations

import contextlib
import importlib
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.shared.messages.progress import CompilerSteps
from torchrepro.shared.messages.tasks import CompilerChange
from torchrepro.worker.backend import toolchain

# What a first graph would import, on the releases that have it. None of it starts CUDA.
_MODULES = (
    "torch._inductor.compile_fx",
    "torch._inductor.lowering",
    "torch._inductor.scheduler",
    "torch._inductor.codegen.triton",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.codegen.halide",
    "torch._inductor.codegen.pallas",
    "torch._inductor.codegen.wrapper_fxir",
    "torch._inductor.fx_passes.fuse_attention",
    "torch._inductor.fx_passes.mkldnn_fusion",
    "torch._inductor.fx_passes.quantization",
    "torch._inductor.runtime.caching",
    "torch.export._trace",
    "sympy.tensor.tensor",
    "triton.compiler.code_generator",
    "triton.experimental.gluon",
)


def config(part: str) -> Any:
    """The settings of "dynamo", "functorch" or "inductor"."""
    return importlib.import_module(f"torch._{part}.config")


def prepare() -> None:
    """Set what the runner's variables cannot set on every release."""
    toolchain.prepare()
    inductor = config("inductor")
    inductor.compile_threads = int(os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1"))
    # A stored winner of autotuning would keep the other candidates from being built and run.
    if hasattr(inductor, "autotune_local_cache"):
        inductor.autotune_local_cache = False
    # A case may turn the graph caches on, but must not be served what an earlier cell stored.
    with contextlib.suppress(ModuleNotFoundError, AttributeError):
        settings: Any = importlib.import_module("torch.compiler.config")
        settings.cache_key_tag = uuid.uuid4().hex
    codecache = importlib.import_module("torch._inductor.codecache")
    if hasattr(codecache, "CacheBase"):
        codecache.CacheBase.get_local_cache = lambda _: {}


def apply(change: CompilerChange, report: Callable[[CompilerSteps], None]) -> None:
    """For the rest of this process. Each step is reported at once, since the next may crash."""
    importlib.import_module("torch._inductor.lowering")
    exec(change.statement, {"torch": torch})
    applied: dict[str, tuple[str, ...]] = {}

    def is_off(_: str, subsystem: str, name: Callable[[], str] | None = None) -> bool:
        applied[subsystem] = (*applied.get(subsystem, ()), name() if name else subsystem)
        if change.subsystem is None:
            report(CompilerSteps(applied))
        return subsystem == change.subsystem and len(applied[subsystem]) > change.kept

    with contextlib.suppress(ModuleNotFoundError):  # It came with torch 2.6.
        bisector = importlib.import_module("torch._inductor.compiler_bisector").CompilerBisector
        bisector.disable_subsystem = is_off


def warm_up(device: str) -> None:
    """In a fork server. Whatever fails here fails again in a cell, which can say why."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prepare()
        if device == "cpu":
            _compile_a_trifle()
            toolchain.precompile_header()
        for name in _MODULES:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        # Each hashes a library of hundreds of megabytes, once in a process.
        importlib.import_module("torch._inductor.codecache").torch_key()
        if device == "cuda":
            importlib.import_module("triton.runtime.cache").triton_key()


def _compile_a_trifle() -> None:
    """This probes the processor, builds the shared header and registers Inductor's patterns.

    It takes no gradient, since autograd would start threads, which no fork survives.
    """
    try:
        torch.compile(lambda x: x * x)(torch.zeros(2))
    finally:
        torch._dynamo.reset()
