"""Runs code that nobody here wrote, alone and under `check`, and compares the two.

    python benchmarks/outside.py [--device cuda] [--only PATTERN] [--every N] [-n WORKERS] [--again]

It needs transformers, diffusers, timm, peft, accelerate, lightning, torchao, einops, opt_einsum,
tensorly, scipy and hypothesis. A program must keep its exit, its output and the bits of its
results, and each test its outcome. Results are added to a file, so a later run goes on from there.
"""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import contextlib
import io
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from xml.etree import ElementTree

import torchrepro

ZOO = Path(__file__).resolve().with_name("programs") / "zoo.py"
sys.path.insert(0, str(ZOO.parent))

SCRIPTS = """whisper tiny, diffusers ddim, peft trainer, lightning 32-true, lightning bf16-mixed,
    torchao Int8WeightOnlyConfig, torchao Int8DynamicActivationInt8WeightConfig"""
TORCHRUN = "-m torch.distributed.run --standalone --nproc-per-node=2"
LAUNCHED = {
    "peft accelerate": "-m accelerate.commands.launch --num_processes=1",
    "ranks fsdp2": TORCHRUN,
    "ranks tensor-parallel": TORCHRUN,
}
SUITES = {
    "einops.tests": "not compile and not dynamo",
    "opt_einsum.tests.test_backends": "torch",
    "tensorly.tenalg": "",
    "tensorly.tests": "",
    "scipy.fft": "torch",
    "scipy.cluster": "torch",
    "scipy.stats.tests.test_stats": "torch",
    "scipy.special.tests.test_logsumexp": "torch",
}
"""Each with the word that picks its tests of torch."""
VARIABLES = {
    "EINOPS_TEST_BACKENDS": "torch,numpy",
    "TENSORLY_BACKEND": "pytorch",
    "SCIPY_ARRAY_API": "1",
    "PYTHONHASHSEED": "0",
    "HF_HUB_OFFLINE": "1",
}
LONGEST_S = 1800
PASSED, GAPS, LEFT_OUT = "exit 0", "gaps", "does not run alone"
BROKEN, CHANGED, ACCUSED = "BROKEN", "CHANGED", "ACCUSED"
FORKS = multiprocessing.get_context("forkserver")


