"""https://github.com/pytorch/pytorch/issues/52241

ctc_loss returns the gradient for logits before a log_softmax, not for the log-probabilities it was
given.
"""

import sys

import torch
import torch.nn.functional as F

torch.manual_seed(0)
log_probs = torch.randn(6, 1, 5, dtype=torch.float64).log_softmax(2).requires_grad_()
target = torch.tensor([[1, 3, 2]])


def loss_of(log_probs):
    return F.ctc_loss(log_probs, target, [6], [3], reduction="sum")


(saliency,) = torch.autograd.grad(loss_of(log_probs), log_probs)

if "--truth" in sys.argv:
    step = 1e-6 * torch.randn_like(log_probs)
    print(
        "SOUND"
        if torch.allclose(
            (saliency * step).sum(),
            (loss_of(log_probs + step) - loss_of(log_probs - step)) / 2,
            rtol=1e-4,
            atol=0,
        )
        else "FAULT"
    )
else:
    print(saliency.abs().sum((1, 2)).tolist())
