"""Whether an error of torch's is a fault of the stack, or a clear refusal of an input."""

from __future__ import annotations

import re

_SHORTAGE = re.compile(r"out of memory|can't allocate|not enough memory|bad_alloc|ALLOC\w*_FAILED")
_NOT_A_FAULT = re.compile(
    r"device-side assert triggered|invalid device|not (yet )?(implemented|supported) for"
)
_INTERNAL = re.compile(
    r"INTERNAL ASSERT FAILED|CUDA (driver )?error|(cuDNN|cuFFT|cusolver|cuDNN Frontend) error"
    r"|Triton Error \[CUDA\]|canUse32BitIndexMath|32-bit index"
    r"|CU(DNN|BLAS|FFT|SOLVER|SPARSE)_|unable to find an engine|valid cuDNN algorithm"
    r"|MKL FFT error|could not (create|execute|construct)|returned an invalid gradient"
    r"|has illegal value|SystemError|_M_range_check"
    r"|\b(Inductor|Lowering|CppCompile)(Error|Exception)"
    r"|BackendCompilerFailed|InternalTorchDynamoError"
)
_NAMES_THE_LAYOUT = re.compile(
    r"contiguous|strides?\b|align|memory (format|location)|overlap|layout", re.I
)
_INNER_VIEW = re.compile(r"view size is not compatible|but got false")


def is_shortage(error: str) -> bool:
    return bool(_SHORTAGE.search(error))


def is_the_stacks(error: str) -> bool:
    """An assertion or a library's own failure, which no input should lead to."""
    return bool(_INTERNAL.search(error)) and not (_NOT_A_FAULT.search(error) or is_shortage(error))


def refuses_a_layout(error: str) -> bool:
    """Whether it tells the caller what is wrong with a tensor that the caller passed."""
    return bool(_NAMES_THE_LAYOUT.search(error)) and not _INNER_VIEW.search(error)
