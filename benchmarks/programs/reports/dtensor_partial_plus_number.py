"""https://github.com/pytorch/pytorch/issues/163193

A number added to a DTensor that holds partial sums is added once on every rank. It needs torch
2.9.1.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def work(rank):
    counts = torch.arange(8.0)
    sharded = distribute_tensor(counts, init_device_mesh("cpu", (2,)), [Shard(0)])
    smoothed = (sharded.sum() + 1).full_tensor()
    if rank == 0 and "--truth" in sys.argv:
        print("SOUND" if torch.allclose(smoothed, counts.sum() + 1) else "FAULT")
    elif rank == 0:
        print(smoothed.item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
