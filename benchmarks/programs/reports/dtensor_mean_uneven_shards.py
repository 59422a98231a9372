"""https://github.com/pytorch/pytorch/issues/162692

The mean of an unevenly sharded DTensor weights every shard equally. It needs torch 2.9.1.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def work(rank):
    torch.manual_seed(0)
    errors = torch.randn(5, 4)
    sharded = distribute_tensor(errors, init_device_mesh("cpu", (2,)), [Shard(0)])
    loss = sharded.square().mean().full_tensor()
    if rank == 0 and "--truth" in sys.argv:
        print("SOUND" if torch.allclose(loss, errors.square().mean()) else "FAULT")
    elif rank == 0:
        print(loss.item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
