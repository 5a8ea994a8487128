"""The arguments of vLLM's `LLM` that have no counterpart here. One that is in neither table is refused by name."""

from typing import Any

# These change no output: they tune vLLM's internals, its logging, or its reading of video.
IGNORED_ARGUMENTS = frozenset(
    """
    trust_remote_code code_revision model_impl served_model_name use_tqdm_on_load ignore_patterns
    disable_log_stats enable_log_requests disable_log_requests log_level logging_config
    swap_space enable_chunked_prefill long_prefill_token_threshold max_num_partial_prefills num_scheduler_steps
    compilation_config optimization_level performance_mode max_seq_len_to_capture cudagraph_capture_sizes
    max_cudagraph_capture_size attention_backend attention_config kernel_config moe_backend linear_backend
    enable_flashinfer_autotune guided_decoding_backend disable_cascade_attn disable_async_output_proc
    disable_custom_all_reduce distributed_executor_backend max_parallel_loading_workers all2all_backend
    prefix_caching_hash_algo disable_hybrid_kv_cache_manager enable_extensible_kv_cache use_v2_block_manager
    safetensors_load_strategy max_cpu_loras fully_sharded_loras renderer_num_workers
    skip_mm_profiling media_io_kwargs
    """.split()  # noqa: SIM905
)

# Scripts often spell out a default. Any other value of these is refused.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "lora_dtype": ("auto",),
    "data_parallel_size": (1,),
    "logits_processors": ([],),
    "offload_group_size": (0,),
    **dict.fromkeys(("offload_num_in_group", "offload_prefetch_step"), (1,)),
    "disable_sliding_window": (False,),
    **dict.fromkeys(("enable_return_routed_experts", "return_sampling_mask", "calculate_kv_scales"), (False,)),
}
