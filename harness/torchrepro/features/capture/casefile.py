"""A recording as an ordinary case file: one function for each distinct call."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

from torchrepro.calls import Call
from torchrepro.features.capture import replays, strides
from torchrepro.features.capture.draft import Draft
from torchrepro.model import signatures, text
from torchrepro.model.recordings import Ending, FailedCall, Recording

FORMAT = 1
MARK = '"""Captured by torchrepro'
_WIDTH = 100
# The cell's tensors and gradients, their copies for the verdict, and all again in float64.
_BYTES_PER_ELEMENT = 48
_SAVED = '''\
def saved(name, shape):
    """One of the failing call's own tensors, cut to `shape`. No pickled code is run."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), {file!r})
    return torch.load(path, weights_only=True)[name][tuple(map(slice, shape))].contiguous()
'''


def names(calls: Sequence[Call]) -> list[str]:
    counts: Counter[str] = Counter()
    found = []
    for name in map(replays.public_name, calls):
        counts[name] += 1
        found.append(f"{name}_{counts[name]}")
    return found


def headline(message: str) -> str:
    """An error's first sentence. The advice that follows it is long, and changes."""
    return re.split(r"\n|(?<=[a-zA-Z_]{3})\. (?=[A-Z])", message)[0][:300]


def render(
    recording: Recording,
    program: str,
    tensors_file: str | None = None,
    redact: Callable[[str], str] = str,
) -> str:
    failures = [recording.failure, *[None] * len(recording.calls)]
    cases = [
        _case(name, call, failure, redact, has_values=bool(failure and tensors_file))
        for name, call, failure in zip(
            names(recording.calls), recording.calls, failures, strict=False
        )
    ]
    code = "".join(cases)
    helpers = [strides.HELPER] if re.search(r"\bstrided\(", code) else []
    if tensors_file:
        helpers.append(_SAVED.format(file=tensors_file))
    head = [
        f"{MARK} (format {FORMAT}) from {_quoted(program)}, on torch {recording.torch}.",
        "",
        "Each case is one distinct call. Its arguments are the sizes that `shrink` reduces.",
        '"""',
        "",
        *(["import os", ""] if tensors_file else []),
        "import torch",
        *(["from torch import nn"] if re.search(r"[ (]nn\.[A-Za-z]+[(.]", code) else []),
        "from torch.nn import functional as F",
        "",
        "from torchrepro import Make, Step, case",
        "",
    ]
    return "\n\n".join(["\n".join(head), *helpers, *cases])


def _case(
    name: str,
    call: Call,
    failure: FailedCall | None,
    redact: Callable[[str], str],
    *,
    has_values: bool,
) -> str:
    draft = replays.draft(call, has_values=has_values)
    step = _step(draft)
    set_up = [*_flags(call), *draft.set_up]
    sizes = draft.used_sizes("\n".join([*set_up, *step]))
    keywords = [f"{name}={value}" for name, value in sizes.items()]
    if _spare_gib(failure):
        keywords.append("spare_gib=0.0")
        set_up += ["if spare_gib:", "    make.cap_memory(int(spare_gib * 2**30))"]
    parameters = ["make: Make", "*", *keywords] if keywords else ["make: Make"]
    site = call.site
    assert site
    rows = [*site.rows(), ["mode", call.mode]]
    passes = ("forward", "forward and backward", "forward, backward and second backward")
    title = f"{replays.public_name(call)}, {passes[call.order]}, at {site.line.split('   ')[0]}."
    if failure:
        rows.insert(0, ["failed", headline(failure.message)])
    lines = [
        f"@case({', '.join(_options(draft, failure, redact))})",
        f"def {name}({', '.join(parameters)}) -> Step:",
        f'    """{_quoted(redact(title))}"""',
        *(f"    # {redact(line)}" for line in text.table(rows)),
        *(_wrapped(f"    {line}") for line in set_up),
        "",
        "    def step():",
        *(_wrapped(f"        {line}") for line in step),
        "",
        "    return step",
        "",
    ]
    lines[1] = _wrapped(lines[1])
    return "\n".join(lines)


def _options(draft: Draft, failure: FailedCall | None, redact: Callable[[str], str]) -> list[str]:
    call = draft.call
    options = [f'family="{replays.family(call)}"']
    if failure and failure.ending in (Ending.RAISED, Ending.CAUGHT):
        options.append(f"symptom={signatures.of_message(redact(headline(failure.message)))!r}")
    if spare := _spare_gib(failure):  # Run alone, the call would have the whole card.
        options.append(f'variants={{"reported": {{}}, "low_memory": {{"spare_gib": {spare}}}}}')
    if failure and failure.ending is Ending.DIED:
        options.append("fresh=True")
    outputs = call.outputs or list(call.tensors.values())[:1]
    elements = sum(each.count for each in (*call.tensors.values(), *outputs))
    if call.tensors.keys() >= {"query", "key"}:  # The reference holds every score.
        query, key = call.tensors["query"], call.tensors["key"]
        elements += math.prod(query.shape[:-1]) * math.prod(key.shape[-2:-1])
    gib = math.ceil(elements * _BYTES_PER_ELEMENT / 2**30)
    if gib > 1:
        options.append(f"memory={gib}")
    if gib > 4 and call.device == "cuda":
        options.append('reference="same-device"')
    allowed = {"cudnn", "flash", "mem_efficient", "math"} - set(call.flags.attention_off)
    if call.device == "cuda" and len(allowed) == 1:
        options.append(f'attention="{allowed.pop().removeprefix("mem_")}"')
    return options


