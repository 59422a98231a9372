"""https://github.com/pytorch/pytorch/issues/172812

local_map infers its output's global shape as if the shards were even, so a mean over an odd batch
is wrong.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import local_map


def work(rank):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    batch = torch.randn(5, 4)
    energy = local_map(
        lambda rows: rows.square(),
        out_placements=[Shard(0)],
        in_placements=([Shard(0)],),
        device_mesh=mesh,
    )
    loss = energy(distribute_tensor(batch, mesh, [Shard(0)])).mean().full_tensor()
    if rank == 0 and "--truth" in sys.argv:
        print("SOUND" if torch.allclose(loss, batch.square().mean()) else "FAULT")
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
