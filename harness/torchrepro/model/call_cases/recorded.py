"""The draft of a case for a recorded call, whose sizes are the case's arguments."""

from dataclasses import replace

from torchrepro.model.call_cases import any_call, layers
from torchrepro.model.call_cases.draft import Draft
from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.named_axes import NamedAxes


def name(call: Call) -> str:
    return call.form.name if call.form else call.name.strip("_")


def family(call: Call) -> str:
    return call.form.family if call.form else "other"


def draft(call: Call, *, has_values: bool = False) -> Draft:
    lacks_eps = "eps" in call.traits.dtype_defaults and call.arguments.get("eps") is None
    if call.form and lacks_eps and call_changes.main_dtype(call) != "float64":
        # Left out, it would follow the dtype, and so differ in the reference.
        call = replace(call, arguments={**call.arguments, "eps": 2 * FORMATS["float32"].roundoff})
    if not (call.form and call.form.layer):
        return any_call.draft(call, has_values=has_values, axes=call.axes or _numbered(call))
    found = Draft(call, has_values=has_values)
    try:
        layers.WRITERS[call.form.layer](found)
    except (LookupError, TypeError, ValueError, ZeroDivisionError):  # torch refused this call.
        found = Draft(call)
        found.set_up = ['make.skip("the arguments of this call fit no form of the operator")']
        found.step = ["y = None"]
    return found


def _numbered(call: Call) -> NamedAxes:
    """NamedAxes of equal size get one name, since most of them must stay equal."""
    sizes = dict.fromkeys(n for each in call.tensors.values() for n in each.shape if n > 1)
    free = [n for n in sizes if call_changes.can_resize(call, call_changes.anywhere(call, n))]
    names = {size: f"size{number}" for number, size in enumerate(free)}
    shapes = {k: v for k, v in call.arguments.items() if k in call_changes.SHAPES and names}
    return NamedAxes(
        {name: [names.get(n, "") for n in each.shape] for name, each in call.tensors.items()},
        spelt_in={k: [names.get(n, "") for n in v] for k, v in shapes.items() if type(v) is list},
    )
