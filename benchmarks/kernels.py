"""Checks libraries of custom kernels, for false alarms, gaps, changed results and cost.

    python benchmarks/kernels.py [--only PATTERN] [-n WORKERS] [--configurations N] [--device cpu]

It needs liger-kernel, transformers and flash-linear-attention. Each program trains alone, which
compiles its kernels, and then twice under `check`. The second time gives the cost.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

MODELS = ("llama", "qwen3", "gemma2")
HEADS = {"num_heads": 2}
LAYERS = {
    "GatedDeltaNet": {**HEADS, "head_dim": 64, "expand_v": 1},
    "DeltaNet": HEADS,
    "GatedLinearAttention": HEADS,
    "LightNetAttention": {"expand_ratio": 64},
    "MultiScaleRetention": HEADS,
    "LinearAttention": HEADS,
    "HGRNAttention": {},
    "HGRN2Attention": {"expand_ratio": 64},
    "RWKV6Attention": HEADS,
    "ForgettingAttention": HEADS,
    "GatedSlotAttention": HEADS,
    "BasedLinearAttention": {"num_heads": 2, "num_key_value_heads": 2},
    "KimiDeltaAttention": {**HEADS, "head_dim": 64},
}
PROGRAMS = [
    f"{library} {name} {dtype}"
    for library, names in (("liger", MODELS), ("fla", LAYERS))
    for name in names
    for dtype in ("float32", "bfloat16")
    if (name, dtype) != ("DeltaNet", "float32")  # It refuses that dtype.
]
SIZES = {"cuda": (4, 200, 30), "cpu": (1, 70, 2)}
"""The batch, the length and the steps. Triton's interpreter runs each block in Python."""
WIDTH = 128


def liger(name, batch, length, device, dtype):
    import torch
    import transformers
    from liger_kernel.transformers import monkey_patch

    getattr(monkey_patch, f"apply_liger_kernel_to_{name}")()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 344, "vocab_size": 1000, "head_dim": 32}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, dtype)
    tokens = torch.randint(1000, (batch, length if device == "cuda" else 9), device=device)
    return model, lambda: model(tokens, labels=tokens).loss


def fla(name, batch, length, device, dtype):
    import torch
    from fla import layers

    model = getattr(layers, name)(hidden_size=WIDTH, **LAYERS[name]).to(device, dtype)
    x, target = torch.randn(2, batch, length, WIDTH, device=device, dtype=dtype)
    return model, lambda: (model(x)[0] - target).float().square().mean()


def train(program, device):
    """Gives the losses, and the usual time of a late step."""
    import torch

    library, name, dtype = program.split()
    batch, length, steps = SIZES[device]
    torch.manual_seed(0)
    model, loss_of = globals()[library](name, batch, length, device, getattr(torch, dtype))
    optimizer, losses, times = torch.optim.SGD(model.parameters(), 0.01), [], []
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - began)
    return losses, statistics.median(times[steps // 2 :])


def checked(program, device):
    """Also gives the time that each pass of each distinct kernel call took to judge."""
    import torchrepro
    from torchrepro.worker.ops.kernels import judging

    costs, judge = [], judging.judge

    def timed(*given):
        began = time.perf_counter()
        found = judge(*given)
        costs.append(time.perf_counter() - began)
        return found

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),  # The block prints its answer there.
        mock.patch.object(judging, "judge", timed),
        torchrepro.check(folder) as report,
    ):
        losses, step_s = train(program, device)
    return report, losses, step_s, costs


def measure(program, arguments):
    import triton

    if most := arguments.configurations:
        tuner = triton.runtime.Autotuner
        make = tuner.__init__

        def with_few(self, *args, **kwargs):
            make(self, *args, **kwargs)
            self.configs = self.configs[:most]

        tuner.__init__ = with_few
    alone, _ = train(program, arguments.device)
    again, alone_s = train(program, arguments.device)
    for _ in range(2 if arguments.device == "cuda" else 1):
        report, losses, step_s, costs = checked(program, arguments.device)
        answer = report.to_json()
        found = {
            "findings": [f"{e['operator']} {e['symptom']}: {e['detail']}" for e in report.findings],
            "unchecked": [
                f"{'GAP ' * e['gap']}{e['operator']}: {e['reason']}"
                for e in answer["coverage"]["unchecked"]
                if e["gap"] or e["operator"].endswith(("Function", "kernel"))
            ],
            "kernels": sorted({f"{e['operator']} ({e['basis']})" for e in answer["kernels"]}),
            "losses": "vary alone" if alone != again else "equal" if losses == alone else "CHANGED",
            "passes": len(costs),
            "dearest_s": round(max(costs, default=0.0), 2),
            "later_steps": round(step_s / alone_s, 2),
        }
        print(json.dumps(found), flush=True)  # The first stands, should the second be cut off.


def in_a_process(program, arguments):
    command = [sys.executable, __file__, *sys.argv[1:], "--program", program]
    try:
        ran = subprocess.run(command, capture_output=True, timeout=arguments.seconds)
    except subprocess.TimeoutExpired as late:
        ran = late
    lines = [e for e in (ran.stdout or b"").decode().splitlines() if e.startswith("{")]
    if lines:
        return json.loads(lines[-1])
    is_late = isinstance(ran, subprocess.TimeoutExpired)
    return {"error": "it ran out of time" if is_late else ran.stderr.decode().strip()[-600:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--only", default="", help="a pattern for the programs' names")
    parser.add_argument("-n", type=int, default=1, help="more than one spoils the times")
    parser.add_argument("--configurations", type=int, help="autotune only the first so many")
    parser.add_argument("--seconds", type=float, help="the limit for each program")
    parser.add_argument("--program", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.program:
        return measure(arguments.program, arguments)
    chosen, results = [each for each in PROGRAMS if re.search(arguments.only, each)], []
    with concurrent.futures.ThreadPoolExecutor(arguments.n) as pool:
        running = {pool.submit(in_a_process, each, arguments): each for each in chosen}
        for each in concurrent.futures.as_completed(running):
            results.append(each.result())
            print(running[each], json.dumps(results[-1], indent=1), flush=True)
    ran = [each for each in results if "error" not in each]
    accused = sum(bool(each["findings"]) for each in ran)
    gaps = sum(any(e.startswith("GAP") for e in each["unchecked"]) for each in ran)
    changed = sum(each["losses"] == "CHANGED" for each in ran)
    print(
        f"{len(ran)} of {len(chosen)} ran: {accused} accused, {gaps} with gaps, {changed} changed"
    )
    if ran:
        print(f"the dearest pass of a kernel took {max(each['dearest_s'] for each in ran)} s")
        print(f"later steps took {statistics.median(e['later_steps'] for e in ran)} times as long")
    return int(bool(accused or changed))


if __name__ == "__main__":
    sys.exit(main())
