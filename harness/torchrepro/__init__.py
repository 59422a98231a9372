"""Reproducible PyTorch and cuDNN bug reports as pytest cases.

PYTEST_DONT_REWRITE: in a user's command this loads before pytest, which would warn of that.
"""

from __future__ import annotations

# Not typing's own flag: this module loads with every pytest run, so it imports nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchrepro.blocks.capturing import capture as capture
    from torchrepro.blocks.checking import check as check
    from torchrepro.services.advisory_files import advisories as advisories
    from torchrepro.worker.cases.make import Make
    from torchrepro.worker.cases.spec import Control, Step, Tolerance, Variant, case
    from torchrepro.worker.ops.draws import checked_draw as checked_draw
    from torchrepro.worker.ops.kernels.identities import reference as reference
    from torchrepro.worker.ops.kernels.judging import kernel_fault as kernel_fault

__version__ = "0.1.0"
__all__ = ["Control", "Make", "Step", "Tolerance", "Variant", "case"]

_HOMES = {
    "Control": "torchrepro.worker.cases.spec",
    "Make": "torchrepro.worker.cases.make",
    "Step": "torchrepro.worker.cases.spec",
    "Tolerance": "torchrepro.worker.cases.spec",
    "Variant": "torchrepro.worker.cases.spec",
    "advisories": "torchrepro.services.advisory_files",
    "capture": "torchrepro.blocks.capturing",
    "check": "torchrepro.blocks.checking",
    "case": "torchrepro.worker.cases.spec",
    "checked_draw": "torchrepro.worker.ops.draws",
    "kernel_fault": "torchrepro.worker.ops.kernels.judging",
    "reference": "torchrepro.worker.ops.kernels.identities",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchrepro' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)
