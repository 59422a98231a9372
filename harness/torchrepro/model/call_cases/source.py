"""Drafts of cases as a Python file."""

import functools
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from torchrepro.model import text
from torchrepro.model.call_cases import strides
from torchrepro.model.call_cases.draft import Draft, dense_in_reference
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.expressions import tupled
from torchrepro.shared.operators import names

_WIDTH = 100
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_INDENTED: dict[str, Any] = {"initial_indent": "    ", "subsequent_indent": "    "}
# The cell's tensors and gradients, their copies for the verdict, and all again in float64.
_BYTES_PER_ELEMENT = 48
_PAST_2G_GIB = 20
"""Such a program makes its huge tensors itself, so its call does not show their size."""
_TENSORS = '''\
def tensors(result):
    """The tensors of a result, whether it is one or many."""
    items = result if isinstance(result, (tuple, list)) else [result]
    return [torch.as_tensor(each) for each in items if each is not None]
'''
_SAVED = '''\
def saved(name, shape):
    """One of the failing call's own tensors, cut to `shape`. No pickled code is run."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), {file!r})
    return torch.load(path, weights_only=True)[name][tuple(map(slice, shape))].contiguous()
'''


def module(
    docstring: Sequence[str], definitions: Sequence[str], tensors_file: str | None = None
) -> str:
    """`definitions` are the cases, after any functions that they call."""
    code = "".join(definitions)
    helpers = {"strided": strides.HELPER, "tensors": _TENSORS}
    used = [each for name, each in helpers.items() if re.search(rf"(?<![.\w]){name}\(", code)]
    if tensors_file:
        used.append(_SAVED.format(file=tensors_file))
    head = [
        '"""' + "\n".join(docstring) + ('\n"""' if docstring[1:] else '"""'),
        "",
        *(["import os", ""] if tensors_file else []),
        "import torch",
        *(["from torch import nn"] if re.search(r"[ (]nn\.[A-Za-z]+[(.]", code) else []),
        *(["from torch.nn import functional as F"] if re.search(r"\bF\.", code) else []),
        "",
        "from torchrepro import Make, Step, case",
        "",
    ]
    return "\n\n".join(["\n".join(head), *used, *definitions])


def case(
    name: str, draft: Draft, options: Sequence[str], title: str, comments: Sequence[str] = ()
) -> str:
    step = _step(draft)
    set_up = [*_flags(draft.call), *draft.set_up]
    sizes = draft.used_sizes("\n".join([*set_up, *step]))
    keywords = [*(f"{size}={value}" for size, value in sizes.items()), *draft.parameters]
    parameters = ["make: Make", "*", *keywords] if keywords else ["make: Make"]
    lines = [
        wrapped(f"@case({', '.join([*options, *_needs(draft.call)])})"),
        wrapped(f"def {name}({', '.join(parameters)}) -> Step:"),
        textwrap.fill(f'"""{quoted(title)}"""', _WIDTH, break_long_words=False, **_INDENTED),
        *(f"    # {line}" for line in comments),
        *(wrapped(f"    {line}") for line in set_up),
        "",
        "    def step():",
        *(wrapped(f"        {line}") for line in step),
        "",
        "    return step",
        "",
    ]
    return "\n".join(lines)


