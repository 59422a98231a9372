from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/120982",
    family="conv",
    symptom="first-step time far above",
    differs=(
        "The transform is a quarter of the report's 1024 points, so that a bad release takes "
        "seconds, not minutes. The same call with oneDNN off is added, to measure against."
    ),
    workaround="Turn oneDNN off for the call.",
    devices="cpu",
    isolate=True,
    variants={
        "reported": Variant(
            control=Control("no_onednn", 50, "first"), reaches={"cpu-onednn": "onednn"}
        ),
        "no_onednn": {"onednn": False},
    },
)
def conv_transpose1d_slow_first_call(
    make: Make,
    *,
    channels: int = 258,
    length: int = 224,
    kernel: int = 256,
    stride: int = 64,
    onednn: bool = True,
) -> Step:
    """The first call of an inverse STFT written as conv_transpose1d, with a long kernel."""
    if not onednn:
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    x, weight = make.randn(1, channels, length), make.randn(channels, 1, kernel)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv_transpose1d(x, weight, stride=stride)}

    return step
