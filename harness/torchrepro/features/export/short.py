"""A case as a few lines of plain torch, for a bug report. `full.py` takes what this cannot."""

import ast
import copy
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchrepro.features.export import plain_torch, sources, trial
from torchrepro.features.export.plain_torch import NeedsFullForm
from torchrepro.features.export.sources import Preamble
from torchrepro.model.cells.records import Cell
from torchrepro.services import advisory_files, case_files, catalog, files
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome, OutputError

_ATTENDS = re.compile(r"[aA]ttention|Transformer")
_SEED = "torch.manual_seed(0)"


def script(runner: Runner, job: Job, cell: Cell, preamble: Preamble) -> str:
    """Raises `NeedsFullForm` if the case does not fit."""
    path, device = Path(job.case.path), job.mode.device
    module = ast.parse(files.read_source(path))
    functions = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
    function = functions.get(job.case.name)
    if function is None or len(function.decorator_list) != 1 or job.variant.control:
        raise NeedsFullForm
    if job.variant.ranks > 1:
        raise NeedsFullForm
    compared = _output_to_compare(job, cell)
    arguments, options = _declared(function, job)
    is_whole = job.mode.compiled and not job.variant.compiled
    runs = {"run": _flattened("run", function, arguments, compiles_step=is_whole)}
    devices = {"run": device if cell.outcome.ran else "cpu"}
    if compared and job.variant.reference == "function":
        right = functions.get(ast.unparse(options["reference"]))
        if right is None:
            raise NeedsFullForm
        runs["right"], devices["right"] = _flattened("right", right, arguments), "cpu"
    tree = ast.Module([*_needed(module, list(runs.values()), path), *runs.values()], [])
    with tempfile.TemporaryDirectory(prefix="torchrepro-inputs-") as folder:
        report = Path(folder, "inputs")
        report.touch()
        source = plain_torch.reporting_script(tree, devices, report)
        trial.run_script(runner, job, source, devices["run"], fresh=bool(job.variables))
        code = _rewritten(tree, report.read_text(), job, has_formulas="right" in runs)
    attends = bool(_ATTENDS.search(code) or job.variant.needs)
    imports = [line for line in code.split("\n") if line.startswith(("import ", "from "))]
    lines = [preamble.header, *preamble.environment()]
    lines += dict.fromkeys([*(["import sys"] if "sys." in code else []), "import torch", *imports])
    lines += ["", *preamble.settings(with_attention=attends)]
    if "draws" in code:
        lines.append("draws = torch.Generator()")
    body = "\n".join(line for line in code.split("\n") if line not in imports)
    lines += ["", re.sub(r"\n\n+(?=def )", "\n\n", body.strip()), ""]
    lines.append(f"actual = run(torch.device({device!r}), None)")
    if device == "cuda":
        lines.append("torch.cuda.synchronize()")
    if compared:
        lines += preamble.flags.reference
        lines += preamble.flags.reference_attention if attends else ()
        where = device if job.variant.reference == "same-device" else "cpu"
        lines.append(f"expected = {list(runs)[-1]}(torch.device({where!r}), torch.float64)")
        lines.append(_comparison(compared))
    ending = "No failure." if cell.outcome.ran else "No error. The values were not compared."
    return "\n".join([*lines, f"print({ending!r})", ""])


def _output_to_compare(job: Job, cell: Cell) -> OutputError | None:
    """None if the failure shows by itself, as an error or a crash does."""
    if cell.faults:
        if cell.notes:  # The judge may have allowed for ties or randomness, as limits cannot.
            raise NeedsFullForm
        return cell.errors[0]
    if cell.outcome.failed or (not cell.outcome.ran and _is_known_to_raise(job.case)):
        return None
    raise NeedsFullForm  # With no failure seen, there are no limits for a comparison.


def _is_known_to_raise(case: CaseInfo) -> bool:
    known = catalog.expectations_in(Path(case.path).parent)
    outcomes = {each.outcome for each in known if each.case == case.name}
    if advisory := advisory_files.of_case(Path(case.path), case.name):
        outcomes |= {each.failure.kind for each in advisory.sightings if each.failure}
    return bool(outcomes) and outcomes <= {Outcome.ERROR, Outcome.CRASH}


def _comparison(output: OutputError) -> str:
    name = output.name
    return (
        "torch.testing.assert_close(\n"
        f"    actual[{name!r}].cpu(), expected[{name!r}].cpu(), "
        f"rtol={output.rtol:.3g}, atol={output.atol:.3g}, equal_nan=True,\n"
        f"    check_dtype=False, msg=lambda details: {name + ' is wrong: '!r} + details)"
    )


