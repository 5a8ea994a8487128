"""Whether a checkpoint pools, and how: from config.json, the sentence-transformers files and the flags. No torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.models.config import CONFIG_FILES, read_fields
from everyflop.models.fields import LARGEST_COUNT, Fields
from everyflop.models.overrides import overridden
from everyflop.models.pooling.bert_spec import BERT_TYPES
from everyflop.support.files import read_json

# The keys of an older pooling config, in the order in which their results are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_VLLM_MODES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_POOLER_KEYS = {"pooling_type", "seq_pooling_type", "use_activation", "normalize", "dimensions", "task"}
_CLASSIFYING = ("classify", "score")
_PROBLEMS = {
    "regression": "Identity",
    "single_label_classification": "Softmax",
    "multi_label_classification": "Sigmoid",
}


class DenseSpec(NamedTuple):
    """A linear layer after the pooling, with its weights in `folder`."""

    folder: str
    rows: int
    biased: bool
    tanh: bool


class Classifier(NamedTuple):
    """`activation` is Identity, Sigmoid or Softmax."""

    labels: tuple[str, ...]
    activation: str


@dataclass(frozen=True)
class PoolingSpec:
    """The result of each of `modes` is joined, and passes through the `classifier` or the `dense` layers."""

    config: Fields
    modes: tuple[str, ...]
    dense: tuple[DenseSpec, ...]
    classifier: Classifier | None
    # Unless a request says otherwise.
    use_activation: bool
    dimensions: int | None
    # The length that it was trained on, if its files say.
    max_length: int | None
    lowercase: bool

    @property
    def is_encoder(self) -> bool:
        return self.config.get("model_type") in BERT_TYPES

    @property
    def width(self) -> int:
        if self.classifier:
            return len(self.classifier.labels)
        return self.dense[-1].rows if self.dense else len(self.modes) * self.config.count("hidden_size")


def read_pooling(folder: Path, settings: EngineConfig) -> PoolingSpec | None:
    """None for a model that generates."""
    config = _optional(folder / CONFIG_FILES["hf"])
    config = overridden(config, settings.config_overrides) if settings.config_overrides else config
    architecture, is_encoder = _architecture(config), config.get("model_type") in BERT_TYPES
    classifies = architecture.endswith("ForSequenceClassification")
    asked = {settings.runner, settings.task, settings.convert} - {"auto", "none"}
    if "generate" in asked:
        if is_encoder or len(asked) > 1:
            raise ModelError("Only a model that generates text can run as generate. Leave --runner and --task out.")
        return None
    is_bare = architecture.endswith("Model") and not architecture.endswith(("LMHeadModel", "ChatModel", "LMModel"))
    if not (asked or is_encoder or classifies or is_bare or (folder / "modules.json").is_file()):
        return None
    classifies &= not asked & {"embed", "embedding"}
    if not (classifies and is_encoder) and (classifies or "classify" in asked):
        raise ModelError(
            f"{architecture} cannot classify. Only BERT, RoBERTa and XLM-RoBERTa checkpoints for sequence "
            "classification can."
        )

    modes, dense, normalize = (("cls",), (), True) if classifies else _read_modules(folder, is_encoder)
    pooler = Fields(settings.pooler_config or {}, "pooler_config: ")
    pooler.forbid(*pooler.values.keys() - _POOLER_KEYS)
    pooler.choice("task", _CLASSIFYING if classifies else ("embed",), "classify" if classifies else "embed")
    for name in ("pooling_type", "seq_pooling_type"):
        modes = (_VLLM_MODES[pooler.choice(name, tuple(_VLLM_MODES))],) if pooler.get(name) else modes
    transformer = _optional(folder / "sentence_bert_config.json")
    length = transformer.get("max_seq_length") or _optional(folder / "tokenizer_config.json").get("model_max_length")
    return PoolingSpec(
        config=config,
        modes=modes,
        dense=dense,
        classifier=_read_classifier(folder, config) if classifies else None,
        use_activation=pooler.flag("use_activation", pooler.flag("normalize", normalize)),
        dimensions=pooler.count("dimensions") if pooler.get("dimensions") else None,
        max_length=length if type(length) is int and 0 < length <= LARGEST_COUNT else None,
        lowercase=transformer.flag("do_lower_case"),
    )


def _optional(path: Path) -> Fields:
    return read_fields(path) if path.is_file() else Fields({})


def _architecture(config: Fields) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if listed and isinstance(listed, list) else ""


def _read_modules(folder: Path, is_encoder: bool) -> tuple[tuple[str, ...], tuple[DenseSpec, ...], bool]:
    """The modes, the dense layers, and whether to normalise. A checkpoint with no modules gets vLLM's defaults."""
    if not (path := folder / "modules.json").is_file():
        return ("cls" if is_encoder else "lasttoken",), (), True
    listed = read_json(path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise ModelError(f"{path} must hold a list of modules.")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in listed]
    places = [str(module.get("path") or "") for module in listed]
    normalize = kinds[-1:] == ["Normalize"]
    dense = range(2, len(kinds) - normalize)
    if kinds[:2] != ["Transformer", "Pooling"] or places[0] or any(kinds[index] != "Dense" for index in dense):
        raise ModelError(
            f"modules.json lists {', '.join(kinds):.200}. Supported: a Transformer in the model's own folder, "
            "Pooling, any Dense layers, and Normalize."
        )
    if not all(place == Path(place).name != ".." for place in places):
        raise ModelError("modules.json names a path that is not a folder beside it.")
    layers = tuple(_read_dense(folder, places[index]) for index in dense)
    return _read_modes(read_fields(folder / places[1] / "config.json")), layers, normalize


def _read_modes(config: Fields) -> tuple[str, ...]:
    older = [mode for key, mode in _MODES.items() if config.flag(f"pooling_mode_{key}")]
    given = config.get("pooling_mode") or older or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if not all(mode in _MODES.values() for mode in modes):
        config.refuse("pooling_mode", f"supported: {', '.join(_MODES.values())}")
    return modes


def _read_dense(folder: Path, place: str) -> DenseSpec:
    config = read_fields(folder / place / "config.json")
    config.forbid("use_residual")
    config.choice("module_input_name", ("sentence_embedding",), "sentence_embedding")
    activation = _class_name(config, "activation_function", ("Identity", "Tanh"), "Tanh")
    return DenseSpec(place, config.count("out_features"), config.flag("bias", True), activation == "Tanh")


def _read_classifier(folder: Path, config: Fields) -> Classifier:
    named = config.nested("id2label")
    count = len(named.values) or config.count("num_labels", 2, most=1 << 16)
    activation = _PROBLEMS.get(str(config.get("problem_type")), "Softmax")
    # The newest place comes last, and wins.
    for source, name in (
        (config, "sbert_ce_default_activation_function"),
        (config.nested("sentence_transformers"), "activation_fn"),
        (_optional(folder / "config_sentence_transformers.json"), "activation_fn"),
    ):
        activation = _class_name(source, name, ("Identity", "Sigmoid", "Softmax"), activation)
    labels = tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))
    return Classifier(labels, "Sigmoid" if (activation, count) == ("Softmax", 1) else activation)


def _class_name(config: Fields, name: str, known: tuple[str, ...], default: str) -> str:
    if (last := str(config.get(name, default)).rpartition(".")[2]) not in known:
        config.refuse(name, f"supported: torch's {', '.join(known)}")
    return last
