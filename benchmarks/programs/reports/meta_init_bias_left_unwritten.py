"""https://github.com/pytorch/torchtitan/pull/2450

A router built on the meta device and materialised with to_empty initialises its gate's weight
only, so it routes with a bias of leftover memory.
"""

import sys

import torch


class Router(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Linear(16, 8)

    def init_weights(self):
        torch.nn.init.trunc_normal_(self.gate.weight, std=0.02)

    def forward(self, x):
        return self.gate(x).softmax(-1)


def scores():
    torch.manual_seed(0)
    with torch.device("meta"):
        router = Router()
    router.to_empty(device="cpu").init_weights()
    return router(torch.randn(4, 16))


got = scores()

if "--truth" in sys.argv:
    torch.use_deterministic_algorithms(True)  # fills unwritten memory with NaN
    print("SOUND" if scores().isfinite().all() else "FAULT")
else:
    print(got.argmax(1).tolist())