def programs():
    import zoo
    from transformers.models.auto import modeling_auto as known

    return [
        *(each.strip() for each in SCRIPTS.split(",")),
        *LAUNCHED,
        *(f"timm {each}" for each in zoo.TIMM.split()),
        *(f"padded {each}" for each in zoo.PADDED.split()),
        *(f"seq2seq {each}" for each in known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        *(f"causal {each}" for each in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        *(f"suite {each}" for each in SUITES),
    ]


def in_a_block(words, folder, is_checked):
    """In a forked process, which spares each of hundreds of models its imports."""
    import zoo

    with open(Path(folder, "output"), "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    errors, status = sys.stderr, 0
    with (
        contextlib.redirect_stderr(io.StringIO()),  # The block prints its answer there.
        torchrepro.check(folder) if is_checked else contextlib.nullcontext() as report,
        contextlib.redirect_stderr(errors),
    ):
        try:
            zoo.main(*words)
        except Exception:
            status = 1
            traceback.print_exc()
    Path(folder, "result").write_text(json.dumps([status, report and report.to_json()]))


def forked(words, is_checked):
    with tempfile.TemporaryDirectory() as folder:
        child = FORKS.Process(target=in_a_block, args=(words, folder, is_checked))
        child.start()
        child.join(LONGEST_S)
        child.kill()
        result = Path(folder, "result")
        status, answer = json.loads(result.read_text()) if result.exists() else (1, None)
        return not status, Path(folder, "output").read_text().splitlines(), answer


def as_a_command(words, is_checked):
    """A suite's output is the outcome of each test. A program's lines may come in any order."""
    with tempfile.TemporaryDirectory() as folder:
        check = ["-m", "torchrepro", "check", "--json", "--", "python"] if is_checked else []
        command = [sys.executable, *check, *words]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        answer = json.loads(done.stdout) if is_checked and done.stdout else None
        if (tests := Path(folder, "tests.xml")).exists():
            cases = ElementTree.parse(tests).iter("testcase")
            lines = [f"{outcome(each)} {each.get('name')}" for each in cases]
            return any(each.startswith("passed") for each in lines), lines, answer
    has_ended = (answer or {}).get("ending") == "ran to its end" if check else not done.returncode
    output = done.stderr if is_checked else done.stdout + done.stderr
    # A log's lines begin with the time and the process.
    lines = (
        re.sub(r"^(\[rank\d\]: ?)?\[?[IWE]\d{4} \S+ \d* ?", "", e) for e in output.splitlines()
    )
    return has_ended, sorted(lines), answer


def outcome(case):
    return next((each.tag for each in case if not each.tag.startswith("system")), "passed")


def attempt(program, device):
    kind, name = program.split()
    run, words = as_a_command, [*LAUNCHED.get(program, "").split(), str(ZOO), kind, name, device]
    if kind in ("timm", "padded", "causal", "seq2seq"):
        run, words = forked, [kind, name, device]
    elif kind == "suite":
        words = ["-m", "pytest", "--junitxml=tests.xml", "--pyargs", name, "-k", SUITES[name]]
        words += ["-p", "no:cacheprovider", "-p", "no:torchrepro.plugin", "-m", "not slow"]
    runs_alone, expected, _ = run(words, is_checked=False)
    if not runs_alone:
        return {"program": program, "verdict": LEFT_OUT, "notes": expected[-1:]}
    has_ended, output, answer = run(words, is_checked=True)
    notes = [f"{'-+'[each in output]} {each}" for each in {*expected} ^ {*output}]
    if not has_ended or answer is None:
        verdict, notes = BROKEN, output[-8:]
    elif output != expected and run(words, is_checked=False)[1] == expected:  # Or it varies alone.
        verdict = CHANGED
    elif answer["status"] == 1:
        verdict = ACCUSED
        notes = ["{operator} {symptom} at {line}".format(**each) for each in answer["findings"]]
        notes += [str(answer["non_finite"])] if answer["non_finite"] else []
    else:
        verdict = GAPS if answer["status"] else PASSED
        gaps = [each for each in answer["coverage"]["unchecked"] if each["gap"]]
        notes = ["{operator}: {reason} at {line}".format(**each) for each in gaps]
        notes = notes or [answer["doubt"]] * bool(answer["status"])
    tests = sum(not each.startswith("skipped") for each in output) if kind == "suite" else 0
    return {"program": program, "verdict": verdict, "notes": notes, "tests": tests}


def summarise(title, results):
    suites = [each for each in results if each["program"].startswith("suite ")]
    counts = collections.Counter(each["verdict"] for each in results if each not in suites)
    equal = [each for each in suites if each["verdict"] in (PASSED, GAPS, ACCUSED)]
    print(
        f"{title}: {dict(counts.most_common())}; {len(equal)} of {len(suites)} suites end as they "
        f"do alone, with {sum(each['tests'] for each in equal):,} tests"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth program")
    parser.add_argument("-n", type=int, default=1, help="how many programs run at once")
    parser.add_argument("--again", action="store_true", help="try those again that did not exit 0")
    parser.add_argument("--results", type=Path, help="outside-DEVICE.jsonl in the temporary folder")
    given = parser.parse_args()
    path = given.results or Path(tempfile.gettempdir(), f"outside-{given.device}.jsonl")
    results = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    os.environ.update(VARIABLES, SCIPY_DEVICE=given.device)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    FORKS.set_forkserver_preload(["__main__", "timm", "transformers.modeling_utils"])
    latest = {each["program"]: each["verdict"] for each in results}
    done = {k for k, verdict in latest.items() if not given.again or verdict in (PASSED, LEFT_OUT)}
    chosen = [each for each in programs() if re.search(given.only, each)][:: given.every]

    def run(program):
        results.append(found := attempt(program, given.device))
        with path.open("a") as file:
            print(json.dumps(found), file=file)
        notes = "".join(f"\n    {each[:200]}" for each in found["notes"][:8])
        print(f"{program:50}{found['verdict']}{notes}", flush=True)

    with concurrent.futures.ThreadPoolExecutor(given.n) as pool:
        list(pool.map(run, [each for each in chosen if each not in done]))
    summarise("first try", [*{each["program"]: each for each in reversed(results)}.values()])
    summarise("last try", [*{each["program"]: each for each in results}.values()])


if __name__ == "__main__":
    main()
