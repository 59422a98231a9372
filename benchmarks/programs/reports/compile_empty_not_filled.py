"""https://github.com/pytorch/pytorch/issues/174386

In deterministic mode an empty buffer is documented to hold NaN, but under Inductor its unwritten
rows hold whatever was in memory.
"""

import sys

import torch

torch.use_deterministic_algorithms(True)


def start(scores):
    return scores.softmax(1), torch.empty_like(scores)


def run(start):
    torch.manual_seed(0)
    first, history = start(torch.randn(6, 4))
    history[:3] = first[:3]
    return history.nanmean(0)


mean = run(torch.compile(start))

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(mean, run(start), atol=1e-5) else "FAULT")
else:
    print(mean.tolist())
