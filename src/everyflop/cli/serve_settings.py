"""From a command's parameters to the server's settings. One that is named like a field of a config reaches it."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any
from urllib.parse import urlsplit

from everyflop.cli.options import config_fields, json_object
from everyflop.core.config import DTYPE_NAMES, EngineConfig
from everyflop.core.errors import InputError
from everyflop.engine.client import ProcessConfig
from everyflop.frontend.config import FrontendConfig
from everyflop.server.kv_events_config import parse_kv_events_config
from everyflop.server.settings import MAX_REPLICAS, ROUTER_POLICIES, ServerSettings
from everyflop.server.tls import TlsConfig

_KEY_VARIABLES = ("EVERYFLOP_API_KEY", "VLLM_API_KEY")


def model_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ServerSettings` that a batch needs too."""
    if (flags.get("lora_modules") or flags.get("lora_dir")) and not flags.get("enable_lora"):
        raise InputError("--lora-modules and --lora-dir need --enable-lora.")
    if token := flags.get("hf_token"):
        # The engine's process downloads too.
        os.environ["HF_TOKEN"] = token
    return {
        "engine": _engine_config(flags),
        "frontend": _frontend_config(flags),
        "process": ProcessConfig(
            stall_timeout_s=flags.get("stall_timeout", ProcessConfig.stall_timeout_s),
            step_timeout_s=flags.get("step_timeout"),
            max_restarts=flags.get("max_restarts", 0),
            polling=flags.get("polling"),
        ),
        "served_model_names": tuple(flags.get("served_model_name") or ()),
        "lora_modules": tuple(map(_lora_module, flags.get("lora_modules") or ())),
    }


def server_settings(flags: Mapping[str, Any]) -> ServerSettings:
    """`flags` are all those of `everyflop serve`."""
    prefills = 0
    if flags["disaggregate"] is not None:
        prefills, flags = _disaggregated(flags)
    settings = ServerSettings(
        **model_settings(flags),
        host=flags["host"],
        port=flags["port"],
        api_keys=_api_keys(flags["api_key"]),
        allowed_origins=tuple(origin.rstrip("/") for origin in flags["allowed_origins"] or ()),
        allowed_hosts=tuple(_host_name(name) for given in flags["allowed_hosts"] or () for name in given.split(",")),
        tls=_tls_config(flags),
        root_path=_root_path(flags["root_path"] or ""),
        request_id_headers=flags["enable_request_id_headers"],
        otlp_traces_endpoint=flags["otlp_traces_endpoint"],
        lora_dir=flags["lora_dir"],
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1" and flags["data_parallel_size"] == 1,
        return_sampling_mask=flags["return_sampling_mask"],
        max_queue=flags["max_queue"],
        max_prompts=_max_prompts(),
        client_timeout_s=flags["client_timeout"],
        shutdown_timeout_s=flags["shutdown_timeout"],
        log_requests=flags["enable_log_requests"],
        log_stats=not flags["disable_log_stats"],
        kv_events=parse_kv_events_config(json_object("--kv-events-config", flags["kv_events_config"] or "{}")),
        data_parallel_size=flags["data_parallel_size"],
        prefill_replicas=prefills,
        router_policy=flags["router_policy"],
        router_metrics_port=flags["router_metrics_port"],
    )
    if settings.lora_dir is not None and not os.path.isdir(settings.lora_dir):
        raise InputError(f"--lora-dir {settings.lora_dir} is not a folder.")
    if (policy := settings.router_policy) not in ROUTER_POLICIES:
        raise InputError(f"--router-policy must be {' or '.join(ROUTER_POLICIES)}, not {policy!r:.80}.")
    _check_training(settings)
    return settings


def _check_training(settings: ServerSettings) -> None:
    engine, transfer = settings.engine, settings.engine.weight_transfer
    if engine.changes_weights and settings.data_parallel_size > 1:
        raise InputError(
            "--weight-transfer-config and --enable-sleep-mode cannot go with --data-parallel-size: an update would "
            "reach one replica. Use --tensor-parallel-size, or a server for each replica."
        )
    if settings.return_sampling_mask and engine.logprobs_mode != "processed_logprobs":
        raise InputError("--return-sampling-mask needs --logprobs-mode processed_logprobs.")
    if transfer and transfer.backend == "inproc":
        raise InputError("The backend inproc is for LLM. For a trainer on the server's card, use ipc.")
    if transfer and (transfer.folder or transfer.backend == "folder") and not os.path.isdir(transfer.folder or ""):
        raise InputError(f'--weight-transfer-config needs the "folder" of the checkpoints, not {transfer.folder!r}.')


