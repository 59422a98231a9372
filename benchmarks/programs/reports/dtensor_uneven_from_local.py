"""https://github.com/pytorch/pytorch/issues/144109

Shards of other sizes than torch.chunk's are accepted by from_local with run_check, and full_tensor
returns other rows.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh


def work(rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    points = torch.randn(7, 3)
    mine = points.split([3, 4])[rank].clone()
    cloud = DTensor.from_local(
        mine, mesh, [Shard(0)], run_check=True, shape=points.shape, stride=points.stride()
    )
    whole = cloud.full_tensor()
    if rank == 0 and "--truth" in sys.argv:
        print("SOUND" if torch.equal(whole, points) else "FAULT")
    elif rank == 0:
        print(whole.mean(0).tolist())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
