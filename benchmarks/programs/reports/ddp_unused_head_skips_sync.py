"""https://github.com/pytorch/pytorch/issues/128949

With an unused parameter, DDP's first backward raises nothing and leaves gradients unaveraged.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 2)
        self.spare_head = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.head(x)


def work(rank):
    torch.manual_seed(0)
    net, batches = Net(), torch.randn(2, 8, 4)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(batches[rank]).square().mean().backward()
    optimizer.step()
    if "--truth" in sys.argv:
        copies = [torch.zeros(2, 4) for _ in range(2)]
        dist.all_gather(copies, net.head.weight.detach())
        if rank == 0:
            print("SOUND" if torch.allclose(*copies) else "FAULT")
    elif rank == 0:
        print(net.head.weight.norm().item())


def start(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start, (folder,), nprocs=2)
