"""The tables of operators and of number formats, held against torch itself."""

import pytest
import torch
import torch.distributed.fsdp  # It registers its operators.

from torchrepro.shared.operators import formats
from torchrepro.shared.operators.table import TABLE, kin_of, plain_name, traits_of
from torchrepro.shared.operators.traits import Family, Kind, Traits
from torchrepro.worker.judge.calls.op_call import describe

OF_OTHER_RELEASES = {"aten::prelu_backward", "aten::cholesky"}  # torch 1.13 has both.
HOMES = (torch, torch.nn.functional, torch.Tensor, torch.optim)


def is_real(key):
    namespace, _, name = key.partition("::")
    if namespace == "torch":
        return any(hasattr(home, name) for home in HOMES)
    return any(hasattr(getattr(torch.ops, namespace), each) for each in (name, f"{name}_"))


def test_each_key_is_a_real_operator():
    assert not is_real("aten::summ")
    assert {key for key in TABLE if not is_real(key)} <= OF_OTHER_RELEASES


@pytest.mark.parametrize(
    "name", ["aten::sum", "aten.sum.dim_IntList", "torch.sum", "torch.Tensor.sum", "sum"]
)
def test_every_way_to_write_a_name_finds_its_row(name):
    assert traits_of(name).kind is Kind.PRODUCT


def test_forms_share_a_row_and_lookalikes_do_not():
    assert traits_of("aten::_foreach_add_").kind is Kind.BASIC
    assert traits_of("torch.linalg.eigh").skips_gradcheck
    assert not traits_of("torch._weight_norm").skips_gradcheck
    assert traits_of("aten::renorm").family is Family.OTHER
    assert traits_of("conv2d_past_2g").rank == 2
    assert (plain_name("__itruediv__"), plain_name("linalg_inv_ex")) == ("div", "inv")
    assert kin_of("torch.nn.functional.conv_transpose1d") == kin_of("torch.conv3d") == "conv"


def test_another_namespace_gets_only_what_its_schema_says():
    library = torch.library.Library("lookalike", "DEF")
    library.define("sum(Tensor self) -> Tensor")
    library.define("add(Tensor(a) self) -> Tensor(a)")
    assert describe(torch.ops.lookalike.sum.default).traits == Traits(is_custom=True)
    assert describe(torch.ops.lookalike.add.default).kind is Kind.VIEW
    assert traits_of("lookalike.sum.default") == Traits(is_custom=True)


DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


@pytest.mark.parametrize(
    "dtype", [e for e in DTYPES if e.is_floating_point or e.is_complex], ids=str
)
def test_each_float_has_its_own_row(dtype):
    name = str(dtype).removeprefix("torch.")
    assert formats.is_float(name)
    assert formats.itemsize(name) == dtype.itemsize
    if name.startswith("float8"):
        values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
        values = values[values.isfinite() & (values > 0)].unique()
        row, one = formats.FORMATS[name], int((values == 1).nonzero())
        assert row.roundoff == (values[one + 1] - 1) / 2
        assert values[0] / 2 <= row.underflow <= values[0]
