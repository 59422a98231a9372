"""https://github.com/pytorch/pytorch/pull/174862

When the ranks use different experts of one FSDP2 group, the gradients of different parameters are
reduced together.
"""

import copy
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Linear(4, 4)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, x, task):
        return self.experts[task](self.stem(x).tanh())


def batch_of(rank):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))


def work(rank):
    torch.manual_seed(0)
    model = Experts()
    plain = copy.deepcopy(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    model(batch_of(rank), rank).square().mean().backward()
    grad = model.experts[rank].weight.grad.to_local()
    if rank == 0 and "--truth" in sys.argv:
        (sum(plain(batch_of(r), r).square().mean() for r in range(2)) / 2).backward()
        print(
            "SOUND"
            if torch.allclose(grad, plain.experts[0].weight.grad[:2], atol=1e-5)
            else "FAULT"
        )
    elif rank == 0:
        print(grad.norm().item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
