from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/113956",
    family="fft",
    symptom="y off by",
    differs=(
        "The report's spectra are an attachment, and these are random. That the imaginary parts "
        "of the end bins are the cause is inferred. The first signal is checked."
    ),
    workaround="Zero the imaginary parts of the first and last frequency bins.",
    variants={"reported": {}, "real_ends": {"real_ends": True}},
)
def istft_batch_free_spectrum(
    make: Make, *, batch: int = 18, frames: int = 251, real_ends: bool = False
) -> Step:
    """istft of 18 spectra whose first and last bins have imaginary parts, which it must ignore."""
    parts = torch.randn(batch, 129, frames, 2)
    if real_ends:
        parts[:, ::128, :, 1] = 0
    spectra = make.tensor(torch.view_as_complex(parts[:1] if make.is_reference else parts))
    window = make.tensor(torch.hann_window(256))

    def step() -> dict[str, torch.Tensor]:
        return {"y": torch.istft(spectra, 256, hop_length=128, window=window)[0]}

    return step
