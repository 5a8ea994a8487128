"""config.json to a ModelSpec. A field that changes the output is honoured, or refused by name."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.models.families import FAMILIES, MULTIMODAL
from everyflop.models.families.nearest import nearest_family
from everyflop.models.fields import Fields
from everyflop.models.gguf.config import gguf_config
from everyflop.models.gguf.file import is_gguf, open_gguf
from everyflop.models.gguf.types import gguf_types
from everyflop.models.mistral_params import config_from_params
from everyflop.models.names import OTHER_MODALITIES
from everyflop.models.overrides import overridden
from everyflop.models.quantized.config import SIDE_FILES, read_quantization
from everyflop.models.quantized.formats import Quantization
from everyflop.models.spec import ModelSpec
from everyflop.support.files import read_json

MAX_CONFIG_BYTES = 16 << 20
CONFIG_FILES = {"hf": "config.json", "mistral": "params.json"}


def read_fields(path: Path) -> Fields:
    values = read_json(path, MAX_CONFIG_BYTES)
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return Fields(values, f"{path.name}: ")


def read_config(folder: Path, config_format: str = "auto") -> Fields:
    """In the form of config.json, which "auto" takes wherever there is one."""
    if is_gguf(folder):
        return gguf_config(open_gguf(folder))
    path, params = folder / CONFIG_FILES["hf"], folder / CONFIG_FILES["mistral"]
    if config_format != "auto" and not (folder / CONFIG_FILES[config_format]).is_file():
        raise ModelError(f"config_format is {config_format}, and {folder} has no {CONFIG_FILES[config_format]}.")
    if config_format != "mistral" and (path.is_file() or not params.is_file()):
        config = read_fields(path)
        # InternVL's makers have their own word for it.
        return config.with_defaults(text_config=config.get("llm_config")) if config.get("llm_config") else config
    beside = read_fields(path) if path.is_file() else Fields({})
    return config_from_params(read_fields(params), beside.with_values(**beside.nested("text_config").values))


def read_spec(folder: Path, settings: EngineConfig | None = None) -> ModelSpec:
    """`settings` may choose the config's format, and override its values."""
    config = read_config(folder, settings.config_format if settings else "auto")
    if settings and settings.config_overrides:
        config = overridden(config, settings.config_overrides)
    generation = folder / "generation_config.json"
    sources = [config, config.nested("text_config"), *([read_fields(generation)] if generation.exists() else [])]
    end_tokens = {token for source in sources for token in _end_tokens(source)}
    spec = spec_from_config(config)
    stored_as = gguf_types(open_gguf(folder), spec) if is_gguf(folder) else spec.quantization
    spec = replace(spec, quantization=stored_as or _quantization_beside_config(folder))
    return replace(spec, eos_token_ids=tuple(sorted(token for token in end_tokens if 0 <= token < spec.vocab_size)))


def spec_from_config(config: Fields) -> ModelSpec:
    architectures = config.get("architectures", [])
    known = [entry[0] for entry in (*FAMILIES.values(), *MULTIMODAL.values())]
    if not isinstance(architectures, list) or not all(name in known for name in architectures):
        _refuse_model(config, "architectures", str(architectures).strip("[']"))
    if config.get("model_type") not in (None, *FAMILIES, *MULTIMODAL):
        _refuse_model(config, "model_type", str(config.get("model_type")))
    config.forbid("transformers_weights")
    kind = config.choice("model_type", (*FAMILIES, *MULTIMODAL))
    spec = FAMILIES[kind].read(config) if kind in FAMILIES else _text_model(config, kind)
    return replace(spec, quantization=_quantization_in_config(config))


def _refuse_model(config: Fields, field: str, name: str) -> NoReturn:
    family = FAMILIES[nearest_family(config, name)]
    nearest = f"The nearest that runs is {family.architecture} ({family.models})"
    config.refuse(field, f"that is not supported. {nearest}, and `everyflop models` lists all")


def _text_model(outer: Fields, kind: str) -> ModelSpec:
    """Older configs hold the text model's fields at the top, and newer ones under text_config."""
    _, family, text_type, others = MULTIMODAL[kind]
    config = outer
    if outer.get("text_config"):
        config = outer.nested("text_config")
        named = config.choice("model_type", tuple(dict.fromkeys((family, text_type or family, *others))), family)
        family = named if named in others else family
        if kind == "qwen3_vl_moe":
            config = config.with_values(norm_topk_prob=True)
        if outer.get("tie_word_embeddings") is not None:
            config = config.with_values(tie_word_embeddings=outer.flag("tie_word_embeddings"))
    dtype = outer.get("dtype", outer.get("torch_dtype"))
    spec = FAMILIES[family].read(config.with_values(model_type=family).with_defaults(dtype=dtype))
    return replace(spec, multimodal=True, unused_tensors=spec.unused_tensors + OTHER_MODALITIES)


def _quantization_in_config(config: Fields) -> Quantization | None:
    for source in (config, config.nested("text_config")):
        for name in ("quantization_config", "compression_config"):
            if source.get(name):
                return read_quantization(source.nested(name))
    return None


def _quantization_beside_config(folder: Path) -> Quantization | None:
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            return read_quantization(read_fields(folder / name), method)
    return None


def _end_tokens(config: Fields) -> list[int]:
    value = config.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        config.refuse("eos_token_id", "it must be a token id or a list of them")
    return tokens
