"""The stack under test with its devices, and whether a cell can run on it."""

import contextlib
import getpass
import glob
import os
import socket
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model.cells.records import Absence
from torchrepro.model.cells.redaction import Redactor, secrets_in
from torchrepro.model.errors import StackError
from torchrepro.model.versions import in_range
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Device, Mode
from torchrepro.shared.messages.tasks import Probed

CONTEXT_GIB = 1.0
"""What a process takes before its first tensor: a CUDA context, or torch itself."""


@dataclass(frozen=True)
class Obstacle:
    message: str
    outcome: Outcome = Outcome.SKIP
    absence: Absence | None = None


@dataclass(frozen=True, kw_only=True)
class Machine(Probed):
    host: Device
    gpu_present: bool = False
    """Whether the system shows a GPU, whatever torch makes of it."""
    can_fork: bool = True

    def devices(self, kind: str) -> tuple[Device, ...]:
        """A run has one stack, so it uses the GPUs of the first one's model."""
        if kind == "cpu":
            return (self.host,)
        return tuple(gpu for gpu in self.gpus if gpu.name == self.stack.gpu)

    @property
    def unusable_gpu(self) -> str | None:
        if self.gpus or not self.gpu_present:
            return None
        return f"a GPU is present but unusable: {self.cuda_problem}"

    @property
    def missing_gpu(self) -> str | None:
        """The complaint for a user who requires a GPU."""
        return None if self.gpus else f"CUDA is required, but there is none: {self.cuda_problem}"

    def refusal_of_cuda(self, *, by_name: bool) -> str | None:
        """Why a run with CUDA modes must stop. `by_name` is false for the default modes."""
        return self.cuda_problem if self.is_rocm and by_name else self.unusable_gpu

    def check_gpu(self, modes: Iterable[Mode], is_required: bool, *, by_name: bool) -> None:
        """Raises `StackError` if a run in these modes must not start."""
        if is_required and self.missing_gpu:
            raise StackError(self.missing_gpu)
        refusal = self.refusal_of_cuda(by_name=by_name)
        if refusal and any(mode.device == "cuda" for mode in modes):
            raise StackError(f"{refusal}. The CPU modes can be run alone: mode 'cpu'")

    def obstacle(self, variant: VariantInfo, mode: Mode) -> Obstacle | None:
        """Why this cell cannot run here, if that is known beforehand."""
        if mode.device not in variant.devices:
            message = f"{Absence.OTHER_DEVICE.value} {' and '.join(variant.devices)}"
            return Obstacle(message, absence=Absence.OTHER_DEVICE)
        if mode.device == "cuda" and self.unusable_gpu:
            return Obstacle(self.unusable_gpu, Outcome.INCONCLUSIVE)
        if mode.device == "cuda" and not self.gpus:
            why = self.cuda_problem if self.is_rocm else None
            return Obstacle(why or Absence.NO_GPU.value, absence=Absence.NO_GPU)
        if mode.expects_cudnn and not self.stack.cudnn:
            return Obstacle("this torch has no cuDNN")
        if mode.compiled and not in_range(self.stack.torch, ">=2.0"):
            return Obstacle(
                "needs torch 2.0 or newer, for torch.compile", absence=Absence.OLD_TORCH
            )
        if variant.min_torch and not in_range(self.stack.torch, f">={variant.min_torch}"):
            return Obstacle(f"needs torch {variant.min_torch} or newer", absence=Absence.OLD_TORCH)
        if variant.ranks > 1 and mode.compiled:
            return Obstacle("a case with ranks is not compiled")
        device = max(self.devices(mode.device), key=lambda each: each.total_gib)
        need, count = demand(variant, mode)
        if count > (has_gpus := len(self.devices(mode.device))):
            return Obstacle(f"needs a GPU for each of its {count} ranks; there are {has_gpus}")
        if need > device.total_gib:
            has = f"the {device.name} has {device.total_gib:.0f} GiB"
            return Obstacle(f"needs {need:g} GiB of memory; {has}")
        return None


def demand(variant: VariantInfo, mode: Mode) -> tuple[float, int]:
    """The GiB that a cell needs on each device, and on how many. NCCL takes a GPU for each rank."""
    gib = variant.memory + CONTEXT_GIB
    return (gib, variant.ranks) if mode.device == "cuda" else (gib * variant.ranks, 1)


def gpu_present(visible: str | None) -> bool:
    """`visible` is CUDA_VISIBLE_DEVICES. A job with no GPU of its own cannot open the nodes."""
    if visible is not None and visible.strip() in ("", "-1", "NoDevFiles"):
        return False
    for node in glob.glob("/dev/nvidia[0-9]*"):
        try:
            os.close(os.open(node, os.O_RDONLY))
        except PermissionError:
            continue
        except OSError:
            pass
        return True
    return False


def redactor(folders: Iterable[str | Path] = ()) -> Redactor:
    """A redactor that knows this machine's names, secrets and usual folders."""
    host = socket.gethostname()
    names = [host, host.partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    places, home = [os.getcwd(), tempfile.gettempdir(), *map(str, folders)], os.path.expanduser("~")
    return Redactor(names, places, secrets_in(os.environ, sys.argv), [home, os.path.realpath(home)])
