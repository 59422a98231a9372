"""What each collective does with its ranks' tensors."""

from torchrepro.shared.operators.traits import Exchange, Traits

ROWS = [
    (
        "c10d::{allreduce{,_coalesced},reduce} _c10d_functional::all_reduce",
        Traits(exchange=Exchange.REDUCE),
    ),
    ("{c10d,_c10d_functional}::broadcast", Traits(exchange=Exchange.BROADCAST)),
    (
        """c10d::{allgather,_allgather_base,gather{,_into_tensor}}
        _c10d_functional::all_gather_into_tensor{,_out}""",
        Traits(exchange=Exchange.GATHER),
    ),
    ("c10d::send", Traits(exchange=Exchange.BROADCAST, peer="dst")),
    ("c10d::recv", Traits(exchange=Exchange.BROADCAST, peer="src")),
    ("c10d::recv_any_source", Traits(peer="any")),
    ("c10d::scatter", Traits(exchange=Exchange.SCATTER)),
    (
        """c10d::{reduce_scatter,_reduce_scatter_base}
        _c10d_functional::reduce_scatter_tensor{,_out}""",
        Traits(exchange=Exchange.REDUCE_SCATTER),
    ),
    (
        "c10d::alltoall{,_base} _c10d_functional::all_to_all_single",
        Traits(exchange=Exchange.ALL_TO_ALL),
    ),
    (
        """c10d::{{,monitored_}barrier,check_for_nan}
        _c10d_functional::{wait_tensor,_wrap_tensor_autograd}""",
        Traits(has_values=False),
    ),
    ("_c10d_functional::wait_tensor", Traits(ends_a_collective=True)),
    ("fsdp::{all_gather_copy_in,split_with_sizes_copy,chunk_cat,copy}", Traits(is_wrapper=True)),
]
