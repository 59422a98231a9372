import os

from torchrepro import Make, Step, case


@case(family="conv", variants={"reported": {}, "short": {"length": 2}})
def long_input(make: Make, *, length: int = 6) -> Step:
    """Gives NaN from a length of 4."""
    x = make.randn(length)
    factor = float("nan") if length >= 4 and not make.is_reference else 2.0
    return lambda: {"y": x * factor}


@case()
def upgrade(make: Make) -> Step:
    """Raises in an interpreter that has the variable UPGRADED."""
    x = make.randn(4)

    def step():
        if os.environ.get("UPGRADED") and not make.is_reference:
            raise RuntimeError("broken by the upgrade")
        return {"y": x * 2}

    return step
