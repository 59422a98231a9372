"""A language model in plain torch, with many ways to run it. --plant puts one difference in."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
for option, default in {
    **{"layers": 4, "width": 64, "length": 32, "batch": 8, "accumulate": 1, "updates": 4},
    **{"device": "cpu", "autocast": "", "dtype": "float32", "parallel": "ddp", "plant": ""},
    **{"attention": "sdpa", "optimizer": "foreach", "dropout": 0.0, "vocabulary": 256, "seed": 0},
}.items():
    parser.add_argument(f"--{option}", type=type(default), default=default)
for option in ("compile", "checkpoint", "function"):
    parser.add_argument(f"--{option}", action="store_true")
given = parser.parse_args()
PLANT, FAULTY = given.plant, given.layers // 2


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x, is_faulty):
        context.save_for_backward(x)
        context.is_faulty = is_faulty
        return F.silu(x)

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 if context.is_faulty else 1 + x * (1 - gate)), None


class Activation(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.plant = plant

    def forward(self, x):
        if given.function or self.plant == "backward":
            return Swish.apply(x, self.plant == "backward")
        return F.gelu(x) if self.plant == "activation" else F.silu(x)


class Attention(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(given.width, given.width) for _ in range(4))
        self.plant = plant

    def forward(self, x):
        q, k, v = (e(x).unflatten(-1, (-1, 16)).transpose(1, 2) for e in (self.q, self.k, self.v))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
        mask, scale = mask.tril(int(self.plant == "mask")), 16**-0.5
        k = k.detach() if self.plant == "detach" else k
        if given.attention == "sdpa":
            y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        else:
            y = (q @ k.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1).to(v.dtype) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.up = nn.Linear(given.width, 4 * given.width)
        self.act = Activation(plant)
        self.down = nn.Linear(4 * given.width, given.width)
        self.plant = plant

    def forward(self, x):
        y = self.down(self.act(self.up(x)))
        return y * 1.01 if self.plant == "scale" else y


class Block(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.norm1 = nn.LayerNorm(given.width, 1e-6 if plant == "epsilon" else 1e-5)
        self.attention = Attention(plant)
        self.norm2 = nn.LayerNorm(given.width)
        self.mlp = FeedForward(plant)
        self.drop = nn.Dropout(given.dropout * (1 + (plant == "rate")))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.drop(self.mlp(self.norm2(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(given.vocabulary, given.width)
        self.places = nn.Embedding(given.length, given.width)
        plants = (PLANT if n == FAULTY else "" for n in range(given.layers))
        self.blocks = nn.ModuleList(map(Block, plants))
        self.norm = nn.LayerNorm(given.width)
        self.head = nn.Linear(given.width, given.vocabulary, bias=False)
        for each in (self.embed, self.places):
            nn.init.normal_(each.weight, std=0.1)
        self.head.weight = self.embed.weight
        if PLANT == "untied":
            self.head.weight = nn.Parameter(self.embed.weight.detach().clone())

    def forward(self, tokens):
        x = self.embed(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            if given.checkpoint:
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=PLANT != "redraw")
            else:
                x = block(x)
        return self.head(self.norm(x))


def spread(model):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh(given.device, (dist.get_world_size(),))
    if given.parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    for block in model.blocks:
        if given.parallel == "fsdp":
            fully_shard(block, mesh=mesh)
        elif given.parallel == "tensor":
            columns = ("attention.q", "attention.k", "attention.v", "mlp.up")
            plan = {each: parallel.ColwiseParallel() for each in columns}
            plan |= {each: parallel.RowwiseParallel() for each in ("attention.out", "mlp.down")}
            parallel.parallelize_module(block, mesh, plan)
    return fully_shard(model, mesh=mesh) if given.parallel == "fsdp" else model


def reduce_by_hand(model):
    for name, each in model.named_parameters():
        if PLANT != "unreduced" or name != f"blocks.{FAULTY}.mlp.up.weight":
            dist.all_reduce(each.grad)
            each.grad /= 1 if PLANT == "summed" else dist.get_world_size()


def clip(parameters):
    if PLANT == "shard_norm":
        local = [each.grad.to_local() for each in parameters]
        torch._foreach_mul_(local, (0.5 / nn.utils.get_total_norm(local)).clamp(max=1))
    elif given.parallel != "tensor":
        nn.utils.clip_grad_norm_(parameters, 0.25 if PLANT == "clip" else 0.5)


def main():
    torch.manual_seed(given.seed + (PLANT == "weights"))
    with torch.device(given.device):
        model = inner = Model().to(getattr(torch, given.dtype))
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = spread(model)
        if given.parallel != "tensor":
            rank, ranks = dist.get_rank(), dist.get_world_size()
    model = torch.compile(model) if given.compile else model
    parameters = list(model.parameters())
    left_out = inner.blocks[FAULTY].mlp.down.bias if PLANT == "forgotten" else None
    optimizer = torch.optim.AdamW(
        [each for each in parameters if each is not left_out],
        lr=1e-3,
        betas=(0.9, 0.999 if PLANT == "beta" else 0.95),
        weight_decay=0.0 if PLANT == "decay" else 0.1,
        **{"fused": True} if given.optimizer == "fused" else {"foreach": False},
    )
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 8, 1))
    scaler = torch.amp.GradScaler(given.device, enabled=given.autocast == "float16")
    data = torch.Generator().manual_seed(given.seed)
    for _ in range(given.updates):
        tokens = torch.randint(given.vocabulary, (given.batch, given.length + 1), generator=data)
        lengths = torch.randint(4, given.length + 1, (given.batch, 1), generator=data)
        labels = tokens[:, 1:].masked_fill(torch.arange(given.length) >= lengths, -100)
        first = 0 if PLANT == "same_data" else rank
        own = (e[first::ranks].to(given.device) for e in (tokens[:, :-1], labels))
        for x, y in zip(*(each.chunk(given.accumulate) for each in own), strict=True):
            dtype = getattr(torch, given.autocast, None)
            with torch.autocast(given.device, dtype) if dtype else contextlib.nullcontext():
                logits = model(x).flatten(0, 1).float()
            smoothing = 0.1 if PLANT == "smoothing" else 0.0
            loss = F.cross_entropy(logits, y.flatten(), reduction="sum", label_smoothing=smoothing)
            count = (y >= 0).sum() * given.accumulate if PLANT == "means" else lengths.sum() / ranks
            scaler.scale(loss / count).backward()
            if PLANT == "schedule":
                warm_up.step()
        if given.parallel == "hand":
            reduce_by_hand(model)
        if PLANT != "scaled":
            scaler.unscale_(optimizer)
        clip(parameters)
        scaler.step(optimizer)
        scaler.update()
        if PLANT != "schedule":
            warm_up.step()
        if PLANT != "uncleared":
            model.zero_grad()
    if "RANK" in os.environ:
        dist.destroy_process_group()


main()
