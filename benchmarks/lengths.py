"""What `check` costs where lengths change: dynamic padding, and decoding with a cache.

    python benchmarks/lengths.py [--device cuda] [--width N] [--layers N] [--only PATTERN]

It needs transformers. Each program runs alone and under `check`, and is timed after its first
step: by the processor time of one thread on a CPU, and by the clock on a GPU.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import time

STEPS, TOKENS = 200, 1000


def padding(model, device, begin):
    import torch

    optimizer, lengths = torch.optim.AdamW(model.parameters()), random.Random(0)
    for step in range(STEPS + 1):
        if step == 1:
            begin()
        rows = [torch.randint(1, 1000, (lengths.randint(8, 140),)) for _ in range(4)]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
        labels = tokens.masked_fill(tokens == 0, -100)
        model(tokens, attention_mask=tokens != 0, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def generate(model, device, begin):
    import torch

    def second_token(tokens, scores):
        if tokens.shape[1] == 10:
            begin()
        return scores

    counts = dict.fromkeys(["min_new_tokens", "max_new_tokens"], TOKENS + 2)
    prompt = torch.randint(3, 1000, (1, 9), device=device)
    model.eval().generate(prompt, logits_processor=[second_token], do_sample=True, **counts)


def decode(model, device, begin):
    import torch

    tokens, cache = torch.randint(1000, (1, 9), device=device), None
    with torch.inference_mode():
        for step in range(TOKENS + 2):
            if step == 2:
                begin()
            output = model.eval()(tokens, past_key_values=cache)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values


PROGRAMS = {each.__name__: each for each in (padding, generate, decode)}


def measure(given):
    import torch
    import transformers

    def now():
        if given.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=given.width,
        intermediate_size=given.width * 3,
        num_hidden_layers=given.layers,
        num_attention_heads=4,
    )
    with torch.device(given.device):
        model, began, first = transformers.LlamaForCausalLM(config), [], []

    def begin():
        began.append(now())
        if given.device == "cuda":
            first.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()

    PROGRAMS[given.run](model, given.device, begin)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if given.device == "cuda":
        memory = torch.cuda.max_memory_allocated()
    print("measured", now() - began[0], memory, max([memory, *first]), file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.run:
        measure(given)
        return
    for name in filter(re.compile(given.only).search, PROGRAMS):
        words, figures = [*sys.argv, f"--run={name}"], []
        for check in ([], ["-m", "torchrepro", "check", "--json", "--"]):
            done = subprocess.run([sys.executable, *check, *words], capture_output=True, text=True)
            figures.append(map(float, re.search("measured (.*) (.*) (.*)", done.stderr).groups()))
        (alone_s, watched_s), (alone, watched), peaks = zip(*figures, strict=True)
        found = json.loads(done.stdout)
        print(
            f"{name:9}{alone_s:5.1f} s alone, {watched_s / alone_s:.2f} times as long, "
            f"{watched / alone:.2f} times the memory "
            f"({peaks[1] / peaks[0]:.2f} with the first step); "
            f"{found['watched_steps']} steps watched, "
            f"{found['coverage']['checked']} calls checked, exit {found['status']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
