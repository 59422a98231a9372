"""A case as a few lines of plain torch, for a bug report. `full.py` takes what this cannot."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Sequence
from pathlib import Path

from torchrepro.features.export import plain, settings, sources
from torchrepro.features.export.plain import NotPlain
from torchrepro.model.records import Cell
from torchrepro.protocol import Outcome
from torchrepro.services.execution.runner import Job

_ATTENDS = re.compile(r"[aA]ttention|Transformer")
_UNSTEADY = re.compile(
    r"relu|max_?pool|hard(tanh|swish)|dropout|Tolerance|torchvision", re.IGNORECASE
)
_NOT_EMPTY = "(name for name in expected if expected[name].numel())"
_NAN_CHECK = """\
for name in {names}:
    got, want = (each[name].detach().cpu().double() for each in (actual, expected))
    assert got.isnan().equal(want.isnan()), f"{{name}} has NaN in the wrong places"
"""
_VALUE_CHECK = """\
    error, size = (got - want).nan_to_num(0).abs(), want.nan_to_num(0, 0, 0).abs()
    scale = round(size.square().mean().sqrt().item(), 12) or 1
    rms, worst = error.square().mean().sqrt() / scale, (error / (size + scale)).max()
    assert rms <= {limit:g} and worst <= {worst:g}, \
