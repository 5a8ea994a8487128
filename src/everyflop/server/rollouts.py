"""The routes by which a trainer pauses the engine, puts it to sleep and changes its weights. They are vLLM's."""

import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from everyflop.api.control import AsyncControl, reload_path
from everyflop.core.errors import InputError, ModelError, RequestError
from everyflop.core.weight_transfer import InitInfo, UpdateInfo
from everyflop.engine import control_commands as commands
from everyflop.server.body import decode_body
from everyflop.server.errors import ApiError
from everyflop.server.exchange import json_response
from everyflop.server.openapi import Route
from everyflop.server.service import SERVICE, Service
from everyflop.server.settings import ServerSettings

_Action = Callable[[web.Request, Any], Awaitable[dict[str, Any]]]
# Whether the routes exist, and the flags that make them.
_Gate = tuple[Callable[[ServerSettings], object], str]

_SLEEP: _Gate = (lambda settings: settings.engine.enable_sleep_mode), "--enable-sleep-mode"
_UPDATES: _Gate = (lambda settings: settings.engine.weight_transfer), "--weight-transfer-config"
_ANY: _Gate = (
    lambda settings: settings.dev_mode or _SLEEP[0](settings) or _UPDATES[0](settings),
    f"{_UPDATES[1]}, {_SLEEP[1]} or VLLM_SERVER_DEV_MODE=1",
)
_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_MAX_PATH_LENGTH = 4096

log = logging.getLogger("everyflop.server")
ROLLOUT_ROUTES: list[Route] = []


class InitRequest(Struct):
    init_info: InitInfo


class StartRequest(Struct):
    is_checkpoint_format: bool = True


class UpdateRequest(Struct):
    update_info: UpdateInfo


class FinishRequest(Struct):
    weight_version: str | None = None
    # Listed so that it is refused, not ignored.
    baseline: Any = None


class VersionRequest(Struct):
    new_version: str


class RpcRequest(Struct):
    """`method` is reload_weights, and `kwargs` may have `weights_path`."""

    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


def _route(line: str, summary: str, gate: _Gate, body_type: type | None = None) -> Callable[[_Action], _Action]:
    def register(action: _Action) -> _Action:
        async def handle(request: web.Request) -> web.Response:
            service = request.app[SERVICE]
            if not gate[0](service.settings):
                raise ApiError(404, f"{path} is off. Start the server with {gate[1]}.")
            service.check_available()
            body = body_type and await service.work_on_body(request, lambda data: _read(data, body_type))
            try:
                return json_response(await action(request, body))
            except (InputError, ModelError) as error:
                # A trainer that waits in NCCL never reads the answer. And TRL would repeat the call after a 500.
                log.error("%s failed. %s", path, error)
                raise ApiError(400, str(error), getattr(error, "field", None)) from error

        method, path = line.split()
        ROLLOUT_ROUTES.append(Route(method, path, summary, handle, body_type))
        return action

    return register


def _read(data: bytes, body_type: type) -> Any:
    return decode_body(data or b"{}", body_type)


def _control(request: web.Request) -> AsyncControl:
    return request.app[SERVICE].engine.control


def _confined(service: Service, path: str) -> str:
    """The real path. The refusal is the same whether or not something outside exists."""
    transfer = service.settings.engine.weight_transfer
    if transfer is None or transfer.folder is None:
        raise ApiError(403, 'Clients may name a checkpoint only if --weight-transfer-config has a "folder".')
    root = Path(os.path.realpath(os.path.expanduser(transfer.folder)))
    if "\0" not in path and len(path) <= _MAX_PATH_LENGTH:
        folder = Path(os.path.realpath(root / path))
        if folder.is_relative_to(root) and all(
            Path(os.path.realpath(os.path.join(parent, name))).is_relative_to(root)
            for parent, folders, files in os.walk(folder)
            for name in folders + files
        ):
            return str(folder)
    raise RequestError("The path, and what its links point to, must be inside the server's folder.", "path")


@_route("POST /pause", "Stop stepping. The query has mode (abort, wait or keep) and clear_cache.", _ANY)
async def _pause(request: web.Request, body: None) -> dict[str, Any]:
    if (clear_cache := _TRUTHS.get(request.query.get("clear_cache", "true").lower())) is None:
        raise RequestError("clear_cache must be true or false.", "clear_cache")
    await _control(request).pause(request.query.get("mode", "abort"), clear_cache)
    return {"status": "paused"}


@_route("POST /resume", "End a pause.", _ANY)
async def _resume(request: web.Request, body: None) -> dict[str, Any]:
    await _control(request).run(commands.Resume())
    return {"status": "resumed"}


@_route("GET /is_paused", "Whether the engine is paused.", _ANY)
async def _is_paused(request: web.Request, body: None) -> dict[str, Any]:
    return {"is_paused": _control(request).state.paused}


@_route("POST /sleep", "Give the card's memory back. The query has level (0, 1 or 2) and mode.", _SLEEP)
async def _sleep(request: web.Request, body: None) -> dict[str, Any]:
    level: Any = request.query.get("level", "1")
    level = int(level) if level in ("0", "1", "2") else level
    await _control(request).sleep(level, request.query.get("mode", "abort"))
    return {"status": "sleeping", "level": level}


