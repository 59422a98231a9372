"""torch's backend flags: which ones a mode sets, how they are read, and how they are restored."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.calls.description import Flags
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.messages.tasks import FlagCode

_ATTENTION = {"cudnn": "cudnn", "flash": "flash", "efficient": "mem_efficient", "math": "math"}
# The functions of `torch._C` that read a flag. A pattern also finds those of a later release.
# Attention's priority order is left out, since torch itself sets it in a process's first call.
_READS_A_FLAG = re.compile(
    r"_get_\w*(_enabled|allow_\w+|deterministic\w*|benchmark|matmul_precision|preferred_backend)"
    r"|_get_(qengine|cudnn_depthwise_kernel|graph_executor_optimize)"
    r"|_is_(fwd_grad|multithreading|view_replay|torch_function)_enabled"
    r"|_jit_(texpr_fuser|llga)_enabled|_cuda_get_(cudnn_benchmark_limit|sync_debug_mode)"
)
# Importing torch's own test helpers forbids setting a flag outside this context.
_unfrozen = getattr(torch.backends, "__allow_nonbracketed_mutation")
_HAVE_A_PRECISION = (
    "backends",
    "backends.cuda.matmul",
    *(f"backends.cudnn{part}" for part in ("", ".conv", ".rnn")),
    *(f"backends.mkldnn{part}" for part in ("", ".conv", ".rnn", ".matmul")),
)


class _Hold(threading.local):
    flags = generators = False


_hold = _Hold()


@contextlib.contextmanager
def held(is_on: bool, *, generators: bool = True) -> Iterator[None]:
    """Inside, this thread leaves alone the settings that a program's other threads would feel."""
    before = _hold.flags, _hold.generators
    _hold.flags, _hold.generators = is_on, is_on and generators
    try:
        yield
    finally:
        _hold.flags, _hold.generators = before


def are_held() -> bool:
    return _hold.flags


def are_generators_held() -> bool:
    return _hold.generators


@contextlib.contextmanager
def waiting_allowed() -> Iterator[None]:
    """A program may have asked torch to refuse every wait for its GPU."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    with contextlib.ExitStack() as undo:
        if mode:
            torch._C._cuda_set_sync_debug_mode(0)
            undo.callback(torch._C._cuda_set_sync_debug_mode, mode)
        yield


@dataclass(frozen=True)
class Setting:
    """A value for one flag under `torch.backends`: an attribute, or a getter and a setter."""

    owner: str
    name: str
    value: object
    getter: str | None = None

    def apply(self) -> Setting:
        """Set it, and return the setting that undoes that."""
        owner = functools.reduce(getattr, self.owner.split("."), torch.backends)
        if self.getter:
            before = getattr(owner, self.getter)()
            getattr(owner, self.name)(self.value)
        else:
            before = getattr(owner, self.name)
            with _unfrozen():
                setattr(owner, self.name, self.value)
        return Setting(self.owner, self.name, before, self.getter)

    @property
    def code(self) -> str:
        flag = f"torch.backends.{self.owner}.{self.name}"
        return f"{flag}({self.value!r})" if self.getter else f"{flag} = {self.value!r}"


def apply(mode: Mode, attention: str | None = None) -> None:
    """Set only what the mode changes, so that the rest stays at this torch's defaults."""
    for setting in (*_of_onednn(mode), *_of_cudnn(mode), *_of_attention(mode, attention)):
        setting.apply()


def code(mode: Mode, attention: str | None) -> FlagCode:
    """What `apply` and `plain_kernels` do on the mode's device, as statements."""
    on_gpu = mode.device == "cuda"
    groups = (
        _of_cudnn(mode) if on_gpu else _of_onednn(mode),
        _of_attention(mode, attention) if on_gpu else [],
        _without_libraries(),
        _plain_attention(),
    )
    return FlagCode(*(tuple(each.code for each in group) for group in groups))


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Native kernels, math attention, and no transformer fast path."""
    with _temporarily([*_without_libraries(), *_plain_attention()]), contextlib.ExitStack() as undo:
        if not hasattr(torch.backends, "mha") and hasattr(torch.overrides, "TorchFunctionMode"):
            undo.enter_context(_transparent_mode())
        yield


def of_a_call(device: str, *, attends: bool) -> Flags:
    """Those that choose an operator's kernel. Autocast and grad mode act above an operator."""
    is_strict = torch.are_deterministic_algorithms_enabled()
    return Flags(
        deterministic_algorithms=is_strict
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        attention_off=attention_turned_off() if attends else (),
        **in_force(device),  # type: ignore[arg-type]
    )


