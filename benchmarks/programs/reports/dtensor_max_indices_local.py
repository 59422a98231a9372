"""https://github.com/pytorch/pytorch/issues/168940

The indices of a DTensor's max over its sharded dimension are combined from shard-local ones. It
needs torch 2.9.1.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def work(rank):
    torch.manual_seed(0)
    logits = torch.randn(6, 8)
    sharded = distribute_tensor(logits, init_device_mesh("cpu", (2,)), [Shard(1)])
    _, best = torch.max(sharded, dim=1)
    tokens = best.full_tensor()
    if rank == 0 and "--truth" in sys.argv:
        print("SOUND" if torch.equal(tokens, logits.argmax(1)) else "FAULT")
    elif rank == 0:
        print(tokens.tolist())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
