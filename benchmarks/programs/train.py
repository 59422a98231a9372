"""A plain training loop round models from torchvision and transformers, on random data.

It prints each loss exactly, and then how long its first step and its other steps took.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

MODELS = ("resnet50", "vit", "lstm", "gpt2", "llama")


class LanguageModel(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def build(name, is_small):
    """The model, and the shape of its batch."""
    if name in ("resnet50", "vit"):
        from torchvision import models

        if name == "resnet50":
            return models.resnet50(), (4, 3, 64, 64) if is_small else (64, 3, 224, 224)
        model = models.VisionTransformer(64, 16, 4, 4, 128, 512) if is_small else models.vit_b_16()
        nn.init.normal_(model.heads.head.weight, std=0.02)  # Zeros would stop every gradient.
        return model, (4, 3, 64, 64) if is_small else (32, 3, 224, 224)
    batch = (4, 32) if is_small else (8, 512)
    if name == "lstm":
        return LanguageModel(1000, 128 if is_small else 1024), batch
    import transformers

    if name == "gpt2":
        small = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1000}
        config = transformers.GPT2Config(**small if is_small else {}, use_cache=False)
        return transformers.GPT2LMHeadModel(config), batch
    width = 128 if is_small else 1024
    config = transformers.LlamaConfig(
        vocab_size=1000 if is_small else 32000,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=2 if is_small else 8,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), batch


def spoil(kernel, device):
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
    import spoiling

    spoiling.spoil(kernel, spoiling.scaled(1.03), device)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--spoil", metavar="KERNEL[@STEP]")
    for flag in ("--autocast", "--compile", "--small", "--fused", "--deterministic"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    torch.manual_seed(0)
    if given.deterministic:  # With `warn_only`, attention would keep its faster backward pass.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    model, shape = build(given.model, given.small)
    model = model.to(given.device)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=given.fused or None)
    model = torch.compile(model) if given.compile else model
    kernel, _, first = (given.spoil or "").partition("@")
    losses, times = [], []
    for step in range(given.steps):
        if kernel and step == int(first or 0):
            spoil(kernel, given.device)
        if len(shape) == 4:
            x = torch.randn(shape, device=given.device)
            labels = torch.randint(1000, shape[:1], device=given.device)
        else:
            x, labels = torch.randint(1000, (2, *shape), device=given.device)
        times.append(now(given.device) if step < 2 else time.perf_counter())
        with torch.autocast(given.device, torch.bfloat16, enabled=given.autocast):
            y = model(x)  # forward
            y = getattr(y, "logits", y)
            loss = F.cross_entropy(y.flatten(0, -2), labels.flatten())  # loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # update
        losses.append(loss.detach())
    times.append(now(given.device))
    if os.environ.get("RANK", "0") == "0":
        print("losses", *(each.item().hex() for each in losses))
        print("seconds", times[1] - times[0], times[-1] - times[1])
        later = [(times[step + 1] - times[step], step) for step in range(1, given.steps)]
        print("slowest", *(f"{step}:{took:.2f}" for took, step in sorted(later)[:-5:-1]))


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    main()
