from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


def deconv(inputs: int, outputs: int, stride: int = 2) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, 3, stride, padding=1, output_padding=1, bias=False)


class UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.deconv, self.norm = deconv(inputs, outputs), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.norm(self.deconv(x)) + F.interpolate(self.shortcut(x), scale_factor=2))


def autoencoder(make: Make, batch: int) -> Step:
    from torchvision.models import resnet18

    encoder = make.module(nn.Sequential(*list(resnet18().children())[:-2]))
    blocks = [UpBlock(512, 512), UpBlock(512, 128), UpBlock(128, 32), UpBlock(32, 8)]
    decoder = make.module(nn.Sequential(*blocks, deconv(8, 3)))
    images = make.rand(batch, 3, 256, 256)

    def step() -> dict[str, torch.Tensor]:
        code = encoder(images)
        y = decoder(code)
        return {"code": code, "y": y, **make.grads(y, {"deconv": blocks[0].deconv.weight})}

    return step


def isolated_pair(make: Make, batch: int) -> Step:
    down = nn.Conv2d(512, 512, 3, stride=2, padding=1, bias=False)
    pair = make.module(nn.ModuleDict({"down": down, "up": deconv(512, 512)}))
    x = make.randn(batch, 512, 16, 16, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = pair["up"](pair["down"](x))
        total = y.sum()
        inputs = {"x": x, **dict(pair.named_parameters())}
        return {"y": y, **make.grads(total, inputs, torch.ones_like(total))}

    return step


def stride_1(make: Make, batch: int) -> Step:
    layer, x = make.module(deconv(512, 512, stride=1)), make.randn(batch, 512, 8, 8)

    def step() -> dict[str, torch.Tensor]:
        refused = False
        try:
            layer(x)
        except RuntimeError as error:
            if "output padding must be smaller" not in str(error):
                raise
            refused = True
        assert refused, "an output padding as large as the stride was accepted"
        return {}

    return step


@case(
    source="https://discuss.pytorch.org/",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    family="conv",
    differs="The forum thread was not located and shows neither network. This is ResNet-18 with a "
    "decoder that meets the reported input.",
    workaround="Keep output_padding below the stride: at stride 1 it must be 0.",
    variants={
        "reported": Variant(needs="torchvision", memory=4, reaches={"cuda-cudnn": "cudnn"}),
        "isolated_pair": Variant({"form": "isolated_pair"}, reaches={"cuda-cudnn": "cudnn"}),
        "stride_1": Variant({"form": "stride_1"}, reference=None),
    },
)
def resnet_autoencoder_deconv(make: Make, *, batch: int = 16, form: str = "autoencoder") -> Step:
    """A decoder's first transposed convolution, with output padding 1, on (16, 512, 8, 8)."""
    forms = {"autoencoder": autoencoder, "isolated_pair": isolated_pair, "stride_1": stride_1}
    return forms[form](make, batch)