def _spare_gib(failure: FailedCall | None) -> float | None:
    """The GPU's free memory, if the call failed with little of it."""
    memory = failure.gpu_memory if failure else None
    return max(round(memory.free / 2**30, 3), 0.001) if memory and memory.is_nearly_full else None


def _flags(call: Call) -> list[str]:
    """Statements for the flags that the script had set and that no default mode decides."""
    flags = call.flags
    lines = {
        "torch.use_deterministic_algorithms(not make.is_reference)": flags.deterministic_algorithms,
        "torch.backends.cudnn.deterministic = True": flags.deterministic,
        "torch.backends.cudnn.allow_tf32 = False": not flags.tf32,
        "torch.backends.cuda.matmul.allow_tf32 = True": flags.matmul_tf32,
    }
    # Math stays on, or a mode that lacks the script's backend would have none.
    off = [each for each in flags.attention_off if each != "math"]
    switches = [f"torch.backends.cuda.enable_{each}_sdp(False)" for each in off]
    return [line for line, wanted in lines.items() if wanted] + switches


def _step(draft: Draft) -> list[str]:
    call = draft.call
    contexts = [] if call.flags.grad else ["torch.no_grad()"]
    if call.flags.autocast:
        contexts.append(f"make.autocast(torch.{call.flags.autocast})")
    lines = list(draft.step)
    if contexts:
        lines = [f"with {', '.join(contexts)}:", *(f"    {line}" for line in lines)]
    results = [f'"{each}": {each}' for each in (*draft.outputs, *draft.also_checked)]
    used = {int(k): v for k, v in call.gradients.items() if int(k) < len(draft.outputs)}
    if not (used and draft.differentiated):
        return [*lines, f"return {{{', '.join(results)}}}"]
    outputs, cotangents = [draft.outputs[index] for index in used], []
    for (index, layout), y in zip(used.items(), outputs, strict=True):
        sizes = [f"{y}.size({axis})" for axis in range(len(layout.shape))]
        if draft.has_values:
            code = draft.saved(f"gradient{index}", layout, sizes)
        else:
            code = strides.laid_out(layout, sizes, functools.partial(_cotangent, y))
        if code != f"make.cotangent({y})" or len(used) > 1:
            lines.append(f"d{y} = {code}")
            cotangents.append(f"d{y}")
    inputs = f"{{{', '.join(draft.differentiated)}}}"
    arguments = [_one_or_list(outputs), inputs]
    if cotangents:
        arguments.append(_one_or_list(cotangents))
    if call.order < 2:
        results.append(f"**make.grads({', '.join(arguments)})")
        return [*lines, f"return {{{', '.join(results)}}}"]
    arguments[1] = "inputs"
    results += ["**first", '**{f"{name}_2": each for name, each in second.items()}']
    return [
        *lines,
        f"inputs = {inputs}",
        f"first = make.grads({', '.join(arguments)}, create_graph=True)",
        "penalty = sum((each * make.cotangent(each)).sum() for each in first.values())",
        "second = make.grads(penalty, inputs) if penalty.requires_grad else {}",
        f"return {{{', '.join(results)}}}",
    ]


def _cotangent(y: str, shape: Sequence[str]) -> str:
    if list(shape) == [f"{y}.size({axis})" for axis in range(len(shape))]:
        return f"make.cotangent({y})"
    return f"make.cotangent({y}.new_empty({strides.tupled(shape)}))"


def _one_or_list(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


def _quoted(words: str) -> str:
    """The words, made safe to stand inside a docstring."""
    return text.printable(words).replace("\n", " ").replace("\\", "\\\\").replace('"""', "'''")


def _wrapped(line: str) -> str:
    """A long line, broken inside its first bracket."""
    opening = re.search(r"[({](?!\))", line)
    if len(line) <= _WIDTH or opening is None:
        return line
    depth, start, parts = 0, opening.end(), []
    for at in range(opening.start(), len(line)):
        depth += (line[at] in "([{") - (line[at] in ")]}")
        if depth == 0 or (depth == 1 and line[at] == ","):
            parts.append(line[start:at].strip())
            start = at + 1
        if depth == 0:
            break
    indent = " " * (len(line) - len(line.lstrip()))
    inner = [f"{indent}    {', '.join(parts)}"]
    if len(inner[0]) > _WIDTH and len(parts) > 1:
        inner = [f"{indent}    {part}," for part in parts]
    return "\n".join([line[: opening.end()], *inner, indent + line[start - 1 :]])