@contextlib.contextmanager
def as_in_a_call(wanted: Flags, device: str) -> Iterator[None]:
    """Inside, `of_a_call` gives `wanted`."""
    now = of_a_call(device, attends=True)
    settings = []
    if device == "cpu":
        settings += [Setting("mkldnn", "enabled", wanted.onednn)] if now != wanted else []
    else:
        for name, own in (("enabled", "cudnn"), *((e, e) for e in ("benchmark", "deterministic"))):
            if getattr(now, own) != getattr(wanted, own):
                settings.append(Setting("cudnn", name, getattr(wanted, own)))
        if now.tf32 != wanted.tf32:
            settings += _of_tf32(("cudnn.conv", "cudnn.rnn"), "cudnn", wanted.tf32)
        if now.matmul_tf32 != wanted.matmul_tf32:
            settings += _of_tf32(("cuda.matmul",), "cuda.matmul", wanted.matmul_tf32)
    if now.attention_off != wanted.attention_off:
        off = wanted.attention_off
        settings += _attention({name: own not in off for name, own in _ATTENTION.items()})
    with _temporarily(settings), contextlib.ExitStack() as undo:
        if now.deterministic_algorithms != wanted.deterministic_algorithms:
            undo.enter_context(deterministic_algorithms(wanted.deterministic_algorithms))
        yield


@contextlib.contextmanager
def deterministic_algorithms(is_on: bool) -> Iterator[None]:
    """torch's public switch would import its compiler, which takes seconds."""
    if are_held():
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_on, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


def _of_tf32(owners: Iterable[str], old_owner: str, is_on: bool) -> list[Setting]:
    """Once the old switch and the new setting disagree, reading the old one raises."""
    old = Setting(old_owner, "allow_tf32", is_on)
    if not hasattr(torch.backends.cudnn, "conv"):
        return [old]
    new = [Setting(each, "fp32_precision", "tf32" if is_on else "ieee") for each in owners]
    is_readable = reading(lambda: attrgetter(f"{old_owner}.allow_tf32")(torch.backends))
    return [old, *new] if is_readable in ("True", "False") else new


@contextlib.contextmanager
def on_autocast(decide: Callable[[bool], bool]) -> Iterator[None]:
    """Inside, `decide` is told whether each autocast region is enabled, and says whether it is."""
    enter, thread, is_held = torch.autocast.__enter__, threading.get_ident(), are_held()

    def enter_as_decided(self: Any) -> Any:
        if not is_held or threading.get_ident() == thread:
            self._enabled = decide(self._enabled)
        return enter(self)

    with mock.patch.object(torch.autocast, "__enter__", enter_as_decided):
        yield


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Inside, `torch.compile` and TorchScript's fusers leave a function's operators as they are."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if hasattr(torch, "compile") and not are_held():
            undo.enter_context(mock.patch.object(torch, "compile", _as_it_is))
        # This is for functions that are compiled already.
        if (dynamo := sys.modules.get("torch._dynamo")) and not are_held():
            if hasattr(getattr(torch, "compiler", None), "set_stance"):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            else:
                frames = dynamo.eval_frame
                is_2_5 = hasattr(frames, "_maybe_set_eval_frame")
                hook = "_maybe_set_eval_frame" if is_2_5 else "set_eval_frame"
                undo.enter_context(mock.patch.object(frames, hook, _no_hook))
        yield


def _no_hook(_: object) -> None:
    return None


def _as_it_is(function: Any = None, **_: Any) -> Any:
    return _as_it_is if function is None else function


def matmul_format(device: str) -> str:
    """The format in which float32 matrix products may multiply."""
    if device == "cuda":
        return "tf32" if uses_tf32("matmul") else "float32"
    onednn = getattr(torch.backends.mkldnn, "matmul", None)
    return "bfloat16" if onednn and onednn.fp32_precision == "bf16" else "float32"


def allows_float16_sums() -> bool:
    """Whether cuBLAS may accumulate in float16. The flag came with torch 2.7."""
    return bool(getattr(torch._C, "_get_cublas_allow_fp16_accumulation", bool)())


def uses_tf32(operator: str) -> bool:
    """Whether TF32 is allowed for it, and the GPU has that."""
    if not allows_tf32(operator) or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    return torch.cuda.get_device_capability() >= (8, 0)


def math_attention() -> contextlib.AbstractContextManager[None]:
    return _temporarily(_only_attention("math"))


def can_pin(attention: str) -> bool:
    return hasattr(torch.backends.cuda, f"enable_{_ATTENTION[attention]}_sdp")


def attention_turned_off() -> tuple[str, ...]:
    """The attention backends that are off, by torch's own names for them."""
    cuda = torch.backends.cuda
    return tuple(
        name for name in _ATTENTION.values() if not getattr(cuda, f"{name}_sdp_enabled", _on)()
    )


def turn_attention_off(names: Collection[str]) -> None:
    """Leave off exactly those that `attention_turned_off` gave."""
    for setting in _attention({name: own not in names for name, own in _ATTENTION.items()}):
        setting.apply()