def _disaggregated(flags: Mapping[str, Any]) -> tuple[int, Mapping[str, Any]]:
    """How many replicas prefill, and the flags of a fleet of them all. Each replica gets its role later."""
    given = flags["disaggregate"]
    match = re.fullmatch(r"([0-9]{1,3})\s*(?:p\s*:?|:)\s*([0-9]{1,3})d?", given.strip().lower())
    prefills, decodes = map(int, match.groups()) if match else (0, 0)
    if not (prefills and decodes and prefills + decodes <= MAX_REPLICAS):
        raise InputError(
            f"--disaggregate takes the counts of prefill and decode replicas, such as 1:3: at least one of each, and "
            f"{MAX_REPLICAS} in all at most; not {given!r:.80}."
        )
    if flags["data_parallel_size"] > 1:
        raise InputError("--disaggregate counts the replicas itself. Leave out --data-parallel-size.")
    shared = json_object("--kv-transfer-config", flags["kv_transfer_config"] or "{}")
    transfer = {"kv_connector": "NixlConnector"} | shared | {"kv_role": "kv_both"}
    return prefills, {**flags, "data_parallel_size": prefills + decodes, "kv_transfer_config": transfer}


def _engine_config(flags: Mapping[str, Any]) -> EngineConfig:
    given = config_fields(EngineConfig, flags)
    if "profiler_config" in flags and (folder := os.environ.get("VLLM_TORCH_PROFILER_DIR")):
        given.setdefault("profiler_config", {"torch_profiler_dir": folder})
    if total_gb := flags.get("kv_offloading_size"):
        given["kv_offload_gb"] = total_gb / max(1, flags["tensor_parallel_size"])
    if (cache_type := given.get("kv_cache_dtype")) in ("bfloat16", "float16"):
        # An unquantised cache has the model's type.
        if DTYPE_NAMES.get(given["dtype"]) not in ("auto", cache_type):
            raise InputError(f"--kv-cache-dtype {cache_type} needs the same --dtype, not {given['dtype']}.")
        given |= {"dtype": cache_type, "kv_cache_dtype": "auto"}
    return EngineConfig(**given)


def _frontend_config(flags: Mapping[str, Any]) -> FrontendConfig:
    given = {name: value for name, value in config_fields(FrontendConfig, flags).items() if value != ""}
    for name, value in json_object(
        "--structured-outputs-config", flags.get("structured_outputs_config") or "{}"
    ).items():
        if not isinstance(value, kind := {"reasoning_parser": str}.get(name, bool)) and value is not None:
            raise InputError(f"--structured-outputs-config.{name} is not supported, or is not a {kind.__name__}.")
        if value and name not in ("reasoning_parser", "disable_additional_properties"):
            raise InputError(f"--structured-outputs-config.{name} is not supported.")
        given = {name: value} | given if value else given
    return FrontendConfig(**given)


def _tls_config(flags: Mapping[str, Any]) -> TlsConfig | None:
    given = {field.name: flags[f"ssl_{field.name}"] for field in fields(TlsConfig) if flags.get(f"ssl_{field.name}")}
    if not given and not flags["enable_ssl_refresh"]:
        return None
    if "certfile" not in given:
        raise InputError("The --ssl-* flags need --ssl-certfile. Without it the server would speak plain HTTP.")
    config = TlsConfig(**given, refresh=flags["enable_ssl_refresh"])
    config.context()  # A wrong file is refused before the model loads.
    return config


def _root_path(given: str) -> str:
    if not re.fullmatch(r"[\w.~:@/-]*", given, re.ASCII) or "//" in given:
        raise InputError(f"--root-path must be a URL's path, such as /llm; not {given!r:.80}.")
    return f"/{given.strip('/')}".rstrip("/")


def _host_name(given: str) -> str:
    """A name is allowed on every port, so a pasted URL does too."""
    try:
        name = urlsplit(given.strip() if "//" in given else f"//{given.strip()}").hostname
    except ValueError:
        name = None
    if not name or ("*" in name and name != "*"):
        raise InputError(f"--allowed-hosts takes whole host names, or * for all; not {given!r:.80}.")
    return name


def _lora_module(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    module = json_object("--lora-modules", text) if text.startswith("{") else {"name": name, "path": path}
    if not all(isinstance(module.get(key), str) and module[key] for key in ("name", "path")):
        raise InputError(f"--lora-modules takes NAME=PATH, or JSON with a name and a path; not {text!r:.80}.")
    path = os.path.expanduser(module["path"])
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not os.path.exists(path)
    return module["name"], path if is_hub_id else os.path.abspath(path)


def _max_prompts() -> int:
    given = os.environ.get("VLLM_MAX_COMPLETION_PROMPTS", "").strip() or str(ServerSettings.max_prompts)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", given):
        raise InputError(f"VLLM_MAX_COMPLETION_PROMPTS must be a count of 1 or more, not {given!r}.")
    return int(given)


def _api_keys(given: list[str] | None) -> tuple[str, ...]:
    keys = given or [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)][:1]
    if not all(key.strip() for key in keys):
        raise InputError("--api-key is empty. Give a key, or leave the flag out to serve without one.")
    return tuple(key.strip() for key in keys)
