"""The case file of a faulty kernel that is not torch's, which has no float64 form to go by."""

import functools
import json
from dataclasses import replace

from torchrepro.model.call_cases import any_call, source, strides
from torchrepro.shared.calls.expressions import tupled
from torchrepro.shared.calls.judgements import Investigation


def render(
    name: str, found: Investigation, origin: str, title: str, tensors_file: str | None
) -> str:
    call, kernel = found.call, found.call.kernel
    assert kernel and call.source
    draft = any_call.draft(
        replace(call, order=0, returns_one=True), seed=found.seed, has_values=bool(tensors_file)
    )
    function, _, arguments = draft.step.pop().removeprefix("y = ").removesuffix(")").partition("(")
    upstream = ["None"] * (max(map(int, call.gradients), default=-1) + 1)
    for place, layout in call.gradients.items():
        sizes, upstream[int(place)] = list(map(str, layout.shape)), f"upstream{place}"
        code = strides.laid_out(layout, sizes, functools.partial(_cotangent, layout.dtype))
        code = draft.saved(f"upstream{place}", layout, sizes) if tensors_file else code
        draft.set_up.append(f"upstream{place} = {code}")
    keywords = {
        "upstream": f"[{', '.join(upstream)}]" if upstream else None,
        "reference": kernel.reference,
        "intact": _listed(kernel.intact) if kernel.intact else None,
        "fresh": None if kernel.fresh is None else _listed(kernel.fresh),
    }
    words = [function, arguments, *(f"{k}={v}" for k, v in keywords.items() if v)]
    draft.step += [f"fault = kernel_fault({', '.join(words)})", "assert not fault, fault"]
    draft.outputs, draft.also_checked = [], []
    options = ["reference=None", f'devices="{call.device}"']
    options += ['env={"TRITON_INTERPRET": "1"}'] if kernel.is_interpreted else []
    case = source.case(name, draft, options, title).replace("        return {}\n", "")
    imports, _, rest = call.source.partition("\n\n\n")
    if not imports.startswith(("import ", "from ")):
        imports, rest = "", call.source
    lines = rest.splitlines()
    rest = "\n".join([*lines[:-2], *map(source.wrapped, lines[-2:]), ""])
    text = source.module([source.quoted(origin)], [rest, case], tensors_file)
    text = text.replace("\nimport torch\n", f"\nimport torch\n{imports}".rstrip() + "\n", 1)
    return text.replace("Step, case\n", "Step, case, kernel_fault\n", 1)


def _cotangent(dtype: str, shape: list[str]) -> str:
    blank = f"torch.empty({tupled(shape)}, dtype=torch.{dtype}, device=make.device)"
    return f"make.cotangent({blank})"


def _listed(names: tuple[str, ...]) -> str:
    return f"[{', '.join(map(json.dumps, names))}]"
