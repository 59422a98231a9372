"""One cell for each outcome, and for each form of signature."""

import os
import signal
import time
import warnings

import torch

from torchrepro import Control, Tolerance, Variant, case

NAN, INF = float("nan"), float("inf")


def fail(error):
    raise error


FAULTS = {
    "none": lambda y: y,
    "off": lambda y: y * 1.1,
    "garbage": lambda y: y * 1e6,
    "nan": lambda y: y * NAN,
    "inf": lambda y: y * INF,
    "shape": lambda y: y[:2],
    "assertion": lambda y: fail(AssertionError("row 17 was lost")),
    "noisy_error": lambda y: fail(ValueError("size 12 at 0x7f00\nadvice")),
    "cudnn_error": lambda y: fail(RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. Advice")),
    "segfault": lambda y: os.kill(os.getpid(), signal.SIGSEGV),
    "exit": lambda y: os._exit(0),
    "memory": lambda y: fail(MemoryError()),
    "hang": lambda y: time.sleep(60),
}


@case(
    source="https://example.org/report",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    variants={
        **{name: {"fault": name} for name in FAULTS},
        "hang": Variant({"fault": "hang"}, timeout=0.3),
        "tolerated": Variant({"fault": "off"}, tolerance={"y": Tolerance(0.5, "planted")}),
        "unchecked": Variant({"fault": "off"}, reference=None),
        "cuda_only": Variant({"fault": "none"}, devices="cuda"),
        "future_torch": Variant({"fault": "none"}, min_torch="99.0"),
        "absent_module": Variant({"fault": "none"}, needs="no_such_module"),
    },
)
def planted(make, *, fault):
    x = make.randn(8)
    return lambda: {"y": x if make.is_reference else FAULTS[fault](x)}


@case(variants={"two": {"names": ["y", "grad_x"]}, "seven": {"names": list("abcdefg")}})
def outputs(make, *, names):
    x = make.randn(8)
    return lambda: dict.fromkeys(names, x if make.is_reference else x * NAN)


@case()
def whole_numbers(make):
    x = make.randint(10, (8,))
    return lambda: {"y": x if make.is_reference else x + 1}


def all_nan(make):
    x = make.randn(8)
    return lambda: {"y": x * NAN}


@case(reference=all_nan)
def lost_nan(make):
    x = make.randn(8)
    return lambda: {"y": x}


@case()
def skipped(make):
    make.skip("not here")


@case()
def broken_set_up(make):
    raise ValueError("no input")


@case(threads=1)
def surroundings(make):
    x = make.randn(1, 2, 4, 4)
    conv = make.module(torch.nn.Conv2d(2, 2, 1))
    if not make.is_reference:
        make.note(f"{make.mode} on {make.device.type}, data {make.data and make.data.name}")
        make.note(f"variables of {os.environ.get('SET_BY')}")

    def step():
        warnings.warn("planted warning", stacklevel=1)
        return {"y": conv(x)}

    return step


@case(
    threads=1,
    variants={
        "control": {},
        "time": Variant({"every_s": 0.05}, control=Control("control")),
        "first": Variant({"first_s": 0.4}, control=Control("control", 2, "first")),
        "memory": Variant({"mib": 96}, control=Control("control", ratio=2, measure="memory")),
    },
)
def costly(make, *, every_s=0.001, first_s=0.0, mib=0):
    x = make.randn(8)
    delays = [first_s]

    def step():
        if not make.is_reference:
            time.sleep(delays.pop() if delays else every_s)
            torch.ones(mib << 20, dtype=torch.uint8)
        return {"y": x * 2}

    return step
