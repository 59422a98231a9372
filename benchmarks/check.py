"""What `torchrepro check` finds, misses and costs, on real models. It needs transformers.

python benchmarks/check.py healthy  coverage, false alarms and equal losses
python benchmarks/check.py spoilt   30 spoilt kernels, each to be named with its line
python benchmarks/check.py buried   bundled silent faults, each inside a model of 50 layers
python benchmarks/check.py cost     the first step, and 200 more, with and without it
"""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from torchrepro.model.advisories.records import ModeFamily, release
from torchrepro.services import advisory_files, catalog, known_calls

PROGRAMS = Path(__file__).resolve().with_name("programs")
TRAIN = PROGRAMS / "train.py"
MODELS = ("resnet50", "vit", "lstm", "gpt2", "llama")
INITIALISERS = ("uniform_", "normal_")
RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
SPOILT = """
    resnet50 forward convolution max_pool2d_with_indices mean.dim relu_ addmm
    resnet50 forward convolution_backward threshold_backward max_pool2d_with_indices_backward
    vit forward native_layer_norm gelu gelu_backward native_layer_norm_backward cat mm
    lstm forward embedding_dense_backward sum.dim_IntList
    lstm loss _log_softmax nll_loss_forward _log_softmax_backward_data nll_loss_backward
    gpt2 forward tanh tanh_backward pow.Tensor_Scalar
    llama forward silu silu_backward rsqrt silu@20
    llama update _fused_adamw_
"""
UPDATES = {
    "cpu": "addcdiv_ lerp_.Scalar",
    "cuda": "_foreach_addcdiv_.ScalarList _foreach_lerp_.Scalar",
}


def run(words, *, checked=True):
    """What it printed, and check's JSON."""
    with tempfile.TemporaryDirectory() as folder:
        check = ["-m", "torchrepro", "check", "--json", f"--out={folder}", "--"] if checked else []
        command = [sys.executable, *check, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=PROGRAMS)
    return done.stdout + done.stderr, json.loads(done.stdout) if checked else None


def said(output, word):
    found = re.search(rf"^{word} (.*)", output, re.MULTILINE)
    return found[1].split() if found else None


def listed(found):
    words = [
        f"{each['operator']} {each['symptom']} at {each['line']}" for each in found["findings"]
    ]
    return "; ".join(filter(None, [*words, found["doubt"]]))


def healthy(given):
    def one(form):
        launcher = RANKS if "ranks" in form else ()
        options = [each for each in form.split() if each != "ranks"]
        words = [*launcher, TRAIN, *options, f"--device={given.device}", "--deterministic"]
        words += ["--small"] if given.device == "cpu" or given.small else []
        (output, found), (alone, _) = run(words), run(words, checked=False)
        coverage = found["coverage"]
        is_equal = said(alone, "losses") and said(output, "losses") == said(alone, "losses")
        draws = [each for each in coverage["unchecked"] if each["why"] == "drawn"]
        reasons = [
            "{operator} x{calls}: {reason:.80}".format(**each)
            for each in coverage["unchecked"]
            if each not in draws
        ]
        print(
            f"{form:32} exit {found['status']}, {coverage['floating_checked']} of "
            f"{coverage['floating']} floating-point calls checked, losses "
            f"{'equal' if is_equal else 'DIFFER'}. {listed(found)}\n    {sorted(reasons)}",
            flush=True,
        )
        initial = sum(each["calls"] for each in draws if each["operator"] in INITIALISERS)
        return coverage["floating_checked"], coverage["floating"], initial, len(found["findings"])

    ways = ("", " --autocast", " --compile", " --autocast --compile", " ranks")
    forms = [model + way for way in ways for model in MODELS]
    checked, calls, initial, alarms = map(sum, zip(*each_of(given, one, forms), strict=True))
    print(
        f"{checked / calls:.1%} of {calls:,} distinct calls checked, or "
        f"{checked / (calls - initial):.1%} without the {initial:,} draws of initial weights; "
        f"{alarms} findings"
    )


