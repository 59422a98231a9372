"""What each operator is: its kind and its family."""

from torchrepro.shared.operators.traits import Family, Kind, Traits

UPSAMPLE = """upsample_{{linear1,bilinear2,bicubic2,trilinear3}d,nearest{1,2,3}d}{,_backward}
    _upsample_{nearest_exact{1,2,3}d,{bilinear,bicubic,lanczos}2d_aa}{,_backward}"""
GRID_SAMPLE = """grid_sampler_{2,3}d{,_backward} cudnn_grid_sampler{,_backward}
    _grid_sampler_2d_cpu_fallback{,_backward}"""
POOL = """{avg,adaptive_max,fractional_max,_adaptive_avg}_pool{2,3}d{,_backward}
    max_pool{2,3}d_with_indices{,_backward} adaptive_avg_pool3d_backward max_pool2d_backward"""
CONVOLUTION = "_convolution convolution{,_backward} conv{,_transpose}{1,2,3}d"
PAD = "{reflection,replication}_pad{1,2,3}d"
ATTENTION = "_scaled_dot_product_{{flash,efficient,cudnn}_attention,flash_attention_for_cpu}"
INNER_ATTENTION = """_{flash,efficient,cudnn}_attention_{forward,backward}
    _scaled_dot_product_fused_attention_overrideable{,_backward}
    _flash_attention_forward_no_dropout_inplace"""
BATCH_NORM = """{native,cudnn}_batch_norm _native_batch_norm_legit{,_functional,_no_training}
    _batch_norm_{with_update{,_functional},no_update}"""
NORM = f"""{BATCH_NORM} {{native_,cudnn_,}}batch_norm_backward _fused_rms_norm{{,_backward}}
    native_{{layer,group}}_norm{{,_backward}} _weight_norm_interface{{,_backward}}"""
RNN = "{mkldnn_rnn_layer,_cudnn_rnn}{,_backward}"
CELL = "_thnn_fused_{gru_cell{,_backward},lstm_cell{,_backward_impl}}"
BAG_BACKWARD = "_embedding_bag_{,dense_,per_sample_weights_}backward"
OPTIMIZER = "_fused_{adam,adamw,sgd,adagrad}"
EMPTY = "empty{,_like,_strided,_permuted} new_empty{,_strided}"

_VIEW = """_unsafe_view _reshape_alias unsafe_{split,split_with_sizes,chunk} lift{,_fresh} detach
    alias resize{,_as} set {,un}squeeze t transpose as_strided record_stream _has_same_storage_numel
    is_{same_size,pinned,set_to,contiguous,coalesced} _nnz {sparse,dense}_dim _dim{I,V}
    _coalesced _sparse_coo_tensor_with_dims_and_tensors
    {,sym_}{size,stride,numel,storage_offset} dim
    _{add,remove}_batch_dim"""
_CONSTANT = f"""{EMPTY} {{zeros,ones,full}}{{,_like}} new_{{zeros,ones,full}} eye scalar_tensor
    _efficientzerotensor _new_zeros_with_same_feature_meta"""
_MOVE = """clone cat stack repeat flip roll rot90 index _unsafe_index index_{select,fill,copy}
    gather take embedding masked_{select,fill,scatter} fill zero where tril triu diag{,_embed}
    {diagonal,select,slice}_{backward,scatter} constant_pad_nd im2col pixel_{,un}shuffle
    channel_shuffle {reflection,replication}_pad{1,2,3}d upsample_nearest{1,2,3}d
    _upsample_nearest_exact{1,2,3}d max_unpool{2,3}d neg relu softshrink_backward
    {threshold,hardtanh,hardshrink}{,_backward} clamp{,_min,_max} maximum minimum
    {,f,a,arg,cum}{max,min} aminmax topk sort kthvalue {,nan}median mode nan_to_num copysign complex
    max_pool{2,3}d_with_indices adaptive_max_pool{2,3}d {,_}conj_physical lift_fresh_copy
    _pin_memory _pack_padded_sequence floor ceil trunc sign heaviside eq ne gt ge lt le isnan isinf
    signbit any all nonzero equal _local_scalar_dense _unique2 unique_{dim,consecutive} bucketize
    searchsorted"""
_BASIC = """add sub rsub mul div addcmul addcdiv lerp reciprocal sqrt abs sgn round frac remainder
    fmod floor_divide leaky_relu{,_backward} native_dropout_backward"""
_FUNCTION = """exp exp2 expm1 log log2 log10 log1p pow rsqrt {,a}{sin,cos,tan}{,h} atan2 sigmoid
    silu erf erfc erfinv hypot xlogy"""
