"""https://github.com/verl-project/verl/issues/7493

FSDP with HYBRID_SHARD and a shard group of one falls back to NO_SHARD on that group and never
averages over the replicas.
"""

import copy
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy


def batch_of(rank):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))


def work(rank):
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 4, bias=False)
    plain = copy.deepcopy(layer)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("ddp", "fsdp"))
    model = FullyShardedDataParallel(
        layer,
        device_mesh=mesh,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_id=torch.device("cpu"),
    )
    model(batch_of(rank)).square().mean().backward()
    grad = next(model.parameters()).grad
    if rank == 0 and "--truth" in sys.argv:
        plain(torch.cat([batch_of(0), batch_of(1)])).square().mean().backward()
        print(
            "SOUND"
            if torch.allclose(grad.flatten(), plain.weight.grad.flatten(), atol=1e-5)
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
