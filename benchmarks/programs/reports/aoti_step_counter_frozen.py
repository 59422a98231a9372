"""https://github.com/pytorch/pytorch/pull/185077

An AOTInductor package folds a one-element buffer to a constant although each call updates it. It
needs torch 2.9.1.
"""

import sys
import tempfile

import torch


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.ones(1))

    def forward(self, x):
        self.step.add_(1)
        return x / self.step


x = torch.linspace(1, 2, 4)
with tempfile.TemporaryDirectory() as folder:
    program = torch.export.export(Decay(), (x,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/decay.pt2")
    served = torch._inductor.aoti_load_package(path)
    outputs = torch.stack([served(x) for _ in range(3)])

if "--truth" in sys.argv:
    model = Decay()
    sound = torch.allclose(outputs, torch.stack([model(x) for _ in range(3)]))
    print("SOUND" if sound else "FAULT")
else:
    print(outputs[:, 0].tolist())
