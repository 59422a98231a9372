"""https://github.com/pytorch/pytorch/issues/152127

An all_reduce in the forward pass is ignored by backward, so the other rank's loss never reaches
the gradient.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


def batch_of(rank):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))


def work(rank):
    torch.manual_seed(7)
    w = torch.randn(4, 3, requires_grad=True)
    centre = (batch_of(rank) @ w).mean(0)
    dist.all_reduce(centre)
    (batch_of(rank) @ w - centre / 2).abs().mean().backward()
    dist.all_reduce(w.grad)
    if rank == 0 and "--truth" in sys.argv:
        v = w.detach().requires_grad_()
        h = torch.cat([batch_of(0), batch_of(1)]) @ v
        (2 * (h - h.mean(0)).abs().mean()).backward()
        print("SOUND" if torch.allclose(w.grad, v.grad, atol=1e-5) else "FAULT")
    elif rank == 0:
        print(w.grad.norm().item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
