"""Liger's KL divergence over a vocabulary of more than one block: rows store into each other's
sums.
"""

import sys

import torch
import torch.nn.functional as F
from liger_kernel.ops.kl_div import LigerKLDivLossFunction

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
logits = torch.randn(8, 32000, device=DEVICE, requires_grad=True)
teacher = torch.randn(8, 32000, device=DEVICE).softmax(-1)
loss = LigerKLDivLossFunction.apply(logits.log_softmax(-1), teacher)
loss.backward()
print("loss", loss.item())

if "--truth" in sys.argv:
    from truth import verdict

    verdict((loss, F.kl_div(logits.log_softmax(-1), teacher, reduction="batchmean")))
