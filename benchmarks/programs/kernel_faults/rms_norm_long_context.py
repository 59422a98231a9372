"""Liger's RMS norm over a context of half a million tokens: row offsets wrap at 2**31."""

import sys

import torch
import torch.nn.functional as F
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
tokens = 2**19 + 256 if DEVICE == "cuda" else 16
hidden = torch.randn(1, tokens, 4096, device=DEVICE, dtype=torch.float16)
gain = torch.rand(4096, device=DEVICE, dtype=torch.float16) + 0.5
out = LigerRMSNormFunction.apply(hidden, gain, 1e-6)
print("last rows", out[0, -256:].float().square().mean().item())

if "--truth" in sys.argv:
    from truth import verdict

    verdict((out[0, -256:], F.rms_norm(hidden[0, -256:].float(), (4096,), gain.float(), 1e-6)))