f"{{name}} off by {{rms:.2g}}, at worst {{worst:.2g}}"
"""


def script(job: Job, cell: Cell, header: str, timeout: float | None) -> str:
    """Raises `NotPlain` if the case does not fit."""
    path = Path(job.case.path)
    module = ast.parse(sources.read(path))
    functions = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
    function = functions.get(job.case.name)
    if function is None or len(function.decorator_list) != 1 or job.variant.control:
        raise NotPlain
    arguments, options = _declared(function, job)
    bodies = {"run": _flattened(function, arguments)}
    if job.variant.reference == "function":
        right = functions.get(ast.unparse(options["reference"]))
        if right is None:
            raise NotPlain
        bodies["right"] = _flattened(right, arguments)
    statements = [*_needed(module, list(bodies.values()), path), *_as_functions(bodies)]
    code = _rewritten(statements, len(bodies) > 1, job.mode.device)
    attends = bool(_ATTENDS.search(code)) or bool(job.variant.needs)
    imports = [line for line in code.split("\n") if line.startswith(("import ", "from "))]
    modules = ["sys"] * ("sys.exit(" in code) + ["faulthandler"] * bool(timeout) + ["torch"]
    lines = [
        header,
        *settings.before_torch(job),
        *dict.fromkeys([*(f"import {name}" for name in modules), *imports]),
        "",
        *settings.flags(job, with_attention=attends),
        *["draws = torch.Generator()"] * ("draws" in code),
        *[f"faulthandler.dump_traceback_later({timeout}, exit=True)"] * bool(timeout),
        "",
        *[plain.PLACE] * bool(re.search(r"(?<![\w.])place\(", code)),
        *[plain.GRADS] * bool(re.search(r"(?<![\w.])grads\(", code)),
        "\n".join(line for line in code.split("\n") if line not in imports).strip(),
        "",
        *_ending(job, cell, code + ast.unparse(function.decorator_list[0]), attends, timeout),
    ]
    return "\n".join(lines) + "\n"


def _declared(
    function: ast.FunctionDef, job: Job
) -> tuple[dict[str, ast.expr], dict[str, ast.expr]]:
    """The variant's arguments and options, as the file spells them."""
    given = function.args
    if given.vararg or given.kwarg or given.posonlyargs:
        raise NotPlain
    pairs = [
        *zip(reversed(given.args), reversed(given.defaults), strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    arguments = {name.arg: value for name, value in pairs if value is not None}
    options = _keywords(function.decorator_list[0])
    if "variants" in options:
        variant = _entries(options["variants"]).get(job.variant.name)
        if isinstance(variant, ast.Call):
            options.update(_keywords(variant))
            variant = (
                variant.args[0] if variant.args else options.get("arguments", ast.Dict([], []))
            )
        arguments.update(_entries(variant))
    for name, value in job.arguments.items():
        is_tuple = isinstance(value, list) and not isinstance(arguments.get(name), ast.List)
        arguments[name] = ast.parse(repr(tuple(value) if is_tuple else value), mode="eval").body
    return arguments, options


def _keywords(call: ast.expr) -> dict[str, ast.expr]:
    if not isinstance(call, ast.Call) or any(each.arg is None for each in call.keywords):
        raise NotPlain
    return {str(each.arg): each.value for each in call.keywords}


def _entries(node: ast.expr | None) -> dict[str, ast.expr]:
    if not isinstance(node, ast.Dict) or not all(isinstance(k, ast.Constant) for k in node.keys):
        raise NotPlain
    return {ast.literal_eval(k): v for k, v in zip(node.keys, node.values, strict=True) if k}


def _flattened(function: ast.FunctionDef, arguments: dict[str, ast.expr]) -> list[ast.stmt]:
    """Its arguments, set-up and step as one body."""
    *body, last = (each for each in copy.deepcopy(function.body) if not sources.is_docstring(each))
    step = last.value if isinstance(last, ast.Return) else None
    if function.args.args[0].arg != "make" or any(map(_returns, body)):
        raise NotPlain
    if isinstance(step, ast.Lambda):
        body.append(ast.Return(step.body))
    elif (
        body
        and isinstance(body[-1], ast.FunctionDef)
        and sources.names_in([last]) == {body[-1].name}
    ):
        if not isinstance(step, ast.Name) or body[-1].decorator_list:
            raise NotPlain
        body[-1:] = [each for each in body[-1].body if not isinstance(each, ast.Nonlocal)]
    else:
        raise NotPlain
    used = {k: ast.unparse(v) for k, v in arguments.items() if k in sources.names_in(body)}
    assignment = f"{', '.join(used)} = {', '.join(used.values())}" if used else ""
    return [*ast.parse(assignment).body, *body]


def _returns(node: ast.AST) -> bool:
    inside = not isinstance(node, (ast.FunctionDef, ast.ClassDef))
    return isinstance(node, ast.Return) or (
        inside and any(map(_returns, ast.iter_child_nodes(node)))
    )


def _needed(module: ast.Module, bodies: Sequence[list[ast.stmt]], path: Path) -> list[ast.stmt]:
    """The file's own statements that these bodies use, and any that is there for its effect."""
    bare = [
        _without_annotations(each)
        for each in module.body
        if not (
            sources.is_docstring(each) or sources.is_future(each) or sources.is_main_guard(each)
        )
    ]
    roots = [_without_annotations(each) for body in bodies for each in body]
    kept = [each for each in bare if not sources.defined_by(each)]
    while True:
        wanted = sources.names_in([*roots, *kept])
        more = [each for each in bare if sources.defined_by(each) & wanted and each not in kept]
        if not more:
            break
        kept += more
    for name in (
        name for node in (*kept, *roots) for n in ast.walk(node) for name in sources.imported(n)
    ):
        top = name.partition(".")[0]
        if top == "torchrepro" or sources.neighbour(top, path):
            raise NotPlain
    return [each for each in bare if each in kept]


def _without_annotations(node: ast.stmt) -> ast.stmt:
    for each in ast.walk(node):
        if isinstance(each, ast.FunctionDef):
            each.returns = None
        elif isinstance(each, ast.arg):
            each.annotation = None
    return node


def _as_functions(bodies: dict[str, list[ast.stmt]]) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for name, body in bodies.items():
        (function,) = ast.parse(f"def {name}(make): torch.manual_seed(0)").body
        assert isinstance(function, ast.FunctionDef)
        function.body += body
        found.append(function)
    return found


def _rewritten(statements: list[ast.stmt], has_formulas: bool, device: str) -> str:
    original = "\n".join(map(ast.unparse, statements))
    taken = sources.names_in(statements) | {
        each.arg for node in statements for each in ast.walk(node) if isinstance(each, ast.arg)
    }
    renamed = {name: f"{name}_" for name in taken & plain.OWN_NAMES}
    if any(re.search(rf"(def|class) {name}\b|\b{name}=", original) for name in renamed):
        raise NotPlain
    for each in (each for node in statements for each in ast.walk(node)):
        if isinstance(each, ast.Name):
            each.id = renamed.get(each.id, each.id)
        elif isinstance(each, ast.arg):
            each.arg = renamed.get(each.arg, each.arg)
    # Two sides that differ may draw differently, and must still get the same inputs.
    differ = has_formulas or "make.is_reference" in original
    rewriter = plain.Rewriter(
        device, own_generator=differ, inline_grads=original.count("make.grads") == 1
    )
    code = ast.unparse(ast.Module([rewriter.visit(each) for each in statements], []))
    seed = "    torch.manual_seed(0)\n"
    return code.replace(seed, f"{seed}    draws.manual_seed(1)\n") if "draws" in code else code


def _ending(job: Job, cell: Cell, code: str, attends: bool, timeout: float | None) -> list[str]:
    device, reference = job.mode.device, job.variant.reference
    lines = [f"actual = run(torch.device({device!r}), None)"]
    if reference is None:
        return [*lines, *["torch.cuda.synchronize()"] * (device == "cuda"), "print('No failure.')"]
    lines += ["torch.cuda.synchronize()"] * (device == "cuda")
    lines += ["faulthandler.cancel_dump_traceback_later()"] * bool(timeout)
    lines.append("torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False")
    if attends:
        lines += [
            settings.attention_switch("flash", False),
            settings.attention_switch("math", True),
        ]
    if re.search("MultiheadAttention|Transformer", code):
        lines.append("torch.backends.mha.set_fastpath_enabled(False)")
    function = "right" if reference == "function" else "run"
    where = device if reference == "same-device" else "cpu"
    lines.append(f"expected = {function}(torch.device({where!r}), torch.float64)")
    return [*lines, _check(job, cell, code), "print('No failure.')"]


def _check(job: Job, cell: Cell, code: str) -> str:
    """Of the outputs seen to be wrong; with none, of all, as far as plain limits are fair."""
    faults = [each for each in cell.errors if each.fault and cell.outcome is Outcome.WRONG]
    if any("ties" in note or "random" in note for note in cell.notes):
        raise NotPlain
    if any(each.fault in ("has the wrong shape", "differs") for each in faults):
        raise NotPlain
    faults = [each for each in faults if each.limit == faults[0].limit]
    check = _NAN_CHECK.format(names=[each.name for each in faults] or _NOT_EMPTY)
    if not faults and _UNSTEADY.search(code):
        return check.rstrip()
    limit = (
        faults[0].limit
        if faults
        else sources.constant("judge/verdict", "LIMITS")[_precision(job, code)]
    )
    worst = limit * sources.constant("judge/verdict", "WORST_FACTOR")
    return (check + _VALUE_CHECK.format(limit=limit, worst=worst)).rstrip()


def _precision(job: Job, code: str) -> str:
    """The coarsest that the code names: a step that raised showed none."""
    if "torch.bfloat16" in code:
        return "bfloat16"
    if re.search(r"float16|half", code):
        return "float16"
    return "tf32" if job.mode.device == "cuda" else "float32"
