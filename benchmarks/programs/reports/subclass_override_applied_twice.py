"""https://github.com/pytorch/pytorch/issues/176679

Under torch.compile a subclass's __torch_function__ is applied twice to one operation. It needs
torch 2.9.1.
"""

import sys

import torch


class Averaging(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs or {})
        return out * 0.5 if func is torch.add else out


def merge(skip, branch):
    return torch.add(skip, branch)


torch.manual_seed(0)
skip, branch = torch.randn(4).as_subclass(Averaging), torch.randn(4).as_subclass(Averaging)
merged = torch.compile(merge, backend="eager")(skip, branch)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(merged, merge(skip, branch)) else "FAULT")
else:
    print(merged.tolist())
