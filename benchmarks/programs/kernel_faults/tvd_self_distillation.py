"""Liger's total variation distance at the start of self-distillation: ties get a gradient."""

import sys

import torch
from liger_kernel.ops.tvd import LigerTVDLossFunction

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
teacher = torch.randn(8, 512, device=DEVICE).softmax(-1)
student = teacher.clone()
student[:4] = torch.randn(4, 512, device=DEVICE).softmax(-1)
student.requires_grad_()
LigerTVDLossFunction.apply(student, teacher).backward()
print("gradient norm", student.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    verdict((student.grad, (student - teacher).sign() / 16))
