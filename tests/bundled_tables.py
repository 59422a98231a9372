"""What is known of the bundled GPU cases from outside this suite, and how to try them on a CPU."""

from dataclasses import dataclass

NATIVE = ("cuda-native",)
DEFAULT = ("cuda-cudnn-default",)
BENCHMARK = ("cuda-cudnn-benchmark",)
CUDNN = DEFAULT + BENCHMARK
ALL = NATIVE + CUDNN


@dataclass(frozen=True)
class Measured:
    """A failure that a stand-alone probe of the report gave. Its other modes passed."""

    case: str
    modes: tuple[str, ...]
    outcome: str
    cudnn: tuple[str, ...] = ("9.14", "9.19")
    variant: str = "reported"
    skips: tuple[str, ...] = ()
    """The modes that its case leaves out, since the fault comes and goes there."""


# On an H200 with torch 2.11.0+cu130. Probes measured these, not the cases, so they are no
# expectations. The probes of the reports that are absent here passed.
MEASURED = [
    Measured("lstm_long_sequence", CUDNN, "error"),
    Measured("rnn_transposed_state", CUDNN, "error"),
    Measured("lstm_eval_backward", CUDNN, "error"),
    Measured("rnn_double_backward", CUDNN, "error"),
    Measured("lstm_jacrev", CUDNN, "error"),
    Measured("grid_sample_large_batch", CUDNN, "error"),
    Measured("reflection_pad_large_batch", ALL, "error"),
    Measured("reflection_pad_large_batch", ALL, "error", variant="channels_65536"),
    Measured("batch_norm_misaligned_bias", CUDNN, "error"),
    Measured("max_pool_huge_dilation", ALL, "error"),
    Measured("attention_large_batch", CUDNN, "error", ("9.19",)),
    Measured("sdpa_misaligned_storage", ALL, "error"),
    Measured("sdpa_save_on_cpu", ALL, "error"),
    Measured("conv2d_depthwise_huge_image", NATIVE, "error"),
    Measured("conv2d_grouped_huge_output", ALL, "error"),
    Measured("conv_transpose2d_huge_stride", NATIVE, "error"),
    Measured("conv2d_huge_weight", BENCHMARK, "error"),
    Measured("sdpa_low_scores_masked", CUDNN, "wrong", ("9.19",)),
    Measured("sdpa_low_scores_one_query", CUDNN, "wrong"),
    Measured("sdpa_float32_mask", CUDNN, "wrong"),
    Measured("sdpa_stale_backward_plan", CUDNN, "wrong"),
    Measured("ctc_zero_infinity", CUDNN, "wrong"),
    Measured("ctc_empty_target", CUDNN, "wrong"),
    Measured("batch_norm_strided_statistics", CUDNN, "wrong"),
    Measured("avg_pool_channels_last_padding", ALL, "wrong"),
    Measured("conv_transpose2d_infinite_weight", DEFAULT, "wrong", skips=BENCHMARK),
    Measured("conv3d_large_bf16", DEFAULT, "wrong", ("9.14",)),
    Measured("sdpa_mask_past_4g", ALL, "wrong"),
    Measured("sdpa_mask_past_4g", NATIVE, "wrong", variant="cudnn"),
    Measured("conv3d_patch_embedding", NATIVE, "slow"),
    Measured("sdpa_changing_length", CUDNN, "slow"),
    # Its probe asked only that nothing be raised, and nothing is: the result is None.
    Measured("sdpa_empty_batch", CUDNN, "wrong", ("9.19",)),
]

