"""https://github.com/pytorch/pytorch/issues/104336

After a DDP model is converted and converted back (the report moved it between devices; here the
dtype), gradients are no longer averaged.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


def batch_of(rank):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(rank))


def work(rank):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    model.double()
    with torch.no_grad():
        validation = model(batch_of(5).double()).square().mean()
    model.float()
    model(batch_of(rank)).square().mean().backward()
    grad = model.module.weight.grad
    if rank == 0 and "--truth" in sys.argv:
        w = model.module.weight.detach().requires_grad_()
        (
            torch.cat([batch_of(0), batch_of(1)]) @ w.T + model.module.bias.detach()
        ).square().mean().backward()
        print("SOUND" if torch.allclose(grad, w.grad, atol=1e-5) else "FAULT")
    elif rank == 0:
        print(validation.item(), grad.norm().item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
