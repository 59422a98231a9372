from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case

CLASSES, NOISE = 10, 120


class ConditionalNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.table = nn.Embedding(CLASSES, 2 * channels)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        gain, shift = (0.1 * self.table(labels))[:, :, None, None].chunk(2, dim=1)
        return self.norm(x) * (1 + gain) + shift


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = ConditionalNorm(inputs), ConditionalNorm(outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        y = self.conv1(F.interpolate(F.relu(self.norm1(x, labels)), scale_factor=2))
        y = self.conv2(F.relu(self.norm2(y, labels)))
        return y + F.interpolate(self.shortcut(x), scale_factor=2)


class SelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Conv2d(channels, channels // 8, 1) for _ in range(2))
        self.value = nn.Conv2d(channels, channels, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        scores = self.key(x).flatten(2).transpose(1, 2) @ self.query(x).flatten(2)
        return x + (self.value(x).flatten(2) @ scores.softmax(1)).view_as(x)


@case(
    source="https://discuss.pytorch.org/",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    family="conv",
    differs="The thread was not located and has no diagnosis. The stages' widths are a guess.",
    workaround="Make the input contiguous, and free GPU memory or lower the batch.",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    memory=2,
    variants={
        "reported": Variant(memory=7),
        "head": {"whole": False},
        "head_permuted": {"whole": False, "permuted": True},
        "head_low_memory": Variant({"whole": False, "spare_mib": 640}, devices="cuda"),
    },
)
def gan_generator_conv(
    make: Make, *, batch: int = 16, whole: bool = True, permuted: bool = False, spare_mib: int = 0
) -> Step:
    """The last convolution of a BigGAN-style generator: 128 channels to 1, at 128x128."""
    head, norm = make.module(nn.Conv2d(128, 1, 3, padding=1)), make.module(nn.BatchNorm2d(128))
    if whole:
        stem = make.module(nn.Linear(NOISE, 1024 * 4 * 4))
        stages = [Stage(1024, 1024), Stage(1024, 512), Stage(512, 256), SelfAttention(256)]
        body = make.module(nn.ModuleList([*stages, Stage(256, 128), Stage(128, 128)]))
        noise, labels = make.randn(batch, NOISE), make.randint(CLASSES, (batch,))

        def generate() -> dict[str, torch.Tensor]:
            x = stem(noise).view(batch, 1024, 4, 4)
            for layer in body:
                x = layer(x, labels)
            norm(x)  # The post drops this result.
            return {"image": torch.tanh(head(F.relu(x, inplace=True)))}

        return generate

    features = make.randn(batch, 128, 128, 128, requires_grad=True)
    if spare_mib:
        make.cap_memory(spare_mib << 20)

    def step() -> dict[str, torch.Tensor]:
        image = torch.tanh(head(features.permute(0, 3, 2, 1) if permuted else features))
        return {"image": image, **make.grads(image, {"x": features, "weight": head.weight})}

    return step