PASSED = """
    grid_sample_large_image affine_grid_large_batch ctc_host_lengths ctc_256_labels
    ctc_float64_long_target adaptive_avg_pool_long_backward
    sdpa_one_query_backward sdpa_new_thread sdpa_huge_mask_backward conv1d_pointwise_large_batch
    conv2d_209_channels conv2d_permuted_backward conv2d_dilated_large_image
    conv_transpose2d_gradient_penalty conv3d_single_channel_volume conv2d_514_channels
    sdpa_partial_tile sdpa_causal_grouped_decode batch_norm_half_eval grid_sample_half
    lstm_strided_state_gradient conv1d_half_batch conv_transpose2d_half_sum
    conv_transpose_double_backward conv3d_autocast_slow conv3d_bf16_memory
    conv1d_depthwise_half_slow conv2d_deterministic_dilated_slow conv2d_wide_filter_slow
    conv2d_past_2g_slow
"""

# Arguments at which GPU-only variants are quick on a CPU. A new report needs none.
SMALL = {
    "adaptive_avg_pool_long_backward": {"channels": 4},
    "arange_past_4g": {"count": 4096},
    "attention_large_batch": {"batch": 64},
    "bmm_outer_product_past_2g": {"batch": 3, "size": 16},
    "cdist_backward_past_2g": {"batch": 2, "points": 6},
    "compile_channel_gain_grad_shape": {"rows": 64},
    "compile_foreach_add_flip": {"size": 16},
    "compile_index_put_then_flip": {"size": 16},
    "compile_modulated_layer_norms": {"tokens": 16, "width": 32},
    "compile_shift_rows_in_place": {"rows": 4},
    "compile_transpose_in_place": {"batch": 8},
    "conv1d_depthwise_half_slow": {"batch": 1, "length": 32},
    "conv1d_pointwise_large_batch": {"batch": 8},
    "conv2d_514_channels": {"size": 24},
    "conv2d_depthwise_huge_image": {"size": 80},
    "conv2d_deterministic_dilated_slow": {"batch": 2, "channels": 8},
    "conv2d_dilated_large_image": {"size": 32},
    "conv2d_grouped_huge_output": {"batch": 12, "width": 16},
    "conv2d_huge_weight": {"inputs": 64, "outputs": 256},
    "conv2d_past_2g_slow": {"batch": 2, "size": 9},
    "conv2d_permuted_backward": {"size": 32},
    "conv2d_wide_filter_slow": {"batch": 3, "size": 90},
    "conv3d_autocast_slow": {"size": 6},
    "conv3d_bf16_memory": {"depth": 4, "size": 6},
    "conv3d_large_bf16": {"depth": 7, "height": 10, "width": 8},
    "conv3d_patch_embedding": {"patches": 4, "width": 16},
    "conv3d_pointwise_2g_input": {"depth": 2, "height": 10},
    "conv3d_single_channel_volume": {"depth": 4, "height": 8, "width": 8},
    "conv_transpose2d_half_sum": {"batch": 2, "outputs": 1},
    "conv_transpose2d_huge_stride": {"height": 5},
    "cummax_past_2g": {"rows": 12},
    "eigh_complex_batch_repeated": {"batch": 4},
    "embedding_bag_max_int32_grad": {"rows": 5, "width": 64},
    "flex_floor_division_mask_grad": {"backward": False},
    "flex_learned_scalar_grad": {"backward": False},
    "grid_sample_large_batch": {"batch": 64},
    "grid_sample_large_image": {"size": 256},
    "interpolate_nearest_huge_output": {"batch": 2, "size": 12},
    "layer_norm_many_rows_two_axes": {"rows": 100},
    "layer_norm_past_4g": {"rows": 12, "width": 64},
    "lstm_long_sequence": {"steps": 16},
    "nll_loss2d_backward_past_2g": {"batch": 5, "classes": 16},
    "scaled_mm_result_scale": {"scale": 1.0},  # A CPU does not multiply by it.
    "sdpa_changing_length": {"longest": 32},
    "sdpa_huge_mask_backward": {"heads": 2, "length": 199},
    "sdpa_mask_past_4g": {"length": 256},
    "sdpa_one_query_backward": {"heads": 2, "keys": 512},
}
