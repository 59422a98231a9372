"""Modes: a device and its backend flags."""

from collections.abc import Iterable

from torchrepro.model.errors import UserError
from torchrepro.shared.calls.description import Call
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.suggestions import unknown

MODES = {
    mode.name: mode
    for mode in (
        Mode("cpu-native", "cpu", onednn=False),
        Mode("cpu-onednn", "cpu"),
        Mode("cpu-compile", "cpu", default=False, compiled=True),
        Mode("cuda-native", "cuda"),
        Mode("cuda-cudnn-default", "cuda", cudnn=True),
        Mode("cuda-cudnn-benchmark", "cuda", cudnn=True, benchmark=True),
        Mode("cuda-cudnn-deterministic", "cuda", cudnn=True, deterministic=True, default=False),
        Mode("cuda-cudnn-no-tf32", "cuda", cudnn=True, tf32=False, default=False),
        Mode("cuda-compile", "cuda", cudnn=True, default=False, compiled=True),
    )
}
DEVICES = ("cpu", "cuda")
TORCH_DEFAULTS = {"cpu": MODES["cpu-onednn"], "cuda": MODES["cuda-cudnn-default"]}
COMPILE = "compile"
"""The word for both compile modes, and the marker of their cells."""


def device_of(mode: str) -> str:
    """By name, since a stored run may hold a mode that this version lacks."""
    return mode.partition("-")[0]


def select(names: Iterable[str] = (), *, compiled: bool = False) -> tuple[Mode, ...]:
    """The named modes in their usual order.

    A device stands for its default modes and, for a `compiled` case, for its compile mode too.
    """
    wanted = [part.strip() for name in names for part in name.split(",")] or list(DEVICES)
    for name in wanted:
        if name not in (known := [*MODES, *DEVICES, COMPILE]):
            raise UserError(unknown("mode", name, known))
    return tuple(
        mode
        for mode in MODES.values()
        if mode.name in wanted
        or (mode.compiled and COMPILE in wanted)
        or (mode.device in wanted and (mode.default or (mode.compiled and compiled)))
    )


def of_call(call: Call) -> Mode:
    """The mode whose flags are nearest to those that a call was made under."""
    if call.mode.startswith("cuda-cudnn") and (call.flags.deterministic or not call.flags.tf32):
        return MODES["cuda-cudnn-deterministic" if call.flags.tf32 else "cuda-cudnn-no-tf32"]
    return MODES[call.mode]
