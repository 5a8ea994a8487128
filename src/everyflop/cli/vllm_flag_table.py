"""The flags of `vllm serve` that have no counterpart here, each under the reason that a user is given.

`name` is a switch. `name=` takes a value, and `name=*` several. A refused flag is accepted with
the values after its `=`, which leave the feature off; a refused switch is accepted as `--no-name`.
"""

from typing import NamedTuple


class Foreign(NamedTuple):
    """`values` is how many it takes: "0", "1", or "+" for one or more."""

    values: str
    reason: str
    refused: bool
    harmless: tuple[str, ...]


# These change no answer: they tune vLLM's internals or its logs, or concern video, which requests are refused for.
_IGNORED = {
    "this is always on": """
        enable-auto-tool-choice enable-reasoning enable-prompt-tokens-details enable-tokenizer-info-endpoint""",
    "prefill is always chunked, by --max-num-batched-tokens": """
        enable-chunked-prefill max-num-partial-prefills= max-long-partial-prefills= long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-num-scheduled-tokens=""",
    "code from a model repository is never run": "trust-remote-code code-revision= model-impl=",
    "it concerns video, or tunes how vLLM handles images": """
        media-io-kwargs= enable-mm-embeds mm-processor-cache-type= mm-processor-device=
        mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode= mm-encoder-attn-backend=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-hasher-algorithm=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap interleave-mm-strings skip-mm-profiling
        video-pruning-rate= video-pruning-method= mm-tensor-ipc= mm-tensor-refs-config= mm-ipc-gpu-memory-gb=
        mm-device-do-normalize disable-chunked-mm-input enable-tower-connector-lora trust-request-mm-kwargs
        encoder-cache-size= ec-manager-config= disable-mm-preprocessor-cache enable-multimodal-encoder-data-parallel
        enable-flash-late-interaction""",
    "the kernels and their graphs are chosen from the device": """
        compilation-config= optimization-level= performance-mode= attention-backend= attention-config= kernel-config=
        moe-backend= linear-backend= ir-op-priority= enable-flashinfer-autotune disable-cascade-attn monokernel
        cudagraph-capture-sizes=* cuda-graph-sizes=* max-cudagraph-capture-size= max-seq-len-to-capture= mamba-backend=
        mamba-prefill-backend= mamba-ssu-algorithm= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend=
        sparse-indexer-topk-backend= use-fp64-gumbel specialize-active-lora lora-split-k-reduction=
        allow-deprecated-quantization""",
    "recurrent state is kept in float32, and cached with prefixes": """
        mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode= mamba-cache-philox-rounds=
        enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint use-replayssm
        replayssm-buffer-len=""",
    "it tunes vLLM's own scheduler or cache": """
        scheduler-reserve-full-isl watermark= prefill-schedule-interval= disable-hybrid-kv-cache-manager
        prefix-caching-hash-algo= kv-sharing-fast-prefill enable-cumem-allocator enable-extensible-kv-cache
        prefix-cache-retention-interval= prefix-match-unit= swa-bounded-replay max-num-inflight-kv-loads=
        max-async-kv-loads-per-step= pp-microbatch-min-tokens= enable-prefill-hold prefill-hold-ttft-weight=
        prefill-hold-max-wait= cache-aware-admission-window= cache-aware-admission-threshold= async-scheduling-depth=
        num-scheduler-steps= use-v2-block-manager disable-async-output-proc additional-config=""",
    "preempted requests are recomputed": "swap-space= preemption-mode=",
    "the index says which weights are read, a tensor at a time": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns=* use-tqdm-on-load pt-load-map-location= enable-ep-weight-filter
        max-parallel-loading-workers= release-weight-page-cache shuffle-safetensors-files""",
    "every loaded adapter stays in host memory": "max-cpu-loras=",
    "structured output uses llguidance": "guided-decoding-backend=",
    "the template shows which form it reads": "chat-template-content-format=",
    "ranks split each layer one way, and sum through NCCL": """
        disable-custom-all-reduce all2all-backend= all2all-timeout-seconds= enable-dbo ubatch-size= dbo-schedule=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= enable-eplb eplb-config= expert-placement-strategy=
        decode-context-parallel-size= dcp-comm-backend= dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        dcp-q-replicate fully-sharded-loras enable-hc-sp enable-batch-sharded-sampling enable-shm-tensor-arena""",
    "local processes start by themselves, and machines join through torchrun": """
        distributed-executor-backend= master-addr= master-port= distributed-timeout-seconds= ray-workers-use-nsight
        cpu-distributed-timeout-seconds= api-server-count= renderer-num-workers= disable-frontend-multiprocessing
        data-parallel-address= data-parallel-rpc-port= data-parallel-backend= data-parallel-supervisor-port=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=
        disable-nccl-for-dp-synchronization dp-sync-interval= data-parallel-coordinator-startup-timeout-seconds=
        watchdog-config= endpoint-plugin-stop-timeout=""",
    "to bind processes to memory nodes, start the server under numactl": """
        numa-bind numa-bind-nodes=* numa-bind-cpus=*""",
    "it only matters with a feature that is refused": """
        offload-backend= cpu-offload-params=* offload-num-in-group= offload-prefetch-step= offload-params=*
        elastic-ep-max-dp-size= fault-tolerance-config= max-lora-cls-labels= cohere-is-reasoning-model
        cohere-format=""",
    "sleep frees the weights and the KV cache, and an update has every weight": """
        sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=* enable-nccl-comm-suspend""",
    "/inference/v1/generate and the /render routes are always on": "enable-scale-out",
    "the log has one form, and no line for each request or answer": """
        uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= log-config-file= max-log-len=
        logging-config= log-level= enable-log-outputs enable-log-deltas log-error-stack aggregate-engine-logging
        enable-logging-iteration-details jit-monitor-verbose jit-monitor-mode= fail-on-environ-validation""",
    "the set of metrics and spans is fixed": """
        show-hidden-metrics-for-version= collect-detailed-traces=* kv-cache-metrics kv-cache-metrics-sample=
        cudagraph-metrics enable-layerwise-nvtx-tracing enable-mfu-metrics custom-histogram-buckets=""",
    "it tunes vLLM's own HTTP server": """
        disable-fastapi-docs enable-offline-docs h11-max-incomplete-event-size= h11-max-header-count=""",
}

_REFUSED = {
    "no plugin's code is run": """
        middleware= tool-parser-plugin= reasoning-parser-plugin= io-processor-plugin= logits-processors=*
        worker-cls=auto worker-extension-cls= scheduler-cls= model-class-overrides={} tool-server=""",
    "only models that generate text or pool it are served": """
        mm-encoder-only default-mm-loras=
        diffusion-config= engram-config=""",
    "--cpu-offload-gb says how much to keep in host memory": "offload-group-size=0",
    "a rollout reports its tokens and logprobs, and is not replayed": """
        enable-return-routed-experts enable-trace-replay aux-output-config= tokens-only""",
    "only --kv-transfer-config and --kv-offload-gb move caches": """
        ec-transfer-config= ec-events-config= kv-offloading-backend=native""",
    "machines join through torchrun, as docs/parallel.md shows": """
        nnodes=1 node-rank=0 headless headless-client-handshake-address=""",
    "replicas run on this machine; for several, start a server on each, as docs/fleet.md shows": """
        data-parallel-rank= data-parallel-start-rank=0 data-parallel-size-local= data-parallel-hybrid-lb
        data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep enable-fault-tolerance""",
    "a prompt is not split among GPUs; use --tensor-parallel-size": "prefill-context-parallel-size=1",
    "set CUDA_VISIBLE_DEVICES": "device-ids=",
    "limit sequences with --max-num-seqs and --max-queue": """
        max-num-active-seqs= max-num-queued-reqs= max-num-queued-tokens=""",
    "the model computes as its files say; --hf-overrides changes its config": """
        hf-config-path= quantization-config= disable-sliding-window override-attention-dtype= calculate-kv-scales
        kv-cache-dtype-skip-layers=* masked-token-ids=*""",
    "an adapter is applied whole, in the model's type, from PEFT's layout": """
        lora-dtype=auto lora-target-modules=* enable-mixed-moe-lora-format enable-moe-shared-loras max-expert-lora-rank=
        enable-lora-embedding-modules""",
    "the chat template and the request decide this": """
        response-role=assistant anthropic-disabled-thinking-effort=auto""",
    "answers have no such field": """
        fingerprint-mode=none fingerprint-value= per-request-spec-decode-metrics=none""",
    "the server speaks HTTP on a TCP port": "grpc grpc-port= uds=",
    "a stream holds nothing but its events": "sse-keep-alive-interval=0",
    "there is no /load route; /metrics counts the open requests": "enable-server-load-tracking",
    "pages of --allowed-origins may send any header, with GET or POST, and no cookie": """
        allow-credentials allowed-methods=["*"] allowed-headers=["*"]""",
    "each start reads the model's own files": "model-share-config= checkpoint-prepare-on-startup",
}


def _entries(groups: dict[str, str], refused: bool) -> dict[str, Foreign]:
    entries = {}
    for reason, words in groups.items():
        for name, equals, values in (word.partition("=") for word in words.split()):
            count = "+" if values == "*" else "1" if equals else "0"
            entries[f"--{name}"] = Foreign(count, reason, refused, () if values == "*" else tuple(values.split("|")))
    return entries


FOREIGN_FLAGS = _entries(_IGNORED, refused=False) | _entries(_REFUSED, refused=True)

# Other spellings of a flag, or of one key of a JSON flag.
ALIASES = {
    "--override-pooler-config": "--pooler-config",
    "-h": "--help",
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-O": "--optimization-level",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-dc": "--diffusion-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--rope-theta": "--hf-overrides.rope_theta",
}

# Keys of our JSON flags that only tune vLLM's internals.
IGNORED_KEYS = {
    "--speculative-config": (
        *("attention_backend", "moe_backend", "enforce_eager", "draft_tensor_parallel_size", "max_model_len"),
        *("disable_padded_drafter_batch", "use_local_argmax_reduction", "draft_load_config", "code_revision"),
        "draft_sample_method",
    ),
    "--profiler-config": ("ignore_frontend", "torch_profiler_dump_cuda_time_total"),
    "--structured-outputs-config": ("backend", "disable_fallback", "disable_any_whitespace"),
}

# vLLM's values that name what we know by another name. None leaves it to the checkpoint.
VALUE_ALIASES: dict[str, dict[str, str | None]] = {
    "--quantization": {"auto_awq": "awq", "auto_gptq": "gptq", "gpt_oss_mxfp4": "mxfp4", "moe_wna16": None},
    "--max-model-len": {"-1": None, "auto": None},
}