@_route("POST /wake_up", "Take it again. The query may have tags: weights, kv_cache.", _SLEEP)
async def _wake_up(request: web.Request, body: None) -> dict[str, Any]:
    control, tags = _control(request), request.query.getall("tags", []) or None
    await control.run(commands.WakeUp(tags))
    return {"status": "sleeping" if control.state.asleep else "awake", "tags": tags}


@_route("GET /is_sleeping", "Whether any of the engine is asleep.", _ANY)
async def _is_sleeping(request: web.Request, body: None) -> dict[str, Any]:
    return {"is_sleeping": bool(_control(request).state.asleep)}


@_route("POST /init_weight_transfer_engine", "Join a trainer's group.", _UPDATES, InitRequest)
async def _init(request: web.Request, body: InitRequest) -> dict[str, Any]:
    await _control(request).run(commands.InitTransfer(body.init_info))
    return {"message": "Weight transfer initialized"}


@_route("POST /shutdown_weight_transfer_engine", "Leave it.", _UPDATES)
async def _shut_down(request: web.Request, body: None) -> dict[str, Any]:
    await _control(request).run(commands.CloseTransfer())
    return {"message": "Weight transfer shut down"}


@_route("POST /start_weight_update", "Begin an update.", _UPDATES, StartRequest)
async def _start(request: web.Request, body: StartRequest) -> dict[str, Any]:
    await _control(request).run(commands.StartUpdate(body.is_checkpoint_format))
    return {"message": "Weight update started"}


@_route("POST /update_weights", "Add tensors, or a folder, to the update.", _UPDATES, UpdateRequest)
async def _update(request: web.Request, body: UpdateRequest) -> dict[str, Any]:
    if (info := body.update_info).path:
        info.path = _confined(request.app[SERVICE], info.path)
    await _control(request).run(commands.UpdateWeights(info))
    return {"message": "Weights updated"}


@_route("POST /finish_weight_update", "Check the update, and serve it.", _UPDATES, FinishRequest)
async def _finish(request: web.Request, body: FinishRequest) -> dict[str, Any]:
    if body.baseline is not None:
        raise RequestError("baseline is not supported: its checksums are of vLLM's own layers.", "baseline")
    await _control(request).finish_update(body.weight_version)
    return {"message": "Weight update finished"}


@_route("POST /collective_rpc", "Only reload_weights: read the weights from a folder again.", _ANY, RpcRequest)
async def _reload(request: web.Request, body: RpcRequest) -> dict[str, Any]:
    path = reload_path(body.method, body.args, body.kwargs)
    await _control(request).run(commands.ReloadWeights(path and _confined(request.app[SERVICE], path)))
    return {"results": [None]}


@_route("POST /update_weight_version", "Label the weights.", _ANY, VersionRequest)
async def _set_version(request: web.Request, body: VersionRequest) -> dict[str, Any]:
    _control(request).weight_version = body.new_version
    return {"success": True, "new_version": body.new_version}


@_route("GET /weight_info", "The weights' label, and the last update's fingerprint.", _ANY)
async def _weight_info(request: web.Request, body: None) -> dict[str, Any]:
    control = _control(request)
    ready = control.state.lost is None
    fingerprint = control.state.fingerprint if ready else None
    return {"weight_version": control.weight_version, "has_weights": ready, "fingerprint": fingerprint or None}


@_route("POST /reset_encoder_cache", "Does nothing: an update clears every cache.", _ANY)
async def _reset_encoder_cache(request: web.Request, body: None) -> dict[str, Any]:
    return {"success": True}


@_route("GET /get_world_size", "The ranks that share the model.", _ANY)
async def _world_size(request: web.Request, body: None) -> dict[str, Any]:
    engine = request.app[SERVICE].settings.engine
    return {"world_size": engine.tensor_parallel_size * engine.pipeline_parallel_size}


@_route("GET /server_info", "The settings that trainers check, in the shape of vLLM's.", _ANY)
async def _server_info(request: web.Request, body: None) -> dict[str, Any]:
    service = request.app[SERVICE]
    engine, info = service.settings.engine, service.model.info
    model = {
        "model": engine.model,
        "dtype": f"torch.{info.dtype}",
        "max_model_len": info.max_model_len,
        # To a trainer this is the form that updates must have. They are quantised here, as they arrive.
        "quantization": None,
        "logprobs_mode": engine.logprobs_mode,
        "return_sampling_mask": service.settings.return_sampling_mask,
        "enable_sleep_mode": engine.enable_sleep_mode,
    }
    sizes = {name: getattr(engine, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
    adapters = {"max_loras": engine.max_loras, "max_lora_rank": engine.max_lora_rank}
    config = {
        "model_config": model,
        "parallel_config": sizes | {"data_parallel_size": 1},
        "cache_config": {"block_size": info.page_size, "num_gpu_blocks": info.num_pages},
        "lora_config": adapters if engine.enable_lora else None,
        "weight_transfer_config": msgspec.to_builtins(engine.weight_transfer),
    }
    return {"vllm_config": config}
