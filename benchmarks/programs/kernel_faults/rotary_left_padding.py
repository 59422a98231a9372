"""fla's rotary embedding of a left-padded batch: the padding's rows are never written, and
attention reads them.
"""

import sys

import torch
from fla.modules.rotary import RotaryEmbedding

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
rotary = RotaryEmbedding(64).to(DEVICE)
padding = torch.tensor([0, 24], device=DEVICE)
with torch.no_grad():
    for _step in range(3):
        q, k, v = (torch.randn(2, 64, 4, 64, device=DEVICE) for _ in range(3))
        scratch = [
            (q * 100).exp() for _ in range(2)
        ]  # What an earlier layer leaves in freed memory.
        del scratch
        q, k = rotary(q, k, seqlen_offset=-padding, max_seqlen=64)
        real = torch.arange(64, device=DEVICE) >= padding[:, None]
        scores = torch.einsum("bthd,bshd->bhts", q, k) / 8 - 1e9 * ~real[:, None, None]
        out = torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v)
        print("last token", out[:, -1].norm().item())

if "--truth" in sys.argv:
    print("FAULT" if k[1, :24].any() or q[1, :24].any() else "SOUND")
