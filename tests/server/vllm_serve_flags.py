"""Every flag of vLLM 0.24.0's `vllm serve`, as its own parser lists them, by what everyflop does with it.

A word holds a flag's spellings. `=` ends one that takes a value, and `=*` one that takes several.
"""

# Each with a value that is not the default.
HONOURED = {
    "--cpu-offload-gb": "2",
    "--config": "{config}", "--model": "org/m", "--host": "::1", "--port": "81", "--api-key": "a b",
    "--lora-modules": "a=/x b=org/y", "--chat-template": "x.jinja", "--trust-request-chat-template": "",
    "--default-chat-template-kwargs": """'{"a": 1}'""", "--return-tokens-as-token-ids": "",
    "--tool-call-parser": "hermes", "--enable-force-include-usage": "", "--allowed-origins": """'["*"]'""",
    "--ssl-keyfile": "k", "--ssl-certfile": "other", "--ssl-ca-certs": "c", "--enable-ssl-refresh": "",
    "--ssl-cert-reqs": "2", "--ssl-ciphers": "HIGH", "--root-path": "/llm", "--enable-request-id-headers": "",
    "--tokenizer": "org/t", "--tokenizer-mode": "mistral", "--dtype": "half", "--seed": "0", "--revision": "v1",
    "--tokenizer-revision": "v1", "--max-model-len": "8k", "--quantization,-q": "fp8", "--enforce-eager": "",
    "--max-logprobs": "-1", "--skip-tokenizer-init": "", "--served-model-name": "a b", "--config-format": "mistral",
    "--hf-token": "t", "--hf-overrides": """'{"a": 1}'""", "--generation-config": "vllm",
    "--override-generation-config": """'{"top_k": 1}'""", "--load-format": "fastsafetensors", "--download-dir": "d",
    "--reasoning-parser": "qwen3", "--pipeline-parallel-size,-pp": "2", "--tensor-parallel-size,-tp": "2",
    "--data-parallel-size,-dp": "2", "--enable-expert-parallel,-ep": "", "--block-size": "256",
    "--gpu-memory-utilization": "0.5", "--kv-cache-dtype": "bfloat16", "--num-gpu-blocks-override": "9",
    "--no-enable-prefix-caching": "", "--kv-offloading-size": "2", "--enable-lora": "", "--max-loras": "2",
    "--max-lora-rank": "64", "--otlp-traces-endpoint": "grpc://127.0.0.1:1", "--max-num-batched-tokens": "2K",
    "--max-num-seqs": "2", "--scheduling-policy": "priority", "--async-scheduling": "", "--stream-interval": "4",
    "--speculative-config,-sc": """'{"method": "ngram"}'""", "--spec-method": "ngram", "--spec-model": "org/draft",
    "--kv-transfer-config": """'{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'""",
    "--spec-tokens": "3", "--kv-events-config": """'{"enable_kv_cache_events": true}'""",
    "--structured-outputs-config": """'{"disable_additional_properties": true}'""",
    "--profiler-config": """'{"profiler": "cuda"}'""", "--disable-log-stats": "", "--shutdown-timeout": "0",
    "--enable-log-requests": "",
    "--allowed-local-media-path": "d", "--allowed-media-domains": "a.test b.test", "--language-model-only": "",
    "--limit-mm-per-prompt": "image=2", "--mm-processor-kwargs": """'{"a": 1}'""", "--mm-processor-cache-gb": "0",
    "--runner": "pooling", "--convert": "embed", "--pooler-config": """'{"pooling_type": "CLS"}'""",
    "--exclude-tools-when-tool-choice-none": "", "--enable-prompt-embeds": "", "--kv-cache-memory-bytes": "1G",
    "--reasoning-config": """'{"reasoning_end_str": "Enough.</think>"}'""",
    "--logprobs-mode": "raw_logits", "--enable-sleep-mode": "", "--weight-transfer-config": "{}",
}  # fmt: skip
IGNORED = """
    --api-server-count,-asc= --chat-template-content-format= --enable-auto-tool-choice --log-config-file= --max-log-len=
    --enable-prompt-tokens-details --enable-tokenizer-info-endpoint --enable-log-outputs --enable-log-deltas
    --log-error-stack --data-parallel-supervisor-port= --dp-supervisor-probe-interval-s=
    --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold= --uvicorn-log-level=
    --disable-uvicorn-access-log --disable-access-log-for-endpoints= --disable-fastapi-docs
    --h11-max-incomplete-event-size= --h11-max-header-count= --enable-offline-docs --enable-flash-late-interaction
    --trust-remote-code --code-revision=
    --allow-deprecated-quantization --use-fp64-gumbel --disable-cascade-attn --enable-cumem-allocator --model-impl=
    --renderer-num-workers= --safetensors-load-strategy= --safetensors-prefetch-num-threads=
    --safetensors-prefetch-block-size= --model-loader-extra-config= --ignore-patterns=* --use-tqdm-on-load
    --pt-load-map-location= --attention-backend= --mamba-backend= --enable-mamba-cache-stochastic-rounding
    --mamba-cache-philox-rounds= --distributed-executor-backend= --master-addr= --master-port=
    --distributed-timeout-seconds= --cpu-distributed-timeout-seconds= --numa-bind --numa-bind-nodes=* --numa-bind-cpus=*
    --decode-context-parallel-size,-dcp= --dcp-comm-backend= --dcp-kv-cache-interleave-size=
    --cp-kv-cache-interleave-size= --data-parallel-address,-dpa= --data-parallel-rpc-port,-dpp=
    --data-parallel-backend,-dpb= --enable-ep-weight-filter --all2all-backend= --enable-dbo --ubatch-size=
    --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --disable-nccl-for-dp-synchronization --enable-eplb
    --eplb-config= --expert-placement-strategy= --max-parallel-loading-workers= --ray-workers-use-nsight
    --disable-custom-all-reduce --prefix-caching-hash-algo= --kv-sharing-fast-prefill --mamba-cache-dtype=
    --mamba-ssm-cache-dtype= --mamba-block-size= --mamba-cache-mode= --offload-backend= --cpu-offload-params=*
    --offload-num-in-group= --offload-prefetch-step= --offload-params=*
    --enable-mm-embeds --media-io-kwargs= --mm-processor-cache-type=
    --mm-shm-cache-max-object-size-mb= --mm-encoder-tp-mode= --mm-encoder-attn-backend= --mm-encoder-attn-dtype=
    --mm-encoder-fp8-scale-path= --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin=
    --interleave-mm-strings --skip-mm-profiling --video-pruning-rate= --mm-tensor-ipc= --enable-tower-connector-lora
    --max-cpu-loras= --fully-sharded-loras --specialize-active-lora --show-hidden-metrics-for-version=
    --collect-detailed-traces=* --kv-cache-metrics --kv-cache-metrics-sample= --cudagraph-metrics
    --enable-layerwise-nvtx-tracing --enable-mfu-metrics --enable-logging-iteration-details --jit-monitor-verbose
    --max-num-partial-prefills= --max-long-partial-prefills= --long-prefill-token-threshold= --enable-chunked-prefill
    --disable-chunked-mm-input --scheduler-reserve-full-isl --watermark= --prefill-schedule-interval=
    --disable-hybrid-kv-cache-manager --cudagraph-capture-sizes=* --max-cudagraph-capture-size= --ir-op-priority=
    --enable-flashinfer-autotune --moe-backend= --linear-backend= --compilation-config,-cc= --attention-config,-ac=
    --kernel-config= --additional-config= --optimization-level= --performance-mode= --aggregate-engine-logging
    --fail-on-environ-validation --gdn-prefill-backend=
"""
REFUSED = """
    --headless --grpc --response-role= --tool-parser-plugin= --tool-server=
    --enable-server-load-tracking --tokens-only --fingerprint-mode= --fingerprint-value= --uds= --allow-credentials
    --allowed-methods= --allowed-headers= --middleware= --hf-config-path= --quantization-config=
    --enable-return-routed-experts --disable-sliding-window
    --override-attention-dtype= --logits-processors=* --io-processor-plugin=
    --reasoning-parser-plugin= --nnodes,-n= --node-rank,-r= --device-ids= --prefill-context-parallel-size,-pcp=
    --data-parallel-rank,-dpn= --data-parallel-start-rank,-dpr= --data-parallel-size-local,-dpl=
    --data-parallel-hybrid-lb,-dph --data-parallel-external-lb,-dpe --data-parallel-multi-port-external-lb,-dpm
    --enable-elastic-ep --worker-cls= --worker-extension-cls= --calculate-kv-scales
    --kv-cache-dtype-skip-layers=* --kv-offloading-backend= --offload-group-size= --mm-encoder-only
    --lora-dtype= --lora-target-modules=* --default-mm-loras= --enable-mixed-moe-lora-format --scheduler-cls=
    --diffusion-config,-dc= --ec-transfer-config=
"""
