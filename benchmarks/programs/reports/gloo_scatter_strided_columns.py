"""https://github.com/pytorch/pytorch/issues/24836

Gloo's scatter sends a strided tensor's memory as if it were contiguous.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


def work(rank):
    torch.manual_seed(0)
    readings = torch.randn(6, 2)
    channel = torch.zeros(6)
    dist.scatter(channel, list(readings.unbind(1)) if rank == 0 else None, src=0)
    if rank == 0 and "--truth" in sys.argv:
        print("SOUND" if torch.equal(channel, readings[:, 0]) else "FAULT")
    elif rank == 0:
        print(channel.mean().item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
