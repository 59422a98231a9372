"""False alarms and sensitivity of the upgrade gate's following, on the judge's healthy steps.

    python benchmarks/gate.py --old PYTHON [--new PYTHON] [--device cuda] [--steps PATTERN]

With no --old, the old stack is this one with other kernels: no vector instructions beyond the
baseline on a CPU, and no cuDNN v8 plans or TF32 on a GPU.
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from pathlib import Path

from torchrepro.features.check import following
from torchrepro.features.check.programs import Program
from torchrepro.model.programs import commands
from torchrepro.model.programs.watched_runs import Ending
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.logs.lockstep_log import Divergence

PROGRAM = Path(__file__).with_name("gate_program.py")
OTHER_KERNELS = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "AVX512_CORE",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "TORCH_CUDNN_V8_API_DISABLED": "1",
    "NVIDIA_TF32_OVERRIDE": "0",
    "DISABLE_ADDMM_CUDA_LT": "1",
}
EVERY_STEP = 10**6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old")
    parser.add_argument("--new")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--steps", default="", metavar="PATTERN")
    parser.add_argument("--spoil", help="scale each step's output by 1 + this on the new stack")
    given = parser.parse_args()
    old = Interpreter.named(given.old) if given.old else Interpreter(env=OTHER_KERNELS)
    new = replace(Interpreter.named(given.new), env={"SPOIL": given.spoil or "0"})
    command = commands.parse([str(PROGRAM), given.device, given.dtype, given.steps])
    started = time.monotonic()
    found = following.follow(Program(old, command), Program(new, command), EVERY_STEP)
    print(
        f"{given.dtype} on {given.device}, {time.monotonic() - started:.0f} s: "
        f"{found.follower.calls:,} of {found.lead.calls:,} calls compared in {found.lead.steps} "
        f"steps, {len(found.follower.all(Divergence))} suspects, {len(found.divergences)} confirmed"
    )
    if doubt := found.doubt(Ending(), Ending()):
        print("in doubt:", doubt)
    for gap in {(each.operator, each.why.words) for each in found.not_compared()}:
        print("not compared:", *gap)
    for each in () if given.spoil else found.divergences:
        site = each.blamed
        print(f"  {site.operator} in {site.place.module}: {each.name} {each.fault.words}")
        print(f"    {each.detail}")


if __name__ == "__main__":
    main()
