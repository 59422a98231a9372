"""What a custom kernel is, whose it is, and the reference that the user has given it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

import torch

from torchrepro.shared.calls.kernels import Provenance
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.backend import distributions
from torchrepro.worker.judge.kernels import triton_launches
from torchrepro.worker.ops import functions

K = TypeVar("K")

references: dict[Any, Callable[..., Any]] = {}
"""By the kernel's `owner`."""
listeners: list[Callable[[Any], None]] = []
"""A watch is told of each plain callable that gets a reference, since it would not see those."""
implementations: dict[str, list[Any]] = {}
"""The Python functions that a watch has seen registered for each operator."""


class KernelKind(Enum):
    FUNCTION = auto()
    OPERATOR = auto()
    LAUNCH = auto()
    CALLABLE = auto()
    EXTENSION = auto()


def reference(kernel: K, plain: Callable[..., Any]) -> K:
    """Have `check` hold `kernel` to `plain`, which takes the same arguments. Returns `kernel`.

    `kernel` is an `autograd.Function`, a custom operator, a Python function or a module.
    """
    if not callable(plain):
        raise TypeError(f"the reference must be callable, and is {type(plain).__name__}")
    own = owner(kernel)
    if kind_of(own) is KernelKind.LAUNCH:
        raise TypeError("give the reference to the function that launches this Triton kernel")
    if not callable(own):
        raise TypeError(f"the kernel must be callable, and is {type(kernel).__name__}")
    is_new, references[own] = own not in references, plain
    for listener in listeners if is_new and kind_of(own) is KernelKind.CALLABLE else ():
        listener(own)
    return kernel


def owner(kernel: Any) -> Any:
    """One object for all the ways to call a kernel: its class, its operator or its launcher."""
    if isinstance(getattr(kernel, "__self__", None), torch.autograd.function.FunctionMeta):
        return kernel.__self__
    kernel = getattr(kernel, "_opoverload", kernel)
    return kernel.overloadpacket if isinstance(kernel, torch._ops.OpOverload) else kernel


def kind_of(own: Any) -> KernelKind:
    if isinstance(own, torch.autograd.function.FunctionMeta):
        return KernelKind.FUNCTION
    if isinstance(own, torch._ops.OpOverloadPacket):
        return KernelKind.OPERATOR
    return KernelKind.LAUNCH if triton_launches.is_kernel(own) else KernelKind.CALLABLE


def is_custom_operator(function: Any) -> bool:
    if not isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return False
    return _is_custom(owner(function))


@functools.cache
def _is_custom(operator: Any) -> bool:
    """One that has nothing to do with tensors is no kernel."""
    schemas = (str(getattr(operator, each)._schema) for each in operator.overloads())
    return traits_of(operator._qualified_op_name).is_custom and any("Tensor" in e for e in schemas)


def is_composite(operator: Any) -> bool:
    return any(functions.is_composite(getattr(operator, each)) for each in operator.overloads())


def is_native(own: Any) -> bool:
    """An extension's function is known by its name alone."""
    return isinstance(own, str) or (kind_of(own) is KernelKind.OPERATOR and not functions_of(own))


def may_write(own: Any) -> bool:
    """Whether it can have results that it does not return."""
    if kind_of(own) is not KernelKind.OPERATOR:
        return kind_of(own) is not KernelKind.FUNCTION
    return any(getattr(own, each)._schema.is_mutable for each in own.overloads())


def name_of(own: Any) -> str:
    own = triton_launches.source_function(own) if kind_of(own) is KernelKind.LAUNCH else own
    name = str(getattr(own, "__name__", type(own).__name__))
    is_vague = name in ("forward", "backward", "fwd", "bwd") and kind_of(own) is KernelKind.OPERATOR
    return own._qualified_op_name.replace("::", "_") if is_vague else name


def definition_of(operator: Any) -> Any:
    """What `torch.library.custom_op` made of it, if anything."""
    made = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return made.get(operator._qualified_op_name)


def functions_of(own: Any) -> list[Any]:
    """The Python functions that are run for it, as far as they are known."""
    kind = kind_of(own)
    if kind is KernelKind.FUNCTION:
        found = [getattr(own, each, None) for each in ("forward", "setup_context", "backward")]
    elif kind is KernelKind.OPERATOR:
        made = definition_of(own)
        names = ("_init_fn", "_setup_context_fn", "_backward_fn")
        found = [getattr(made, each, None) for each in names]
        found += implementations.get(own._qualified_op_name, [])
    elif kind is KernelKind.LAUNCH:
        found = [triton_launches.source_function(own)]
    else:
        found = [getattr(own, "forward", own)]
    unwrapped = (inspect.unwrap(getattr(e, "__func__", e)) for e in found if e is not None)
    return [e for e in unwrapped if inspect.isfunction(e) and not is_torchs(e)]


def is_torchs(code: Any) -> bool:
    return str(code.__module__).startswith("torch.")


def provenance(own: Any) -> Provenance:
    files = [each.__code__.co_filename for each in functions_of(own)]
    if not files and kind_of(own) is KernelKind.OPERATOR:  # Its namespace is often its package.
        home = sys.modules.get(own._qualified_op_name.partition("::")[0])
        files = [getattr(home, "__file__", None) or ""]
    installed = distributions.of(files[0]) if files else None
    return Provenance(installed.name, installed.version) if installed else Provenance()
