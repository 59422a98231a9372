"""`torchrepro doctor`: the stack, and what is wrong with it."""

import argparse
import sys
import textwrap
from pathlib import Path

from torchrepro.cli import options
from torchrepro.cli.list import load_cases
from torchrepro.model import text
from torchrepro.model.advisories import symptoms
from torchrepro.model.errors import Exit
from torchrepro.model.versions import in_range
from torchrepro.services import advisory_files, files
from torchrepro.services.execution.machine import Machine
from torchrepro.services.execution.runner import Runner
from torchrepro.shared.codec import encode

_MOST_EXPLAINED = 10


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_stack(parser)
    add = parser.add_argument
    add(
        "--explain",
        metavar="TEXT",
        help="list the cases like this error, symptom or operator; - reads stdin",
    )
    add("--require-cuda", action="store_true", help="count a missing GPU as a problem")
    add("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    with Runner(options.interpreter(arguments)) as runner:
        if arguments.explain is not None:
            return _explain(runner, arguments)
        machine = runner.machine
        problems = _problems(runner, arguments.require_cuda)
    remarks = _remarks(runner, machine)
    if arguments.json:
        report = {"stack": encode(machine.stack), "problems": problems, "remarks": remarks}
        options.print_json(report)
    else:
        rows = [
            ["stack", machine.stack.lines()[0]],
            ["hardware", machine.stack.lines()[1]],
            ["python", runner.interpreter.python],
            ["torch", str(Path(machine.torch_file).parent)],
            *(
                [f"GPU {index}", f"{gpu.name}, {gpu.free_gib:.0f} of {gpu.total_gib:.0f} GiB free"]
                for index, gpu in enumerate(machine.gpus)
            ),
            *(["note", each] for each in remarks),
            *(["problem", each] for each in problems),
        ]
        print("\n".join(text.table(rows)))
        if not problems:
            print("No problem found.")
    return Exit.UNKNOWN if problems else Exit.OK


def _problems(runner: Runner, require_cuda: bool) -> list[str]:
    machine = runner.machine
    gpu_problem = machine.unusable_gpu or (machine.missing_gpu if require_cuda else None)
    problems = [gpu_problem] if gpu_problem else []
    if machine.stack.torchvision and (error := runner.import_error("torchvision")):
        problems.append(f"torchvision does not import beside this torch: {error}")
    return problems


def _remarks(runner: Runner, machine: Machine) -> list[str]:
    variables = runner.interpreter.environment()
    paths = [Path(each).resolve() for each in variables.get("PYTHONPATH", "").split(":") if each]
    candidates = {
        f"no GPU, so the CUDA modes are skipped: {machine.cuda_problem}": (
            not machine.gpus and not machine.gpu_present
        ),
        "this torch has no cuDNN, so the cuDNN modes are skipped": (
            machine.gpus and not machine.stack.cudnn
        ),
        f"the GPUs differ, so a run uses only those named {machine.stack.gpu}": (
            machine.devices("cuda") != machine.gpus
        ),
        "another program holds over half of a GPU's memory, and will disturb timings": any(
            gpu.free_gib < gpu.total_gib / 2 for gpu in machine.gpus
        ),
        "torchvision is not installed, so the cases that need it are skipped": (
            not machine.stack.torchvision
        ),
        "torch comes from PYTHONPATH, not from the interpreter's own packages": (
            Path(machine.torch_file).parent.parent in paths
        ),
        "torch is older than 1.13, so ties in ReLU and max-pool cannot be replayed": (
            not in_range(machine.stack.torch, ">=1.13")
        ),
        "a fork cannot be used here, so each cell starts a new interpreter": not machine.can_fork,
    }
    return [words for words, applies in candidates.items() if applies]


def _explain(runner: Runner, arguments: argparse.Namespace) -> int:
    query = arguments.explain
    if query == "-":  # A log may hold any bytes.
        query = files.decoded(sys.stdin.buffer.read(), errors="replace")
    bundled, known = load_cases(runner, [])[0], advisory_files.bundled().by_case
    cases = symptoms.matching(query, bundled, known, lambda c: files.read_source(Path(c.path)))
    if arguments.json:
        options.print_json(encode(cases))
    elif cases:
        order = ", the likeliest first" if len(cases) > 1 else ""
        print(f"{text.counted(len(cases), 'case')} with this symptom{order}:", end="\n\n")
        print("\n\n".join(map(symptoms.explanation, cases[:_MOST_EXPLAINED])))
        if others := cases[_MOST_EXPLAINED:]:
            names = ", ".join(each.name for each in others)
            print(
                "\n" + textwrap.fill(f"Also {names}. Add your operator's name to narrow them.", 100)
            )
    else:
        print("No bundled case has this symptom.")
    return Exit.OK