def _declared(
    function: ast.FunctionDef, job: Job
) -> tuple[dict[str, ast.expr], dict[str, ast.expr]]:
    """The variant's arguments and options, as the file spells them."""
    given = function.args
    if given.vararg or given.kwarg or given.posonlyargs:
        raise NeedsFullForm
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
        raise NeedsFullForm
    return {str(each.arg): each.value for each in call.keywords}


def _entries(node: ast.expr | None) -> dict[str, ast.expr]:
    if not isinstance(node, ast.Dict) or not all(isinstance(k, ast.Constant) for k in node.keys):
        raise NeedsFullForm
    return {ast.literal_eval(k): v for k, v in zip(node.keys, node.values, strict=True) if k}


def _flattened(
    name: str,
    function: ast.FunctionDef,
    arguments: dict[str, ast.expr],
    *,
    compiles_step: bool = False,
) -> ast.stmt:
    """The case's arguments, set-up and step as one function."""
    *body, last = (each for each in copy.deepcopy(function.body) if not sources.is_docstring(each))
    step = last.value if isinstance(last, ast.Return) else None
    if function.args.args[0].arg != "make" or any(map(_returns, body)):
        raise NeedsFullForm
    if compiles_step and step:
        body += ast.parse(f"return make.compile({ast.unparse(step)})()").body
    elif isinstance(step, ast.Lambda):
        body.append(ast.Return(step.body))
    elif (
        body
        and isinstance(body[-1], ast.FunctionDef)
        and sources.names_in([last]) == {body[-1].name}
    ):
        if not isinstance(step, ast.Name) or body[-1].decorator_list:
            raise NeedsFullForm
        body[-1:] = [each for each in body[-1].body if not isinstance(each, ast.Nonlocal)]
    else:
        raise NeedsFullForm
    used = {k: ast.unparse(v) for k, v in arguments.items() if k in sources.names_in(body)}
    assignment = f"{', '.join(used)} = {', '.join(used.values())}" if used else ""
    (flat,) = ast.parse(f"def {name}(make): {_SEED}; {assignment}").body
    assert isinstance(flat, ast.FunctionDef)
    flat.body += body
    return _without_annotations(flat)


def _returns(node: ast.AST) -> bool:
    inside = not isinstance(node, (ast.FunctionDef, ast.ClassDef))
    return isinstance(node, ast.Return) or (
        inside and any(map(_returns, ast.iter_child_nodes(node)))
    )


def _needed(module: ast.Module, roots: Sequence[ast.stmt], path: Path) -> list[ast.stmt]:
    """The file's own statements that `roots` use, and any that is there for its effect."""
    bare = [
        _without_annotations(each)
        for each in module.body
        if not (
            sources.is_docstring(each) or sources.is_future(each) or sources.is_main_guard(each)
        )
    ]
    kept = [each for each in bare if not sources.defined_by(each)]
    while True:
        wanted = sources.names_in([*roots, *kept])
        more = [each for each in bare if sources.defined_by(each) & wanted and each not in kept]
        if not more:
            break
        kept += more
    for name in case_files.imports(ast.Module([*kept, *roots], [])):
        if name == "torchrepro" or sources.neighbour(name, path):
            raise NeedsFullForm
    return [each for each in bare if each in kept]


def _without_annotations(node: ast.stmt) -> ast.stmt:
    for each in ast.walk(node):
        if isinstance(each, ast.FunctionDef):
            each.returns = None
            if ast.get_docstring(each) is not None and len(each.body) > 1:
                del each.body[0]
        elif isinstance(each, ast.arg):
            each.annotation = None
    return node


def _rewritten(tree: ast.Module, report: str, job: Job, *, has_formulas: bool) -> str:
    """The code in plain torch, with any name that the script needs for itself renamed."""
    original = ast.unparse(tree)
    parameters = {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)}
    taken = sources.names_in([tree]) | parameters
    renamed = {name: f"{name}_" for name in taken & plain_torch.OWN_NAMES}
    ours = ["run", "right"] if has_formulas else ["run"]
    uses = {name: re.findall(rf"(?:def|class) {name}\b|\b{name}=", original) for name in renamed}
    if any(len(found) > ours.count(name) for name, found in uses.items()):
        raise NeedsFullForm
    for each in ast.walk(tree):
        if isinstance(each, ast.Name):
            each.id = renamed.get(each.id, each.id)
        elif isinstance(each, ast.arg):
            each.arg = renamed.get(each.arg, each.arg)
    # Two sides that differ may draw differently, and must still get the same inputs.
    differ = has_formulas or "make.is_reference" in original
    rewriter = plain_torch.Rewriter(report, own_generator=differ, compiles=job.mode.compiled)
    code = ast.unparse(rewriter.visit(tree))
    return code.replace(_SEED, f"{_SEED}; draws.manual_seed(1)") if "draws" in code else code
