"""DDP on two ranks, after FSDP or after each kind of collective has arrived `spoilt` on rank 1."""

import contextlib
import ctypes
import io
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

CPU = torch.device("cpu")


def arrived(rank, *tensors):
    """A change that no operator makes stands for a fault of the transport."""
    for each in tensors if rank else ():
        ctypes.c_uint8.from_address(each.address + 3).value ^= 1


def exchange(rank):
    def x(*shape, dtype=torch.float32):
        made = torch.randn(shape or (6, 200)).to(dtype)
        made.address = made.data_ptr()
        return made

    dist.all_reduce(y := x())
    arrived(rank, y)
    dist.all_reduce(y := x(dtype=torch.bfloat16), dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(y := x(), 0)
    arrived(rank, y)
    dist.reduce(y := x(), 1)
    arrived(rank, y)
    dist.all_gather(ys := [x(), x()], x())
    arrived(rank, *ys)
    dist.all_gather_into_tensor(y := x(12, 200), x())
    arrived(rank, y)
    dist.gather(x(), ys := [x(), x()] if rank else None, 1)
    arrived(rank, *ys or ())
    dist.scatter(y := x(), None if rank else [x(), x()], 0)
    arrived(rank, y)
    dist.all_to_all_single(y := x(8 if rank else 4, 200), x(), [4 if rank else 2] * 2, [2, 4])
    arrived(rank, y)
    dist.reduce_scatter_tensor(y := x(3, 200), x())
    arrived(rank, y)
    (dist.recv if rank else dist.send)(y := x(), 1 - rank)
    arrived(rank, y)
    (dist.isend if rank else dist.irecv)(y := x(), 1 - rank, tag=3).wait()
    functional.all_reduce(x(), "avg", dist.group.WORLD).add(1)
    functional.reduce_scatter_tensor(x(), "sum", 0, dist.group.WORLD).add(1)
    dist.all_gather_object([None, None], {"rank": rank})
    dist.barrier()


def sharded(is_in_place):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    layer = fully_shard(torch.nn.Linear(8, 8), mesh=mesh, reshard_after_forward=False)
    for is_last in (False, True):
        layer.set_requires_gradient_sync(is_last)
        y = layer(torch.randn(3, 5, 8))
        (y.add_(1) if is_in_place else y + 1).square().mean().backward()


def replicated(rank):
    def trained(wrap=lambda model: model, averages=False, is_local=False):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        with model.no_sync():
            model(torch.randn(2, 4)).sum().backward()
        model(torch.randn(2, 4)).sum().backward()
        with model.no_sync() if is_local else contextlib.nullcontext():
            yield wrap(model)(torch.randn(2, 4)).sum()
        for each in model.parameters() if averages else ():
            dist.all_reduce(each.grad)
        torch.optim.SGD(model.parameters(), 0.1).step()

    for how in ({}, {"is_local": True}, {"wrap": lambda e: e.module, "averages": True}):
        for loss in trained(**how):
            loss.backward()
    for loss in trained(lambda model: model.module):
        loss.backward()  # replicas


def through_collectives(rank):
    def features():
        weight = torch.randn(4, 3, requires_grad=True)
        return torch.randn(5, 4) @ weight, torch.ones((), requires_grad=True)

    own, _ = features()
    dist.all_reduce(centre := own.mean(0))  # unexchanged
    (own - centre / 2).square().sum().backward()
    own, _ = features()
    dist.all_reduce(metric := own.abs().mean())
    dist.all_reduce(loss := own.square().sum())
    (loss / 2 + (own * (metric / 2).detach()).sum()).backward()
    own, scale = features()
    dist.all_gather(every := [torch.empty(5, 3), torch.empty(5, 3)], own)  # unexchanged
    (torch.cat(every) * scale).sum().backward()
    own, scale = features()
    dist.all_gather(every := [torch.empty(5, 3), torch.empty(5, 3)], own)
    every[rank] = own
    dist.all_gather(keys := [torch.empty(5, 3), torch.empty(5, 3)], own.relu())
    fixed = torch.cat(keys).detach().T * scale + torch.cat(keys).data.mT * scale
    dist.all_gather(keys := [torch.empty(5, 3), torch.empty(5, 3)], own.tanh())  # unexchanged
    (torch.cat(every) * scale + (fixed + torch.cat(keys).T * scale).T).sum().backward()

    dist.reduce(counts := torch.arange(4) + rank + 1, 0)  # spoilt_input
    print(counts.sum().item(), file=io.StringIO())
    dist.reduce(counts := torch.arange(4) + rank + 1, 0)
    (counts / 2).tolist()
    dist.broadcast(counts, 0)
    print(counts.sum().item(), file=io.StringIO())


def under_other_wrappers(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    def fsdp(strategy, **options):
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 4)
        return FullyShardedDataParallel(
            layer, sharding_strategy=ShardingStrategy[strategy], device_id=CPU, **options
        )

    def loss_of(model):
        return model(torch.ones(2, 4) + rank).square().sum()

    def update(model):
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()

    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    for model in (fsdp("NO_SHARD"), fsdp("FULL_SHARD", use_orig_params=True)):
        loss_of(model).backward()
        update(model)
    loss_of(model := fsdp("HYBRID_SHARD", device_mesh=mesh)).backward()  # unsynchronised
    update(model)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with model.no_sync():  # Local SGD lets the weights drift apart.
        loss_of(model).backward()
    loss_of(torch.nn.Linear(4, 4)).backward()
    update(model)
    loss_of(model).backward()
    update(model)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with model.no_sync():
        loss_of(model).backward()
        loss = loss_of(model)
    loss.backward()  # unsynchronised
    update(model)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    torch.nn.init.constant_(model.module.bias, rank)
    loss_of(model).backward()  # unsynchronised
    update(model)


def on_shards(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x = distribute_tensor(torch.randn(5, 6), mesh, [Replicate()])
    up, down = (distribute_tensor(torch.randn(6, 6), mesh, [Shard(at)]) for at in (1, 0))
    y = (x @ up.requires_grad_()).relu() @ down.requires_grad_()
    y.softmax(1).t().cumsum(0).square().sum().backward()
    terms = DTensor.from_local(torch.arange(4.0) * (1 - 3 * rank), mesh, [Partial()])
    # This rule claims that a sum of terms can be clamped term by term.
    rules = DTensor._op_dispatcher._custom_op_handlers
    rules[torch.ops.aten.relu.default] = lambda _, given, __: DTensor(
        given[0]._local_tensor.relu(), given[0]._spec, requires_grad=False
    )
    up.detach().relu()
    terms.relu()  # sharded
    x.t().mul_(2)
    down.detach().clone()[:2].zero_()
    rows = down.detach().clone()
    rows[:2].zero_()  # sharded
    rows.full_tensor()
    uneven = DTensor.from_local(torch.arange(2.0 + rank), mesh, [Shard(0)]).square()
    uneven.mean()  # sharded
    DTensor.from_local(torch.ones(2) + rank, mesh, [Replicate()]).full_tensor()  # sharded


def on_sharded_weights(rank):
    from torch.distributed.fsdp import fully_shard

    class Experts(torch.nn.ModuleList):
        def forward(self, x, task):
            return self[task](x)

    torch.manual_seed(0)
    layers = (torch.nn.Linear(4, 4) for _ in range(2))
    model = fully_shard(Experts(layers), mesh=dist.init_device_mesh("cpu", (2,)))
    model(torch.randn(3, 4), 1).sum().backward()
    model.zero_grad()
    model(torch.randn(3, 4), rank).sum().backward()  # sharded
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    optimizers = []
    for seed in (0, rank):
        torch.manual_seed(seed)
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        model(torch.randn(3, 4) + rank).sum().backward()
        optimizers.append(torch.optim.SGD(model.parameters(), 0.1))
    optimizers[0].step()
    optimizers[1].step()  # sharded


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    if sys.argv[1] == "spoilt":
        exchange(rank)
        replicated(rank)
    elif sys.argv[1] == "training":
        through_collectives(rank)
        under_other_wrappers(rank)
    elif sys.argv[1] == "shards":
        on_shards(rank)
        on_sharded_weights(rank)
    else:
        sharded(sys.argv[1] == "in place")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(3):
        model(torch.randn(2, 4)).sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (folder,), 2, start_method="fork")
