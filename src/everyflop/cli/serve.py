"""`everyflop serve`."""

import sys
from typing import Annotated, Any

import typer

from everyflop.cli.help import SectionedCommand
from everyflop.cli.serve_settings import server_settings
from everyflop.cli.vllm_flags import translate
from everyflop.core.config import DEFAULT_MODEL, EngineConfig
from everyflop.engine.client import ProcessConfig
from everyflop.frontend.config import FrontendConfig
from everyflop.server.settings import DEFAULT_RESTARTS, MAX_REPLICAS, ServerSettings

app = typer.Typer(add_completion=False)


class _VllmCommand(SectionedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        counts = {
            flag: "0" if getattr(param, "is_flag", False) else "+" if param.multiple else "1"
            for param in self.get_params(ctx)
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("--")
        }
        # Alone, vLLM's --hf-token asks for the stored token, which is used anyway.
        arguments, notes = translate(args, counts | {"--hf-token": "?"})
        for note in notes:
            print(note, file=sys.stderr)
        return super().parse_args(ctx, arguments)


def _http(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="HTTP", **options)


def _model(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Model")


def _engine(text: str, *flags: str, **options: Any) -> Any:
    """An option whose parameter is named like a field of EngineConfig, and so reaches the engine by itself."""
    return typer.Option(*flags, help=text, rich_help_panel="Engine", **options)


def _text(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Text")


def _images(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Images")


def _lora(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Adapters")


def _fleet(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Replicas", **options)


def _training(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Training loops")


def _limit(text: str, lowest: float) -> Any:
    return typer.Option(help=text, min=lowest, rich_help_panel="Limits")


@app.command(cls=_VllmCommand)
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id or a folder.")] = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = ServerSettings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = ServerSettings.port,
    config: Annotated[str | None, typer.Option(help="A YAML file of flags. The command line wins.")] = None,
    api_key: Annotated[list[str] | None, typer.Option(help="Keys that clients may use. Or EVERYFLOP_API_KEY.")] = None,
    served_model_name: Annotated[list[str] | None, typer.Option(help="Names for the model in the API.")] = None,
    enable_log_requests: Annotated[bool, typer.Option(help="Log each request's body, prompts included.")] = False,
    disable_log_stats: Annotated[bool, typer.Option(help="Leave out the line of rates.")] = False,
    polling: Annotated[
        bool | None, typer.Option(help="Poll briefly before sleeping, for a quicker first token.")
    ] = None,
    otlp_traces_endpoint: Annotated[str | None, typer.Option(help="A collector for each request's span.")] = None,
    allowed_origins: Annotated[list[str] | None, _http("Web origins that may call it, or *.")] = None,
    allowed_hosts: Annotated[list[str] | None, _http("Host names that a proxy sends to loopback, or *.")] = None,
    root_path: Annotated[str | None, _http("The path under which a proxy serves it.")] = None,
    ssl_certfile: Annotated[str | None, _http("A PEM certificate chain. Turns HTTPS on.")] = None,
    ssl_keyfile: Annotated[str | None, _http("Its key.")] = None,
    ssl_ca_certs: Annotated[str | None, _http("Authorities for clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[int, _http("A client's certificate: 0 none, 1 optional, 2 required.", min=0, max=2)] = 0,
    ssl_ciphers: Annotated[str | None, _http("OpenSSL's cipher list, for TLS 1.2.")] = None,
    enable_ssl_refresh: Annotated[bool, _http("Read those files again when they change.")] = False,
    enable_request_id_headers: Annotated[bool, _http("Give every answer an X-Request-Id.")] = False,
    revision: Annotated[str | None, _model("A branch, tag or commit on the Hub.")] = None,
    download_dir: Annotated[str | None, _model("For files from the Hub, in place of its cache.")] = None,
    hf_token: Annotated[str | None, _model("For the Hub. HF_TOKEN keeps it out of the process list.")] = None,
    dtype: Annotated[str, _model("auto, bfloat16, float16 or float32.")] = EngineConfig.dtype,
    load_format: Annotated[str, _model("auto, safetensors, mistral, or dummy.")] = EngineConfig.load_format,
    config_format: Annotated[str, _model("auto, hf, or mistral for params.json.")] = EngineConfig.config_format,
    tokenizer_mode: Annotated[str, _model("auto, hf, or mistral for tekken.json.")] = EngineConfig.tokenizer_mode,
    hf_overrides: Annotated[str | None, _model("Values that replace the config's, as a JSON object.")] = None,
    rope_scaling: Annotated[str | None, _model("The config's rope_scaling, as a JSON object.")] = None,
    runner: Annotated[str, _model("auto, generate, or pooling for embeddings and scores.")] = EngineConfig.runner,
    convert: Annotated[str, _model("auto, or embed to pool a model that generates.")] = EngineConfig.convert,
    task: Annotated[str, _model("The same in older words: generate, embed, score or classify.")] = EngineConfig.task,
    pooler_config: Annotated[str | None, _model("Replaces the checkpoint's pooling, in vLLM's JSON form.")] = None,
    tokenizer: Annotated[str | None, _text("A Hub id or a folder, in place of the model's tokenizer.")] = None,
    tokenizer_revision: Annotated[str | None, _text("The tokenizer's branch, tag or commit.")] = None,
    skip_tokenizer_init: Annotated[bool, _text("Take and give token ids only.")] = False,
    chat_template: Annotated[str | None, _text("A Jinja file, or the template itself.")] = None,
    trust_request_chat_template: Annotated[bool, _text("Let a request bring its own template.")] = False,
    tool_call_parser: Annotated[str | None, _text("vLLM's name for the format. Chosen if left out.")] = None,
    reasoning_parser: Annotated[str | None, _text("vLLM's name, or none. Chosen if left out.")] = None,
    generation_config: Annotated[str, _text("auto: the model's defaults. vllm: neutral ones. Or a folder.")] = "auto",
    override_generation_config: Annotated[str, _text("Sampling defaults, as a JSON object.")] = "{}",
    default_chat_template_kwargs: Annotated[str, _text("Variables for the template, as a JSON object.")] = "{}",
    reasoning_effort_map: Annotated[str, _text("Efforts, and those that the template gets in their place.")] = "{}",
    reasoning_config: Annotated[str, _text("Its reasoning_end_str is written when a thinking budget ends.")] = "{}",
    exclude_tools_when_tool_choice_none: Annotated[bool, _text("Hide the tools when none may be called.")] = False,
    tool_strict_level: Annotated[str, _text("auto; function holds every call's form; parameter, its schema.")] = "auto",
    enable_prompt_token_ids: Annotated[bool, _text("Let a chat's kv_transfer_params bring its token ids.")] = False,
    enable_prompt_embeds: Annotated[bool, _text("Take embeddings in place of tokens.")] = False,
    structured_outputs_config: Annotated[str | None, _text("In vLLM's JSON form.")] = None,
    stream_interval: Annotated[int, _text("The least tokens in a streamed chunk.")] = FrontendConfig.stream_interval,
    return_tokens_as_token_ids: Annotated[bool, _text("Write logprobs' tokens as token_id:N.")] = False,
    enable_force_include_usage: Annotated[bool, _text("Put usage in every stream.")] = False,
    enable_per_request_metrics: Annotated[bool, _text("Put timings in each answer.")] = False,
    language_model_only: Annotated[bool, _images("Load no vision tower, and refuse images.")] = False,
    encoder_cache_tokens: Annotated[int | None, _images("Embeddings kept, and the most that one image makes.")] = None,
    limit_mm_per_prompt: Annotated[str | None, _images('Images in a prompt, as {"image": 4}.')] = None,
    allowed_media_domains: Annotated[list[str] | None, _images("Fetch from these hosts only, public or not.")] = None,
    allowed_local_media_path: Annotated[str | None, _images("A folder that file:// URLs may read.")] = None,
    mm_processor_kwargs: Annotated[str | None, _images("Values that replace the image processor's, as JSON.")] = None,
    mm_processor_cache_gb: Annotated[float | None, _images("GiB of resized images to remember; 1 if unset.")] = None,
    max_logprobs: Annotated[int, _limit("Logprobs a position; -1 for all.", -1)] = FrontendConfig.max_logprobs,
    max_tokenize_tokens: Annotated[int, _limit("Tokens that are counted for a request.", -1)] = 0,
    max_queue: Annotated[int, _limit("Sequences that may wait before 429.", 0)] = ServerSettings.max_queue,
    client_timeout: Annotated[float, _limit("Seconds to wait for a client.", 0.1)] = ServerSettings.client_timeout_s,
    stall_timeout: Annotated[float, _limit("Seconds the engine may be silent.", 1)] = ProcessConfig.stall_timeout_s,
    step_timeout: Annotated[float | None, _limit("Seconds for one step: 20 on a GPU, 600 on a CPU.", 1)] = None,
    shutdown_timeout: Annotated[float, _limit("Seconds to drain on SIGTERM.", 0)] = ServerSettings.shutdown_timeout_s,
    max_restarts: Annotated[int, _limit("Engine restarts before giving up.", 0)] = DEFAULT_RESTARTS,
    data_parallel_size: Annotated[int, _fleet("Replicas behind vllm-router.", min=1, max=MAX_REPLICAS)] = 1,
    disaggregate: Annotated[str | None, _fleet("Prefill and decode replicas behind vllm-router, such as 1:3.")] = None,
    router_policy: Annotated[str, _fleet("kv_aware or round_robin.")] = ServerSettings.router_policy,
    router_metrics_port: Annotated[int | None, _fleet("For the router's own metrics.", min=0, max=65535)] = None,
    kv_events_config: Annotated[str, _fleet("Publish KV-cache events, in vLLM's JSON form.")] = "{}",
    quantization: Annotated[str | None, _engine("fp8 quantises the weights as they load.")] = None,
    kv_cache_dtype: Annotated[str, _engine("auto, fp8 (half the size) or nvfp4 (28%).")] = EngineConfig.kv_cache_dtype,
    lm_head_dtype: Annotated[str, _engine("auto, or fp8 to halve the output head.")] = EngineConfig.lm_head_dtype,
    device: Annotated[str, _engine("auto, cuda or cpu.")] = EngineConfig.device,
    max_model_len: Annotated[int | None, _engine("The context, in tokens.")] = None,
    max_num_seqs: Annotated[int | None, _engine("Sequences that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, _engine("Tokens in one step.")] = None,
    gpu_memory_utilization: Annotated[float, _engine("Share of the card.")] = EngineConfig.gpu_memory_utilization,
    block_size: Annotated[int | None, _engine("Tokens in a page of the KV cache.")] = None,
    num_gpu_blocks_override: Annotated[int | None, _engine("Pages in the KV cache.")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _engine("Bytes in the KV cache, on each GPU.")] = None,
    enable_prefix_caching: Annotated[bool, _engine("Reuse the pages of a repeated prefix.")] = True,
    async_scheduling: Annotated[bool | None, _engine("Plan a step while the last one runs.")] = None,
    enforce_eager: Annotated[bool, _engine("Do without CUDA graphs.")] = False,
    seed: Annotated[int | None, _engine("For requests that bring none.")] = None,
    deterministic: Annotated[bool, _engine("The same result whatever else is in the batch.")] = False,
    speculative_config: Annotated[str | None, _engine("Speculative decoding, in vLLM's JSON form.")] = None,
    profiler_config: Annotated[str | None, _engine("Turns /start_profile on, in vLLM's JSON form.")] = None,
    scheduling_policy: Annotated[str, _engine("fcfs, or priority.")] = EngineConfig.scheduling_policy,
    tensor_parallel_size: Annotated[int, _engine("GPUs that share each layer.")] = 1,
    pipeline_parallel_size: Annotated[int, _engine("GPUs, or groups of them, that each hold some layers.")] = 1,
    enable_expert_parallel: Annotated[bool, _engine("Give each GPU whole experts, not a slice of each.")] = False,
    cpu_offload_gb: Annotated[float, _engine("GiB of weights to keep in host memory.")] = 0,
    kv_offload_gb: Annotated[float, _engine("GiB of host memory for evicted prefix pages.")] = 0,
    kv_offloading_size: Annotated[float | None, _engine("The same, summed over tensor parallel GPUs.")] = None,
    kv_offload_dir: Annotated[str | None, _engine("A folder for the pages that leave host memory.")] = None,
    kv_offload_disk_gb: Annotated[float | None, _engine("GiB in that folder; 4 times the host's if unset.")] = None,
    kv_transfer_config: Annotated[str | None, _fleet("Be a prefill or decode server, in vLLM's JSON form.")] = None,
    weight_transfer_config: Annotated[str | None, _training("Let a trainer change the weights, as JSON.")] = None,
    enable_sleep_mode: Annotated[bool, _training("Let /sleep give the card's memory back.")] = False,
    logprobs_mode: Annotated[str, _training("raw_ or processed_, then logprobs or logits.")] = "raw_logprobs",
    return_sampling_mask: Annotated[bool, _training("List the tokens that each one was drawn from.")] = False,
    enable_lora: Annotated[bool, _lora("Make room for LoRA adapters.")] = False,
    lora_modules: Annotated[list[str] | None, _lora("Adapters to serve, each as NAME=FOLDER or NAME=HUB_ID.")] = None,
    lora_dir: Annotated[str | None, _lora("Let clients load adapters from this folder, and unload any.")] = None,
    max_loras: Annotated[int, _lora("Adapters in one batch.")] = EngineConfig.max_loras,
    max_lora_rank: Annotated[int, _lora("The largest rank.")] = EngineConfig.max_lora_rank,
    watermark_key: Annotated[str | None, _engine("Watermark sampled text.", envvar="EVERYFLOP_WATERMARK_KEY")] = None,
) -> None:
    """Serve a model to OpenAI and Anthropic clients. Takes the flags of `vllm serve`: see docs/flags.md."""
    settings = server_settings(context.params)
    from everyflop.server import run

    run.serve(settings)