def spoilt(given):
    lines = TRAIN.read_text().splitlines()

    def one(form):
        model, mark, kernel = form.split()
        words = [TRAIN, model, "--small", f"--device={given.device}", f"--spoil={kernel}"]
        words += ["--steps=200"] if "@" in kernel else []
        _, found = run([*words, *(["--fused"] if "fused" in kernel else [])])
        line = next(at for at, each in enumerate(lines, 1) if each.endswith(f"# {mark}"))
        name = re.split("[.@]", kernel)[0]
        own = [each for each in found["findings"] if each["operator"] == name]
        # The language model's layers are the user's own code, so they have lines of their own.
        is_named = any(
            e["line"] == f"train.py:{line}" or e["module"] or model == "lstm" for e in own
        )
        print(f"{form:50}{'named' if is_named else 'MISSED'}: {listed(found)[:200]}", flush=True)
        return is_named

    rows = [each.split() for each in f"{SPOILT}vit update {UPDATES[given.device]}".split("\n")[1:]]
    forms = [f"{model} {mark} {kernel}" for model, mark, *kernels in rows for kernel in kernels]
    found = each_of(given, one, forms)
    print(f"{sum(found)} of {len(found)} spoilt kernels named with their line")


def buried(given):
    import torch

    def one(form):
        case, variant, mode = form.split()
        _, found = run([PROGRAMS / "buried.py", catalog.bundled()[case], variant, mode])
        names = [each["advisory"] for each in found["findings"]]
        result = "matched" if case in names else f"found, as {names}" if names else "missed"
        print(
            f"{form:70}{result}; reached: {case in found['reached']}; {listed(found)[:120]}",
            flush=True,
        )
        return bool(names), case in names

    forms = {}
    for trigger in known_calls.index():
        for each in advisory_files.bundled().by_case[trigger.case].failures:
            is_here = each.versions.torch == release(torch.__version__) and each.is_silent
            family = ModeFamily(given.device, trigger.compiled)
            is_small = not any(re.search(r"2\^(2[6-9]|3\d)", edge) for edge in trigger.edge)
            if (
                is_here
                and is_small
                and (each.variant, ModeFamily.of(each.mode)) == (trigger.variant, family)
            ):
                forms.setdefault(trigger.case, f"{trigger.case} {each.variant} {each.mode}")
    results = each_of(given, one, list(forms.values()))
    found, matched = map(sum, zip(*results, strict=True))
    print(f"of {len(results)} faults, {found} were found and {matched} matched to their advisory")


def cost(given):
    for form in ("resnet50 --autocast", "gpt2 --autocast", "llama --autocast", "vit", "lstm"):
        if re.search(given.only, form):
            words = [TRAIN, *form.split(), f"--device={given.device}", "--steps=201"]
            words += ["--small"] if given.device == "cpu" else []
            (alone, _), (output, found) = run(words, checked=False), run(words)
            first, rest, checked_first, checked_rest = map(
                float, [*said(alone, "seconds"), *said(output, "seconds")]
            )
            print(
                f"{form:22} first step {first:.1f} s, {checked_first - first:+.1f} s; 200 steps "
                f"{rest:.1f} s, {checked_rest / rest:.2f}x, {found['watched_steps']} watched; "
                f"{found['coverage']['checked']} of {found['coverage']['calls']}. {listed(found)}",
                "\n    slowest steps:",
                *said(output, "slowest"),
                flush=True,
            )


def each_of(given, work, forms):
    with concurrent.futures.ThreadPoolExecutor(given.n) as pool:
        return list(pool.map(work, [each for each in forms if re.search(given.only, each)]))


def main():
    parts = {each.__name__: each for each in (healthy, spoilt, buried, cost)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--small", action="store_true", help="the CPU's small models on a GPU too")
    parser.add_argument("-n", type=int, default=1, help="how many programs run at once")
    given = parser.parse_args()
    parts[given.part](given)


if __name__ == "__main__":
    main()
