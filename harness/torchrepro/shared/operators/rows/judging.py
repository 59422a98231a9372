"""What the judge must know: what a call owes, what is left open, and how its kernels round."""

from torchrepro.shared.operators.rows.kinds import (
    ATTENTION,
    BAG_BACKWARD,
    CELL,
    CONVOLUTION,
    EMPTY,
    GRID_SAMPLE,
    INNER_ATTENTION,
    OPTIMIZER,
    PAD,
    POOL,
    RNN,
    UPSAMPLE,
)
from torchrepro.shared.operators.traits import Noise, Traits

_NO_VALUES = """_assert_{async,scalar,tensor_metadata} _functional_assert_{async,scalar}
    _use_cudnn_{ctc_loss,rnn_flatten_weight} _fused_sdp_choice _linalg_check_errors _pin_memory
    _cudnn_{rnn_flatten_weight,init_dropout_state} _efficientzerotensor
    _empty_{,per_channel_}affine_quantized empty_quantized q_per_channel_{scales,zero_points}
    int_repr _make_per_{tensor,channel}_quantized_tensor _nested_tensor_from_mask_left_aligned
    _nested_tensor_{size,strides,storage_offsets} _choose_qparams_per_tensor
    quantized::{linear,conv{,_transpose}{1,2,3}d}_{prepack,unpack}
    quantized::linear_{prepack,unpack}_fp16"""
_ONE_RESULT = """{_,_cudnn_}ctc_loss _embedding_bag{,_forward_only} log_sigmoid_forward
    multilabel_margin_loss_forward _linalg_{det,solve_ex} linalg_lstsq _fused_rms_norm
    _thnn_fused_gru_cell _batch_norm_no_update _native_batch_norm_legit_no_training"""
_KINKS = """round floor ceil trunc frac sign sgn signbit nonzero histc bucketize searchsorted
    threshold hardshrink {threshold,hard{tanh,swish,sigmoid,shrink},softshrink}_backward
    {leaky_relu,_prelu_kernel,prelu,rrelu_with_noise}_backward
    fake_quantize_per_{tensor,channel}_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams"""
# These assume a symmetric matrix, normalised probabilities or a fixed phase, skip or
# rescale rows, pass a gradient straight through, move a value by its last place, or draw.
_NOT_THE_DERIVATIVE = """cholesky{,_inverse,_solve} linalg_cholesky{,_ex} linalg_eig{,vals}{,h}
    {,linalg_}svd linalg_{svdvals,pinv,matrix_sqrth} pinverse embedding{,_bag} ctc_loss detach data
    fake_quantize_per_{tensor,channel}_affine nextafter normal poisson binomial _standard_gamma
    _sample_dirichlet
    torch::{{pca,svd}_lowrank,lobpcg,gumbel_softmax}"""
_SCATTERS = """{reflection,replication}_pad{1,2,3}d_backward unfold_backward col2im
    upsample_{{linear1,bilinear2,bicubic2,trilinear3}d,nearest{1,2,3}d}_backward
    _upsample_{nearest_exact{1,2,3}d,{bilinear,bicubic,lanczos}2d_aa}_backward
    {avg,adaptive_max,fractional_max,_adaptive_avg}_pool{2,3}d_backward adaptive_avg_pool3d_backward
    max_pool{2,3}d_with_indices_backward {grid_sampler_{2,3}d,cudnn_grid_sampler}_backward
    embedding_dense_backward scatter{,_add,_reduce} index_{add,put,reduce} _index_put_impl
    _unsafe_{index_put,masked_index_put_accumulate}"""
_FACTORISES = """_linalg_{det,eigh,eigvals,slogdet,solve_ex,svd} linalg_{eig,eigvals,lstsq,pinv,qr}
    linalg_{{cholesky,inv,ldl_factor,lu_factor}_ex,lu,{lu,ldl}_solve,solve_triangular}
    linalg_{householder_product,matrix_exp,matrix_sqrth,polar}"""
_MULTIPLIES = """_trilinear _euclidean_dist _cdist_forward _addmm_activation conv_tbc ormqr geqrf
    {,cudnn_}affine_grid_generator{,_backward} cholesky{,_inverse,_solve} triangular_solve
    _{transformer_encoder_layer_fwd,native_multi_head_attention,compute_linear_combination}
    _grouped_mm"""
_LINEAR = """mm bmm addmm baddbmm addbmm mv addmv dot vdot sum nansum mean cumsum trace
    convolution{,_backward} index_{add,put} _index_put_impl scatter_add embedding_dense_backward
    _embedding_bag{,_forward_only,_backward,_dense_backward} nll_loss{,2d}_forward
    {,_adaptive_}avg_pool{2,3}d native_{batch,layer,group}_norm_backward"""
