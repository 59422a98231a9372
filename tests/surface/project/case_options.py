from torchrepro import Control, Tolerance, Variant, case


@case(
    source="https://example.org/report",
    symptom=["has NaN", "SIGSEGV"],
    variants={"reported": {"rows": 4}, "good": Variant({"rows": 2}, threads=1, heavy=True)},
    family="norm",
    kind="limit",
    seen=True,
    differs="It is smaller.",
    workaround="Use float32.",
    reference="same-device",
    devices="cuda",
    memory=2,
    heavy="cuda",
    faults_gpu=True,
    timeout=30,
    fresh=True,
    env={"NAME": "value"},
    threads=3,
    min_torch="2.1",
    needs="torchvision",
    attention="math",
    reaches={"cuda-cudnn": "cudnn_rnn"},
    tolerance={"grad_*": Tolerance(0.1, "a long sum")},
    precision="tf32",
    control=Control("good", ratio=4, measure="memory"),
)
def every_option(make, *, rows):
    """The trigger."""
    x = make.randn(rows)
    return lambda: {"y": x}


@case()
def no_option(make):
    x = make.randn(4)
    return lambda: {"y": x}