_PRODUCT = """mm bmm addmm baddbmm addbmm mv addmv dot vdot addr sum nansum mean cumsum trace
    _softmax _safe_softmax index_add index_put _index_put_impl scatter scatter_add put
    embedding_dense_backward nll_loss{,2d}_{forward,backward} linalg_vector_norm norm"""

ROWS = [
    (_VIEW, Traits(Kind.VIEW)),
    (_CONSTANT, Traits(Kind.CONSTANT)),
    ("rand{,n,int}{,_like} randperm native_dropout", Traits(Kind.RANDOM)),
    ("_to_copy copy", Traits(Kind.CAST)),
    (_MOVE, Traits(Kind.MOVE)),
    (_BASIC, Traits(Kind.BASIC)),
    (_FUNCTION, Traits(Kind.FUNCTION)),
    (_PRODUCT, Traits(Kind.PRODUCT)),
    ("mm bmm addmm baddbmm addbmm", Traits(family=Family.MATRIX)),
    (CONVOLUTION, Traits(family=Family.CONVOLUTION)),
    (
        f"""{ATTENTION}{{,_backward}} {INNER_ATTENTION} scaled_dot_product_attention
        _scaled_dot_product_attention_math _native_multi_head_attention
        torch::multi_head_attention_forward""",
        Traits(family=Family.ATTENTION),
    ),
    (f"{RNN} {CELL} {{lstm,gru,rnn_tanh,rnn_relu}}{{,_cell}}", Traits(family=Family.RECURRENT)),
    ("stack", Traits(may_end_an_rnn=True)),
    (
        f"{NORM} {{batch,instance,group,layer,rms,_weight}}_norm",
        Traits(family=Family.NORM, has_input_dtype=True),
    ),
    (
        "{_,_log_,_safe_,_masked_,,log_}softmax _{,log_}softmax_backward_data",
        Traits(family=Family.SOFTMAX),
    ),
    ("cum{sum,prod,max,min} {,_}logcumsumexp", Traits(family=Family.SCAN)),
    (
        f"""{POOL} max_pool{{1,2,3}}d max_pool1d_with_indices {{avg,adaptive_max}}_pool1d
        adaptive_avg_pool{{1,2,3}}d torch::lp_pool{{1,2,3}}d
        torch::adaptive_max_pool{{1,2,3}}d_with_indices""",
        Traits(family=Family.POOLING),
    ),
    ("max_unpool{2,3}d torch::max_unpool1d", Traits(family=Family.UNPOOLING)),
    (
        f"{UPSAMPLE} {GRID_SAMPLE} grid_sampler torch::{{interpolate,grid_sample}}",
        Traits(family=Family.RESAMPLING),
    ),
    (
        f"embedding{{,_bag,_dense_backward}} _embedding_bag{{,_forward_only}} {BAG_BACKWARD}",
        Traits(family=Family.EMBEDDING),
    ),
    ("{,_,_cudnn_}ctc_loss _ctc_loss_backward", Traits(family=Family.CTC)),
    ("torch::__{get,set}item__", Traits(family=Family.INDEXING)),
    (f"{OPTIMIZER} torch::{{SGD,Adam,AdamW,Adagrad}}", Traits(family=Family.OPTIMIZER)),
    (
        "clone _to_copy copy fill zero zeros_like ones_like masked_fill",
        Traits(is_pointwise=True),
    ),
    (
        f"""{ATTENTION}{{,_backward}} {INNER_ATTENTION} {RNN} {CELL} {NORM} {OPTIMIZER}
        _native_multi_head_attention _transformer_encoder_layer_fwd _cudnn_ctc_loss
        cudnn_{{grid_sampler,affine_grid_generator}}{{,_backward}}""",
        Traits(is_fused=True),
    ),
    (
        f"""_scaled_dot_product_{{flash,efficient,cudnn}}_attention{{,_backward}} {CELL}
        cudnn_{{batch_norm,grid_sampler,affine_grid_generator}}{{,_backward}} _cudnn_ctc_loss
        _cudnn_rnn{{,_backward}} cudnn_convolution{{,_transpose,_relu,_add_relu}} _scaled_mm""",
        Traits(is_gpu_only=True),
    ),
    (
        "{,alpha_,feature_,feature_alpha_}dropout torch::dropout{1,2,3}d",
        Traits(dropout=(1, "p")),
    ),
    ("scaled_dot_product_attention", Traits(dropout=(4, "dropout_p"))),
    ("torch::multi_head_attention_forward", Traits(dropout=(10, "dropout_p"))),
    ("bernoulli native_dropout", Traits(draws_mask=True)),
    (
        """rand{,n,int}_like is_{floating_point,complex}
        torch::{__len__,__hash__,element_size,ndimension,nelement,get_device,register_hook}""",
        Traits(reads_only_shape=True),
    ),
]
