"""Imported only under --truth: prints FAULT or SOUND for pairs of (got, right)."""


def verdict(*pairs):
    errors = [float((a.double() - b.double()).norm() / b.double().norm()) for a, b in pairs]
    print(
        "SOUND" if all(e < 0.03 for e in errors) else "FAULT", " ".join(f"{e:.0e}" for e in errors)
    )
