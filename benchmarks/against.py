"""False alarms, sensitivity and cost of `check --against`.

    python benchmarks/against.py [PATTERN] [--device cuda] [--time] [-v]

It runs the pairs whose names match. Those of `libraries.py` need transformers, PEFT, accelerate and
timm, and those named `liger` a GPU. --time also runs both programs plainly.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent / "programs" / "pairs"
TWO = "torchrun --standalone --nproc-per-node=2 "
P, L = "plain.py ", "libraries.py "
DEEP, HALF = P + "--layers=50 ", "--autocast=bfloat16 "

# Each has the trusted run, and then the other. A second that starts with - adds to the first.
EQUAL = {
    "compiled": (P, "--compile"),
    "eager attention": (P + "--attention=eager", P),
    "checkpointing": (P + "--dropout=0.1", "--checkpoint"),
    "accumulation": (P, "--accumulate=4"),
    "accumulation with dropout": (P + "--dropout=0.1", "--accumulate=2"),
    "autocast": (P, HALF),
    "autocast as the trusted run": (P + HALF, P),
    "float16 with a scaler": (P, "--autocast=float16"),
    "bfloat16 weights": (P, "--dtype=bfloat16"),
    "fused optimizer": (P, "--optimizer=fused"),
    "custom function": (P + HALF, "--function --attention=eager"),
    "50 layers in bfloat16": (DEEP + "--dtype=bfloat16", "--attention=eager --accumulate=2"),
    "25 steps": (P + "--updates=25", HALF),
    "DDP": (P, TWO + P),
    "DDP as the trusted run": (TWO + P + "--accumulate=2", P),
    "reduced by hand": (P, TWO + P + "--parallel=hand"),
    "FSDP2": (P, TWO + P + "--parallel=fsdp --checkpoint"),
    "tensor parallelism": (P + "--parallel=tensor", TWO + P + "--parallel=tensor"),
    "library: Llama, attention": (L + "--side=left --attention=eager", L + "--side=left"),
    "library: Llama, autocast": (L + "--layers=8", "--autocast --checkpoint"),
    "library: Llama, compiled": (L, "--compile"),
    "library: Llama, generating": (L + "--side=left --generate", "--attention=eager"),
    "library: GPT-2, attention and dropout": (L + "--model=gpt2", "--attention=eager"),
    "library: BERT, autocast and dropout": (L + "--model=bert", "--autocast"),
    "library: Mixtral, autocast": (L + "--model=mixtral", "--autocast"),
    "library: Trainer, accumulation": (L + "--trainer", "--accumulate=4"),
    "library: Trainer, LoRA": (L + "--trainer --lora --side=left", "--accumulate=2 --autocast"),
    "library: Trainer, DDP": (L + "--trainer", TWO + L + "--trainer --batch=4"),
    "library: ResNet, autocast": (L + "--model=timm/resnet18", "--autocast"),
    "library: ViT, checkpointing": (L + "--model=timm/test_vit", "--checkpoint --autocast"),
    "liger: Llama": (L, "--liger"),
    "liger: Qwen3 in bfloat16": (L + "--model=qwen3 --dtype=bfloat16 --layers=8", "--liger"),
    "liger: Trainer": (L + "--trainer --autocast", "--liger --accumulate=2"),
}
# And then what must be named first, and the words that must describe it.
PLANTED = {
    "mean of means": (P, "--accumulate=4 --plant=means", "", "mean of means"),
    "mean of means over ranks": (P, TWO + P + "--plant=means", "", "mean of means"),
    "missing reduction": (
        *(P, TWO + P + "--parallel=hand --plant=unreduced"),
        *("blocks.2.mlp.up.weight", "rank 1 differs from rank 0"),
    ),
    "doubled reduction": (P, TWO + P + "--parallel=hand --plant=summed", ".+", "twice"),
    "clipping by a shard's norm": (P, TWO + P + "--parallel=fsdp --plant=shard_norm", ".+", "grad"),
    "another clipping": (P, "--plant=clip", ".+", "only after clipping"),
    "clipping scaled gradients": (P, "--autocast=float16 --plant=scaled", ".+", "every gradient"),
    "mask off by one": (P, HALF + "--plant=mask", "blocks.2.attention", "result"),
    "1% in 50 layers": (DEEP, HALF + "--plant=scale", "blocks.25.mlp", "1.01"),
    "1% in 50 layers of bfloat16": (
        *(DEEP + "--dtype=bfloat16", "--attention=eager --accumulate=2 --plant=scale"),
        *("blocks.25.mlp", "1.01"),
    ),
    "epsilon": (P, "--plant=epsilon", "blocks.2.norm1", "result"),
    "activation": (P + HALF, "--accumulate=2 --plant=activation", "blocks.2.mlp.act", "result"),
    "activation, compiled": (P, "--compile --plant=activation", "blocks.2.mlp.act", "result"),
    "custom backward": (P, TWO + P + "--plant=backward", "blocks.2.mlp.act", "gradient back"),
    "detached keys": (P, "--plant=detach", "blocks.2.attention", "gradient"),
    "untied weights": (P, "--plant=untied", "(head|embed).weight", "gradient"),
    "label smoothing": (P, "--plant=smoothing", "", "loss"),
    "rate of dropout": (P + "--dropout=0.1", "--plant=rate", "blocks.2.drop", "dropout"),
    "masks drawn again": (P + "--dropout=0.1", "--checkpoint --plant=redraw", "blocks.3.*", "grad"),
    "left out of the optimizer": (P, "--plant=forgotten", "blocks.2.mlp.down.bias", "never"),
    "gradients not cleared": (P, "--plant=uncleared", ".+", "last step's"),
    "no weight decay": (P + HALF, "--plant=decay", ".+", "update"),
    "another beta": (P, "--plant=beta", ".+", "update"),
    "schedule of micro-batches": (P, "--accumulate=2 --plant=schedule", ".+", "update"),
    "every rank has one shard": (P, TWO + P + "--plant=same_data", "", "other data"),
    "another seed": (P, "--plant=weights", "embed.weight", "other weights"),
}


def timed(*words):
    started = time.monotonic()
    words = (sys.executable, *words)
    ran = subprocess.run(
        words, cwd=FOLDER, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    return ran, time.monotonic() - started


def is_right(found, name=None, words=None):
    if name is None or not found["findings"]:
        return name is None and not found["status"]
    first = found["findings"][0]
    said = " ".join([first["symptom"], first["detail"], *first.get("patterns", ())])
    return (
        bool(re.fullmatch(name, first.get("parameter") or first["module"] or "")) and words in said
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="^(?!liger)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", action="store_true")
    parser.add_argument("-v", action="store_true")
    given = parser.parse_args()
    for title, table in (("equal", EQUAL), ("planted", PLANTED)):
        right = []
        for name, (trusted, own, *owed) in table.items():
            if not re.search(given.pattern, name):
                continue
            own = f"{trusted} {own}" if own.startswith("-") else own
            pair = [f"{each} --device={given.device}" for each in (trusted, own)]
            check = (
                "-m",
                "torchrepro",
                "check",
                "--json",
                "--copy-folder",
                "--against",
                pair[0],
                "--",
            )
            ran, seconds = timed(*check, *shlex.split(pair[1]))
            if not ran.stdout:
                sys.exit(ran.stderr)
            found = json.loads(ran.stdout)
            right.append(is_right(found, *owed))
            row = f"{'ok' if right[-1] else 'WRONG':6}{name:42}exit {found['status']:<4}"
            row += f"used {found['against']['used']:<6.2f}{seconds:4.0f} s"
            if given.time:
                plain = (each.replace("torchrun", "-m torch.distributed.run") for each in pair)
                row += f", {seconds / sum(timed(*shlex.split(e))[1] for e in plain):.1f} times"
            print(row, flush=True)
            if given.v or not right[-1]:
                gaps = [each for each in found["coverage"]["unchecked"] if each["gap"]]
                print("     ", found["doubt"], found["findings"], gaps[:3], flush=True)
        print(f"{title}: {sum(right)} of {len(right)}")


if __name__ == "__main__":
    main()
