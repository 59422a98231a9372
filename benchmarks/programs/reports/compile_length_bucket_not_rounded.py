"""https://github.com/pytorch/pytorch/issues/198064

Rounding a dynamic length to tens is dropped from the compiled function.
"""

import sys

import torch

torch.manual_seed(0)
head = torch.nn.Linear(8, 2)
clips = [torch.randn(n, 8) for n in (14, 16, 27)]


def pooled(frames):
    bucket = round(frames.shape[0], -1)
    return head(frames.sum(0) / bucket)


fast = torch.compile(pooled, dynamic=True)
with torch.no_grad():
    scores = torch.stack([fast(clip) for clip in clips])

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(scores, torch.stack([pooled(clip) for clip in clips]), atol=1e-4)
        else "FAULT"
    )
else:
    print(scores.tolist())