def snapshot() -> dict[str, object]:
    """Every backend flag that this torch has, by the name of what reads it."""
    readers = {f"torch._C.{name}": getattr(torch._C, name) for name in _flag_getters()}
    for owner in _HAVE_A_PRECISION:
        path = f"{owner}.fp32_precision"
        readers[f"torch.{path}"] = functools.partial(attrgetter(path), torch)
    readers["the transformer fast path"] = lambda: torch.backends.mha.get_fastpath_enabled()
    readers["opt_einsum"] = lambda: attrgetter("enabled", "strategy")(torch.backends.opt_einsum)
    return {name: reading(read) for name, read in readers.items()}


def reading(read: Callable[[], object]) -> str:
    """A value as text. An old switch raises once its newer form is set, which is a reading too."""
    try:
        return repr(read())
    except Exception as error:
        return type(error).__name__


@functools.cache
def _flag_getters() -> list[str]:
    return list(filter(_READS_A_FLAG.fullmatch, dir(torch._C)))


def in_force(device: str) -> dict[str, bool]:
    """The flags that choose a kernel on `device`."""
    if device != "cuda":
        return {"onednn": torch._C._get_mkldnn_enabled()}
    return {
        "cudnn": torch._C._get_cudnn_enabled(),
        "benchmark": torch._C._get_cudnn_benchmark(),
        "deterministic": torch._C._get_cudnn_deterministic(),
        "tf32": allows_tf32("conv"),
        "matmul_tf32": allows_tf32("matmul"),
    }


def allows_tf32(kind: str) -> bool:
    """For "conv", "rnn" or "matmul" on CUDA."""
    backend: Any = torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn
    # The newer setting comes first, since reading the old switch can then warn or raise.
    if hasattr(torch.backends.cudnn, "conv"):
        owner = backend if kind == "matmul" else getattr(backend, kind)
        return bool(owner.fp32_precision == "tf32")
    return bool(backend.allow_tf32)


def autocast(device: str) -> str | None:
    """The name of the dtype that autocast gives on `device`, if it is on."""
    if hasattr(torch, "get_autocast_dtype"):
        on, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    elif device == "cuda":
        on, dtype = torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()
    else:
        on, dtype = torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()
    return str(dtype).split(".")[-1] if on else None


def _on() -> bool:
    return True


def _of_onednn(mode: Mode) -> list[Setting]:
    return [Setting("mkldnn", "enabled", mode.onednn)]


def _of_cudnn(mode: Mode) -> list[Setting]:
    settings = [Setting("cudnn", "enabled", mode.cudnn)]
    if mode.cudnn:
        settings.append(Setting("cudnn", "benchmark", mode.benchmark))
    if mode.deterministic:
        settings.append(Setting("cudnn", "deterministic", True))
    if not mode.tf32:
        settings.append(Setting("cudnn", "allow_tf32", False))
        # The old switch only makes these inherit, and they may inherit TF32.
        if hasattr(torch.backends.cudnn, "conv"):
            settings += [Setting(f"cudnn.{op}", "fp32_precision", "ieee") for op in ("conv", "rnn")]
    return settings


def _of_attention(mode: Mode, pinned: str | None) -> list[Setting]:
    if pinned and mode.device == "cuda" and (mode.cudnn or pinned != "cudnn"):
        return _only_attention(pinned)
    return [] if mode.cudnn else _attention({"cudnn": False})  # Attention ignores `cudnn.enabled`.


def _without_libraries() -> list[Setting]:
    return [Setting("mkldnn", "enabled", False), Setting("cudnn", "enabled", False)]


def _plain_attention() -> list[Setting]:
    fast_path = Setting("mha", "set_fastpath_enabled", False, "get_fastpath_enabled")
    return _only_attention("math") + ([fast_path] if hasattr(torch.backends, "mha") else [])


def _only_attention(chosen: str) -> list[Setting]:
    return _attention({name: name == chosen for name in _ATTENTION})


def _attention(allowed: Mapping[str, bool]) -> list[Setting]:
    """Of the switches that this torch has."""
    return [
        Setting("cuda", f"enable_{_ATTENTION[name]}_sdp", on, f"{_ATTENTION[name]}_sdp_enabled")
        for name, on in allowed.items()
        if can_pin(name)
    ]


@contextlib.contextmanager
def _temporarily(settings: Iterable[Setting]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for setting in () if are_held() else settings:
            undo.callback(setting.apply().apply)
        yield


def _transparent_mode() -> Any:
    """Before the fast path had a switch, any active function mode turned it off."""

    class Transparent(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    return Transparent() if hasattr(Transparent, "__enter__") else contextlib.nullcontext()