def _needs(call: Call) -> list[str]:
    """The options without which a case would not make this very call."""
    options = [f'devices="{call.device}"'] if call.is_overload else []
    if call.compiled:
        options.append("compiled=True")
    outputs = call.outputs or list(call.tensors.values())[:1]
    elements = sum(each.count for each in (*call.tensors.values(), *outputs))
    if call.tensors.keys() >= {"query", "key"}:  # The reference holds every score.
        query, key = call.tensors["query"], call.tensors["key"]
        elements += math.prod(query.shape[:-1]) * math.prod(key.shape[-2:-1])
    gib = math.ceil(elements * _BYTES_PER_ELEMENT / 2**30)
    gib = _PAST_2G_GIB if call.name.endswith(names.PAST_2G) else gib
    if gib > 1:
        options.append(f"memory={gib}")
    is_bound = call.is_overload and call.traits.is_gpu_only
    if call.device == "cuda" and (gib > 4 or is_bound):
        options.append('reference="same-device"')
    allowed = {"cudnn", "flash", "mem_efficient", "math"} - set(call.flags.attention_off)
    if call.device == "cuda" and len(allowed) == 1:
        options.append(f'attention="{allowed.pop().removeprefix("mem_")}"')
    return options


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
    lines = [*draft.fresh, *lines]
    results = [f'"{each}": {each}' for each in (*draft.outputs, *draft.also_checked)]
    results += draft.other_results
    if draft.differentiated and call.order and not draft.outputs:
        return [*lines, *_with_gradients_of_many(draft, results)]
    used = {int(k): v for k, v in call.gradients.items() if int(k) < len(draft.outputs)}
    if not (used and draft.differentiated):
        return [*lines, f"return {{{', '.join(results)}}}"]
    outputs, cotangents = [draft.outputs[index] for index in used], []
    for (index, layout), y in zip(used.items(), outputs, strict=True):
        code = _gradient(draft, index, layout, y)
        if code != f"make.cotangent({y})" or len(used) > 1:
            lines.append(f"d{y} = {code}")
            lines += dense_in_reference(f"d{y}") if draft.has_dense_reference else []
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


def _with_gradients_of_many(draft: Draft, results: Sequence[str]) -> list[str]:
    lines = [
        "ends = [each for each in y if each.is_floating_point() or each.is_complex()]",
        "upstream = [make.cotangent(each) for each in ends]",
    ]
    for index, layout in draft.call.gradients.items():
        if not layout.is_dense:
            code = _gradient(draft, int(index), layout, f"ends[{index}]")
            lines.append(f"upstream[{index}] = {code}")
            lines += dense_in_reference(f"upstream[{index}]") if draft.has_dense_reference else []
    gradients = f"**make.grads(list(ends), {{{', '.join(draft.differentiated)}}}, list(upstream))"
    return [
        *lines,
        "ends, upstream = zip(*(pair for pair in zip(ends, upstream) if pair[0].requires_grad))",
        f"return {{{', '.join([*results, gradients])}}}",
    ]


def _gradient(draft: Draft, index: int, layout: Layout, y: str) -> str:
    sizes = [f"{y}.size({axis})" for axis in range(len(layout.shape))]
    if draft.has_saved_gradients:
        return draft.saved(f"gradient{index}", layout, sizes)
    return strides.laid_out(layout, sizes, functools.partial(_cotangent, y))


def _cotangent(y: str, shape: Sequence[str]) -> str:
    if list(shape) == [f"{y}.size({axis})" for axis in range(len(shape))]:
        return f"make.cotangent({y})"
    return f"make.cotangent({y}.new_empty({tupled(shape)}))"


def _one_or_list(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


def quoted(words: str) -> str:
    """The words, made safe to stand inside a docstring."""
    return text.printable(words).replace("\n", " ").replace("\\", "\\\\").replace('"""', "'''")


def wrapped(line: str) -> str:
    """A long line, broken inside its first bracket."""
    code = _STRING.sub(lambda found: "_" * len(found[0]), line)
    opening = re.search(r"[({](?!\))", code)
    if len(line) <= _WIDTH or opening is None:
        return line
    depth, start, parts = 0, opening.end(), []
    for at in range(opening.start(), len(line)):
        depth += (code[at] in "([{") - (code[at] in ")]}")
        if depth == 0 or (depth == 1 and code[at] == ","):
            parts.append(line[start:at].strip())
            start = at + 1
        if depth == 0:
            break
    indent = " " * (len(line) - len(line.lstrip()))
    inner = [f"{indent}    {', '.join(parts)}"]
    if len(inner[0]) > _WIDTH and len(parts) > 1:
        inner = [f"{indent}    {part}," for part in parts]
    inner = list(map(wrapped, inner))
    return "\n".join([line[: opening.end()], *inner, indent + line[start - 1 :]])
