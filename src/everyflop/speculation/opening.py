"""From the settings to a drafter: what kind it is, whether it suits the model, and its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from everyflop.core.config import EngineConfig
from everyflop.core.errors import ModelError
from everyflop.core.speculation import SpeculationConfig
from everyflop.models.config import read_config, read_spec
from everyflop.models.decoder import Decoder
from everyflop.models.draft_specs import (
    OWN_HEAD_FAMILIES,
    DrafterNeeds,
    DraftSpec,
    method_of,
    own_head_marker,
    own_head_spec,
    read_draft_spec,
)
from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.loading.draft_heads import load_draft_head
from everyflop.models.loading.hub import resolve_model
from everyflop.models.loading.loader import load_decoder
from everyflop.models.loading.opening import open_checkpoint
from everyflop.models.loading.tokenizer_files import has_tokenizer, read_tokenizer
from everyflop.models.spec import ModelSpec
from everyflop.speculation.draft_model import DraftModel
from everyflop.speculation.drafter import Drafter
from everyflop.speculation.learned import learned_drafter
from everyflop.speculation.ngram import NgramDrafter


@dataclass(frozen=True)
class DrafterChoice:
    """`settings` has its method filled in. `spec` is a learned head's or a draft model's, and None for n-grams."""

    settings: SpeculationConfig
    spec: DraftSpec | ModelSpec | None = None

    @property
    def paged(self) -> ModelSpec | None:
        return self.spec.paged if isinstance(self.spec, DraftSpec) else self.spec

    @property
    def needs(self) -> DrafterNeeds:
        return DrafterNeeds(self.paged, len(self.spec.taps) if isinstance(self.spec, DraftSpec) else 0)

    def folder(self, config: EngineConfig, target_folder: Path) -> Path:
        if self.settings.model is None:
            return target_folder
        return resolve_model(
            self.settings.model, self.settings.revision, config.load_format != "dummy", config.download_dir
        )

    def load(
        self, config: EngineConfig, folder: Path, whole_ends: Callable[[], Decoder], target: Decoder, max_length: int
    ) -> Drafter:
        """`whole_ends` gives the target with all of its embedding and head."""
        device, dtype = target.embedding.device, target.embedding.dtype
        if self.spec is None:
            return NgramDrafter(self.settings)
        layers = self.spec.model if isinstance(self.spec, DraftSpec) else self.spec
        checkpoint = open_checkpoint(folder, layers, device, "dummy" if config.load_format == "dummy" else "auto")
        if isinstance(self.spec, DraftSpec):
            return learned_drafter(load_draft_head(self.spec, checkpoint, whole_ends(), max_length))
        return DraftModel(load_decoder(self.spec, checkpoint, dtype, max_length))


def choose_drafter(config: EngineConfig, target: ModelSpec, target_folder: Path) -> DrafterChoice | None:
    """It reads configs only, so that a drafter which cannot serve is refused before any weights are fetched."""
    if (settings := config.speculation) is None or settings.method == "ngram":
        return DrafterChoice(settings) if settings else None
    if settings.model is None:
        spec = own_head_spec(target, config.model)
    else:
        folder = resolve_model(settings.model, settings.revision, False, config.download_dir)
        method = settings.method or method_of(read_config(folder))
        if method == "draft_model":
            return DrafterChoice(
                replace(settings, method=method), _draft_model(settings.model, folder, target, target_folder)
            )
        spec = read_draft_spec(read_config(folder), method, settings.model, target, config.model)
    if spec.kind != "mtp" and config.pipeline_parallel_size > 1:
        raise ModelError(f"{settings.model} reads the model's inner layers, so it cannot go with pipeline parallel.")
    if spec.borrowed and config.tensor_parallel_size > 1:
        raise ModelError(f"{settings.model} reads the model's KV cache, so it cannot go with tensor parallel.")
    most = min(settings.num_speculative_tokens, spec.most_drafts)
    return DrafterChoice(replace(settings, method=spec.method, num_speculative_tokens=most), spec)


def would_use_own_head(config: EngineConfig, target: ModelSpec, checkpoint: Checkpoint) -> bool:
    """With no flag. Its pages are part of each offloaded page, so a folder written without it would no longer serve."""
    plain = config.speculative_config is None and not config.kv_offload_gb and config.pipeline_parallel_size == 1
    return plain and target.family in OWN_HEAD_FAMILIES and own_head_marker(target) in checkpoint


def _draft_model(name: str, folder: Path, target: ModelSpec, target_folder: Path) -> ModelSpec:
    spec, both = read_spec(folder), (folder, target_folder)
    if spec.vocab_size != target.vocab_size:
        raise ModelError(f"The draft model {name} has a vocabulary of {spec.vocab_size:,}, not {target.vocab_size:,}.")
    if all(map(has_tokenizer, both)):
        own, targets = (read_tokenizer(each).ordinary_tokens() for each in both)
        if own != targets:
            raise ModelError(f"The draft model {name} has another vocabulary: its token ids mean other text.")
    if spec.rope_switch != target.rope_switch:
        raise ModelError(f"The draft model {name} and the model must both use longrope alike, or neither.")
    return spec
