"""Training steps of models that other people wrote, for measuring and testing capture."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn import functional as F

INPUTS = {"resnet50": (3, 224, 224), "vit_b_32": (3, 224, 224), "r3d_18": (3, 8, 56, 56)}
NAMES = [*INPUTS, "whisper"]


def training_step(name: str, device: str, batch: int) -> Callable[[], None]:
    torch.manual_seed(0)
    model, loss = (_whisper if name == "whisper" else _vision)(name, device, batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _vision(name: str, device: str, batch: int) -> tuple[torch.nn.Module, Callable]:
    import torchvision

    model = torchvision.models.get_model(name, num_classes=10).to(device)
    x = torch.randn(batch, *INPUTS[name], device=device)
    labels = torch.randint(10, (batch,), device=device)
    return model, lambda: F.cross_entropy(model(x), labels)


def _whisper(_: str, device: str, batch: int) -> tuple[torch.nn.Module, Callable]:
    """Hugging Face's Whisper: convolutions, and self, causal and cross attention."""
    import transformers

    config = transformers.WhisperConfig(max_source_positions=250)
    model = transformers.WhisperForConditionalGeneration(config).to(device).train()
    audio = torch.randn(batch, config.num_mel_bins, 500, device=device)
    labels = torch.randint(1000, (batch, 24), device=device)
    return model, lambda: model(input_features=audio, labels=labels).loss
