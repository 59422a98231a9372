"""Which made-up inputs are valid for each operator, and which operators share their faults."""

from torchrepro.shared.operators.rows.kinds import ATTENTION, BAG_BACKWARD
from torchrepro.shared.operators.traits import Rerouted, Traits

_READS_ITS_FORWARD = """_{flash,efficient,cudnn}_attention_backward _ctc_loss_backward
    {mkldnn_rnn_layer,_cudnn_rnn,_thnn_fused_gru_cell}_backward _thnn_fused_lstm_cell_backward_impl
    {max_pool{2,3}d_with_indices,{adaptive,fractional}_max_pool{2,3}d,max_pool2d}_backward
    cudnn_{batch_norm,grid_sampler,affine_grid_generator}_backward"""
_MATRICES = """linalg_{cond,det,slogdet,eig{,vals}{,h},householder_product,lstsq,lu,pinv,polar,qr}
    linalg_{{inv,solve,lu_factor,ldl_factor}{,_ex},{lu,ldl}_solve,solve_triangular,svd,svdvals}
    linalg_{matrix_{exp,power,rank,sqrth},tensor{inv,solve},vander} lu_{solve,unpack} torch::lu
    triangular_solve svd {,p}inverse {,s}logdet geqrf ormqr matrix_exp"""
# Repeating their values would repeat an index, or undo an order, and so leave the result open.
_ORDERED = """index_{copy,put} put scatter max_unpool{2,3}d torch::max_unpool1d searchsorted
    bucketize histogram{,dd} gradient embedding_bag ctc_loss multilabel_margin_loss cov istft"""
_JOINS_ROWS = """index{,_add,_copy,_fill,_put,_reduce,_select} scatter{,_add,_reduce} gather
    {masked,select,slice,diagonal}_scatter take{,_along_dim} torch::{__{get,set}item__,unique}
    {,linalg_}cross unique_consecutive"""
_TAKES_OUT = """mm bmm mv dot addmm addmv addr baddbmm addbmm matmul linear sum mean amax var max
    logsumexp linalg_vector_norm {,log_}softmax cumsum cummax logcumsumexp gather index_{select,add}
    scatter_add"""
_NOT_FUZZED = """view{,_as,_copy,_as_complex} contiguous grid_sampler{,_2d,_3d} to_sparse chalf
    unsafe_{split,chunk} torch::{pca,svd}_lowrank data detach {requires,retain}_grad is_nonzero
    is_{complex,conj,neg,signed,floating_point,inference,leaf,coalesced,distributed} retains_grad
    sparse_{dim,mask,resize,resize_and_clear} resize_as_sparse"""
_VALUES_ONLY = "linalg_{svdvals,eigvals{,h},cond,matrix_{norm,rank}} nuclear_norm max_pool1d"

_ALIASES = {
    "div": "torch::__{,i,r}truediv__",
    "floor_divide": "torch::__{,i,r}floordiv__",
    "remainder": "torch::__{,i,r}mod__",
    "median": "nanmedian",
    "adam": "_fused_adam{,w} torch::AdamW",
    "grid_sample": "grid_sampler{,_2d}",
    "multi_head_attention_forward": "_native_multi_head_attention",
}
_RUN_THE_KERNEL_OF = {
    "avg_pool2d": "avg_pool1d",
    "nll_loss": "torch::cross_entropy",
    "batch_norm": "instance_norm",
    "matmul": "linear",
    "triu": "tril",
}
_KIN = {
    "max_unpool": "max_unpool{2,3}d torch::max_unpool1d",
    "softmax": "{,log_,special_{,log_}}softmax torch::softmin",
    "conv": "conv{,_transpose}{1,2,3}d",
    "norm": "norm linalg_{,vector_,matrix_}norm torch::normalize dist pairwise_distance",
    "var": "{std,var}{,_mean}",
    "batch_norm": "{batch,instance}_norm",
    "layer_norm": "{layer,rms}_norm",
    "nll_loss": "nll_loss torch::cross_entropy",
    "matmul": "{,add}{mm,mv,bmm} baddbmm matmul linear torch::__rmatmul__ einsum tensordot inner",
    "fft": "fft_{,i}{,r,h}fft{,2,n} {,i}stft",
    "median": "{,nan}median",
    "triu": "tri{l,u} torch::lu linalg_lu lu_unpack",
    "pixel_shuffle": "pixel_{,un}shuffle",
    "i0": "i0 special_{i0,i1,modified_bessel_i{0,1}}",
    "bessel": "special_bessel_{j,y}{0,1}",
    "polynomial": """special_{{,shifted_}chebyshev_polynomial_{t,u,v,w},hermite_polynomial_{h,he}}
        special_{laguerre_polynomial_l,legendre_polynomial_p}""",
    "fused optimizer": "torch::{SGD,Adam,AdamW,Adagrad}",
    "rnn": "{lstm,gru,rnn_tanh,rnn_relu}{,_cell}",
}

ROWS = [
    ("log{,2,10,1p} {,r}sqrt pow reciprocal lgamma digamma xlogy", Traits(domain="positive")),
    ("asin acos atanh erfinv logit binary_cross_entropy{,_backward}", Traits(domain="unit")),
    ("div addcdiv remainder fmod floor_divide", Traits(domain="divisor")),
    (
        "torch::cross_entropy cross_entropy_loss binary_cross_entropy_with_logits",
        Traits(domain="probabilities"),
    ),
    (f"{_READS_ITS_FORWARD} {ATTENTION}_backward {BAG_BACKWARD}", Traits(needs="its forward pass")),
    (_MATRICES, Traits(needs="a matrix")),
    ("cholesky{,_inverse,_solve} linalg_cholesky{,_ex}", Traits(needs="a definite matrix")),
    (_ORDERED, Traits(needs="an order")),
    (_JOINS_ROWS, Traits(joins_rows=True)),
    (_TAKES_OUT, Traits(takes_out=True)),
    (_VALUES_ONLY, Traits(rerouted=Rerouted.WITHOUT_GRADIENT)),
    ("{,linalg_}norm", Traits(rerouted=Rerouted.AS_SPECTRAL_NORM)),
    ("bilinear pinverse linalg_{pinv,polar}", Traits(rerouted=Rerouted.UNDER_AUTOCAST)),
    ("{,cum}prod {,linalg_}det linalg_eig", Traits(rerouted=Rerouted.IN_GRADIENT)),
    ("{,nan}quantile", Traits(rerouted=Rerouted.ALWAYS)),
    ("masked_fill", Traits(rerouted=Rerouted.IN_VALUE_GRADIENT)),
    (_NOT_FUZZED, Traits(is_fuzzed=False)),
    *((names, Traits(alias_of=name)) for name, names in _ALIASES.items()),
    *((names, Traits(runs_kernel_of=name)) for name, names in _RUN_THE_KERNEL_OF.items()),
    *((names, Traits(kin=name)) for name, names in _KIN.items()),
]
