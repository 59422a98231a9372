"""https://github.com/pytorch/pytorch/issues/76527

Gloo's reduce leaves partial sums in the tensor of a rank that is not the destination.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


def work(rank):
    torch.manual_seed(rank)
    predicted, labels = torch.randint(2, (2, 50))
    confusion = torch.bincount(2 * labels + predicted).view(2, 2)
    dist.reduce(confusion, dst=0)
    if rank == 1 and "--truth" in sys.argv:
        print(
            "SOUND"
            if torch.equal(confusion.flatten(), torch.bincount(2 * labels + predicted))
            else "FAULT"
        )
    elif rank == 1:
        print("local accuracy", confusion.trace().item() / 50)


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
