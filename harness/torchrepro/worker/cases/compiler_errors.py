"""What an exception of torch's compiler means: a missing tool, a refusal, or its own failure."""

from __future__ import annotations

import re
import traceback

DONATED = "compiled with non-empty donated buffers"
DOUBLE_BACKWARD = "torch.compile does not support double backward"
_SKIPS = {
    r"InvalidCxxCompiler|No working C\+\+ compiler": (
        "needs a C++ compiler: install g++, or name one in CXX"
    ),
    r"Failed to find C compiler": "Triton needs a C compiler: install gcc, or name one in CC",
    r"Python\.h: No such file|'Python\.h' file not found": (
        "needs Python's headers: install python3-dev, or its like"
    ),
    r"Cannot find a working triton|No module named 'triton'": (
        "needs Triton: install the release of the triton package that this torch asks for"
    ),
    r"too old to be supported by the triton": "Triton needs a GPU of capability 7.0 or more",
    r"not yet supported for torch\.compile|(Dynamo|torch\.compile) is not supported on Python": (
        "this torch cannot compile on this Python: install an older Python, or a newer torch"
    ),
    r"aot_autograd does not currently support double backward": DOUBLE_BACKWARD,
    DONATED: ("torch.compile does not support this backward with create_graph or retain_graph"),
}
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor")
# Of a wrapper's many lines, these hold the cause.
_CAUSES = {
    "CppCompileError": re.compile(r"\berror: (.+)"),
    "CompilationError": re.compile(r"\^\n(.+)"),
    "TorchRuntimeError": re.compile(r"(?:: got |\):\n)(.+)"),
}


def reason_to_skip(message: str) -> str | None:
    return next((why for pattern, why in _SKIPS.items() if re.search(pattern, message)), None)


def headline(error: BaseException) -> str | None:
    """The innermost cause in one line. The wrappers round it change from release to release."""
    if not type(error).__module__.startswith(_COMPILER_MODULES):
        return None
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    kind, text = type(error).__name__, str(error).strip()
    cause = _CAUSES[kind].search(text) if kind in _CAUSES else None
    words = cause[1] if cause else text.partition("\n")[0].rstrip(": ")
    if target := re.search(r"^ +target: (\S+)", text, re.MULTILINE):
        words += f", for {target[1]}"
    frames = traceback.extract_tb(error.__traceback__)
    if not words and frames:  # A bare assertion is known by its function.
        words = f"in {frames[-1].name}"
    words = re.sub(r"\b[a-z0-9]{51,}\b", "HASH", words)
    return f"compiling failed: {kind}: {words}".rstrip(": ")
