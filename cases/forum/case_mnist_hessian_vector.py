from __future__ import annotations

import gzip
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, case


def read_digits(folder: Path, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From torchvision's root folder, or from a folder of IDX files, gzipped or not."""
    from torchvision.datasets import MNIST

    raw = folder / "MNIST" / "raw" if (folder / "MNIST").is_dir() else folder
    with tempfile.TemporaryDirectory() as root:
        unpacked = Path(root, "MNIST", "raw")
        unpacked.mkdir(parents=True)
        for archive, _ in MNIST.resources:
            name = archive.removesuffix(".gz")
            if (raw / name).exists():
                (unpacked / name).symlink_to(raw / name)
            elif (raw / archive).exists():
                (unpacked / name).write_bytes(gzip.decompress((raw / archive).read_bytes()))
            else:
                raise FileNotFoundError(f"the data folder has neither {name} nor {archive}")
        digits = MNIST(root, download=False)
    return digits.data[:count, None] / 255, digits.targets[:count]


@case(
    source="https://github.com/pytorch/pytorch/issues/3064",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    family="conv",
    differs="The digits are seeded noise unless a data folder is named.",
    workaround="Turn cuDNN off for the second differentiation.",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "random_vector": {"ones": False}},
)
def mnist_hessian_vector(make: Make, *, batch: int = 50, ones: bool = True) -> Step:
    """A Hessian-vector product through one convolution and a linear layer, on MNIST."""
    if make.data:
        images, labels = map(make.tensor, read_digits(make.data, batch))
        make.note("read its images from the data folder")
    else:
        images, labels = make.rand(batch, 1, 28, 28), make.randint(10, (batch,))
        make.note("used seeded data of MNIST's shape, as no data folder was named")
    model = make.module(
        nn.Sequential(nn.Conv2d(1, 16, 5, padding=2), nn.Flatten(), nn.Linear(16 * 28 * 28, 10))
    )
    weights = list(model.parameters())
    vector = [make.randn(each.shape) for each in weights]

    def step() -> dict[str, torch.Tensor]:
        loss = F.cross_entropy(model(images), labels)
        grads = torch.autograd.grad(loss, weights, create_graph=True)
        # The plain sum matters: its gradient is the stride-0 tensor that cuDNN refused.
        terms = [(grad if ones else grad * v).sum() for grad, v in zip(grads, vector)]
        product = torch.autograd.grad(torch.stack(terms).sum(), weights, create_graph=True)
        names = ("conv_weight", "conv_bias", "linear_weight", "linear_bias")
        return {"loss": loss, **{f"hv_{name}": each for name, each in zip(names, product)}}

    return step
