"""https://github.com/pytorch/pytorch/issues/139735

An in-place initialisation of a slice along a DTensor's sharded dimension writes to a temporary and
is lost.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def work(rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    full, x = torch.randn(8, 8), torch.randn(8)
    weight = distribute_tensor(full.clone(), mesh, [Shard(0)])
    torch.nn.init.zeros_(weight[:2])
    out = weight.full_tensor() @ x
    if rank == 0 and "--truth" in sys.argv:
        torch.nn.init.zeros_(full[:2])
        print("SOUND" if torch.allclose(out, full @ x) else "FAULT")
    elif rank == 0:
        print(out.tolist())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
