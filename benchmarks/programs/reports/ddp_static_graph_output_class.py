"""https://github.com/pytorch/pytorch/issues/106690

With static_graph, DDP does not average the gradients of a model that returns its own dictionary
class.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


class Output(dict):
    pass


class Regressor(torch.nn.Linear):
    def forward(self, x):
        return Output(loss=super().forward(x).square().mean())


def work(rank):
    torch.manual_seed(0)
    net, batches = Regressor(4, 2), torch.randn(2, 8, 4)
    model = torch.nn.parallel.DistributedDataParallel(net, static_graph=True)
    model(batches[rank])["loss"].backward()
    if rank == 0 and "--truth" in sys.argv:
        plain = Regressor(4, 2)
        plain.load_state_dict(net.state_dict())
        plain(batches)["loss"].backward()
        print("SOUND" if torch.allclose(net.weight.grad, plain.weight.grad, atol=1e-5) else "FAULT")
    elif rank == 0:
        print(net.weight.grad.norm().item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