_ALSO_SPARSE = """add sub mul div neg abs pow sqrt sign relu sin tanh log1p expm1 mm bmm addmm mv
    addmv sum cat index_select zeros_like threshold_backward asin asinh atan atanh sinh tan erf
    erfinv ceil floor round trunc frac sgn deg2rad rad2deg narrow_copy stack any floor_divide"""

PYTHON_KERNELS = ("bmm", "_foreach_mm", "linalg_polar", "linalg_polar.out")
"""torch itself sends some CUDA calls of these overloads to kernels that it wrote in Python."""

ROWS = [
    # What a call owes
    (_NO_VALUES, Traits(has_values=False)),
    (EMPTY, Traits(has_values=False, is_uninitialised=True)),
    ("_local_scalar_dense item", Traits(has_values=False, gives_number=True)),
    ("promote_types result_type can_cast", Traits(is_about_dtypes=True)),
    (f"{_ONE_RESULT} {ATTENTION}", Traits(defined_results=1)),
    ("_linalg_slogdet _thnn_fused_lstm_cell", Traits(defined_results=2)),
    (
        "cudnn_batch_norm _batch_norm_with_update _cudnn_rnn mkldnn_rnn_layer",
        Traits(defined_results=3),
    ),
    (
        "{native,cudnn}_batch_norm _native_batch_norm_legit{,_functional}",
        Traits(result_flags=(None, "training", "training")),
    ),
    ("nll_loss{,2d}_forward", Traits(result_flags=(None, "reduction"))),
    ("mkldnn_rnn_layer_backward", Traits(result_flags=(*[None] * 3, "has_biases", "has_biases"))),
    (
        "_unique{,2} unique_{dim,consecutive,dim_consecutive}",
        Traits(result_flags=(None, "return_inverse", "return_counts")),
    ),
    ("copy fill zero", Traits(overwrites=True)),
    (
        f"{OPTIMIZER} _amp_{{foreach_non_finite_check_and_unscale,update_scale}}",
        Traits(updates_its_state=True),
    ),
    ("{native,cudnn}_batch_norm batch_norm_update_stats", Traits(updates_statistics=True)),
    (
        "binary_cross_entropy_with_logits batch_norm_{elemt,backward_elemt}",
        Traits(has_input_dtype=True),
    ),
    ("nan_to_num", Traits(dtype_defaults=("posinf", "neginf"))),
    ("{,_fused_}rms_norm", Traits(dtype_defaults=("eps",))),
    ("linalg_lstsq", Traits(dtype_defaults=("rcond",))),
    ("linalg_pinv", Traits(dtype_defaults=("rtol",))),
    # What torch leaves open
    (
        "as_strided{,_copy,_scatter} _reshape_alias{,_copy} resize{,_as} set set_data",
        Traits(reads_layout=True),
    ),
    ("cumsum cumprod renorm", Traits(runs_in_place=True)),
    ("index_put _index_put_impl _unsafe_index_put", Traits(stores_by_index="values")),
    ("scatter", Traits(stores_by_index="src")),
    ("index_copy put", Traits(stores_by_index="source")),
    ("max_unpool{2,3}d", Traits(stores_by_index="self")),
    ("_{,scaled_}grouped_mm torch::grouped_mm", Traits(has_open_tail=True)),
    ("linalg_eig {,_}linalg_eigvals", Traits(has_open_order=True)),
    ("linalg_{lu,{lu,ldl}_factor{,_ex}} _lu_with_info torch::lu", Traits(has_pivots=True)),
    ("linalg_eig", Traits(symmetry="eig")),
    ("_linalg_eigh", Traits(symmetry="eigh")),
    ("linalg_qr", Traits(symmetry="qr")),
    ("_linalg_svd", Traits(symmetry="svd")),
    (
        "eq ne gt ge lt le floor_divide remainder fmod heaviside copysign",
        Traits(jumps_in=("self", "other")),
    ),
    (_KINKS, Traits(jumps_in=("self",))),
    ("grid_sampler_{2,3}d_backward", Traits(jumps_in=("grid",))),
    ("sort topk", Traits(picks="an order")),
    ("{,arg}{max,min}", Traits(picks="the first")),
    (
        "kthvalue {,nan}median cum{max,min} max_pool{2,3}d_with_indices adaptive_max_pool{2,3}d",
        Traits(picks="any"),
    ),
    ("{,nan}quantile", Traits(picks_unseen=True)),
    ("mode", Traits(picks="the commonest")),
    (
        "torch::interpolate upsample_bi{linear,cubic}2d _upsample_bi{linear,cubic}2d_aa",
        Traits(blends_pixels=True),
    ),
    ("histc", Traits(counts_bins=True)),
    # Its right values
    (f"{ATTENTION}{{,_backward}}", Traits(formula="attention")),
    ("_{c,p}dist_backward", Traits(formula="distances")),
    ("_embedding_bag_{,dense_}backward", Traits(formula="embeddings")),
    ("_grouped_mm", Traits(formula="groups")),
    ("_scaled_mm{,_v2} _scaled_grouped_mm _int_mm _weight_int8pack_mm", Traits(formula="products")),
    ("quantize_per_{tensor{,_dynamic},channel} dequantize", Traits(requantizes=True)),
    ("cudnn_batch_norm{,_backward}", Traits(formula="norms")),
    (OPTIMIZER, Traits(formula="optimizers")),
    ("_amp_{foreach_non_finite_check_and_unscale,update_scale}", Traits(formula="scaling")),
    (RNN, Traits(formula="recurrent")),
    (_ALSO_SPARSE, Traits(dense_form="the same")),
    (
        "_to_{dense,sparse{,_{b,c}s{r,c}}} _coalesce clone _to_copy",
        Traits(dense_form="itself"),
    ),
    # Given float64, cuDNN's attention returns garbage, and the others raise.
    (f"{INNER_ATTENTION} _cudnn_ctc_loss", Traits(has_float64_form=False)),
    (
        f"""{BAG_BACKWARD} {{_ctc_loss,log_sigmoid}}_backward {CELL}
        cudnn_{{grid_sampler,affine_grid_generator}}{{,_backward}}
        cudnn_convolution{{,_transpose,_relu,_add_relu}}""",
        Traits(is_bound_to_device=True),
    ),
    (_NOT_THE_DERIVATIVE, Traits(skips_gradcheck=True)),
    ("_upsample_{bilinear,bicubic,lanczos}2d_aa", Traits(is_separable=True)),
    ("{_,_log_,_safe_}softmax _{,log_}softmax_backward_data", Traits(split="slices")),
    ("mm addmm", Traits(split="factors")),
    ("{,_}convolution native_layer_norm", Traits(split="input")),
    (
        f"""{POOL} {UPSAMPLE} {GRID_SAMPLE} {PAD}{{,_backward}} {ATTENTION}{{,_backward}}
        max_unpool{{2,3}}d bmm baddbmm""",
        Traits(split="samples"),
    ),
    # Its rounding
    (f"{_MULTIPLIES} {_FACTORISES}", Traits(multiplies=True)),
    ("_trilinear affine_grid_generator linalg_polar", Traits(autocasts_inside=True)),
    (_LINEAR, Traits(is_linear=True)),
    (CONVOLUTION, Traits(noise=(Noise.CONVOLUTION,))),
    ("gelu{,_backward}", Traits(noise=(Noise.ERF_TAIL,))),
    (
        "_log_softmax_backward_data binary_cross_entropy_with_logits",
        Traits(noise=(Noise.FIRST_ARGUMENT,)),
    ),
    ("linspace logspace arange logit", Traits(noise=(Noise.NARROW_ENDS,))),
    (
        "{_,_log_,_safe_,_masked_}softmax _{,log_}softmax_backward_data",
        Traits(noise=(Noise.QUICK_EXP,)),
    ),
    (f"{_SCATTERS} {BAG_BACKWARD}", Traits(noise=(Noise.SCATTERED_SUM,))),
    ("native_layer_norm_backward _adaptive_avg_pool3d", Traits(noise=(Noise.NARROW_SUM,))),
    ("native_batch_norm_backward", Traits(noise=(Noise.CHANNEL_SUMS,))),
    ("native_{batch,layer,group}_norm _native_batch_norm_legit", Traits(noise=(Noise.CENTRING,))),
    ("grid_sampler_2d_backward", Traits(noise=(Noise.CUBIC_WEIGHTS,))),
    ("_softmax_backward_data", Traits(noise=(Noise.ROW_SUM,))),
    ("_safe_softmax _softmax_backward_data", Traits(noise=(Noise.ATTENTION_WEIGHTS,))),
    ("_safe_softmax", Traits(noise=(Noise.STORED_SUM,))),
    ("_linalg_{svd,eigh} linalg_pinv", Traits(noise=(Noise.ITERATION,))),
    (_FACTORISES, Traits(noise=(Noise.FACTORISATION,))),
    (
        "_log_softmax logsumexp {,_}logcumsumexp _linalg_slogdet binary_cross_entropy_with_logits",
        Traits(noise=(Noise.LOGARITHM_OF_A_SUM,)),
    ),
    ("_fft_{r2c,c2c,c2r}", Traits(noise=(Noise.SPECTRUM,))),
    ("_euclidean_dist", Traits(noise=(Noise.DIFFERENCE_OF_SQUARES,))),
    ("addcmul addcdiv lerp remainder fmod", Traits(noise=(Noise.INNER_PRODUCT,))),
    ("mul div", Traits(noise=(Noise.CROSS_TERMS,))),
    ("lerp", Traits(noise=(Noise.EITHER_END,))),
    ("remainder fmod", Traits(noise=(Noise.QUOTIENT,))),
    ("tanh sigmoid", Traits(noise=(Noise.GATE,))),
]
