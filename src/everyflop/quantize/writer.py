"""A 16-bit model to a compressed-tensors checkpoint, with one layer on the device at a time."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError, ModelError
from everyflop.hardware.device import choose_device, device_name
from everyflop.kernels.moe.expert_weights import RUN
from everyflop.models.config import read_config, read_spec
from everyflop.models.layer_specs import ExpertSpec
from everyflop.models.linears import LinearSpec, layer_linears, model_linears, model_routed_linears, routed_linears
from everyflop.models.loading.checkpoint import Checkpoint, check_finite
from everyflop.models.loading.hub import model_folder
from everyflop.models.loading.mistral_checkpoint import MistralCheckpoint
from everyflop.models.loading.opening import open_checkpoint
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.loading.stacked_checkpoint import StackedCheckpoint, has_stacks
from everyflop.models.quantized.formats import SCHEMES, Format, scheme_format
from everyflop.models.spec import ModelSpec
from everyflop.quantize.calibration import Calibration, calibration_windows
from everyflop.quantize.encoding import module_tensors, quantization_config
from everyflop.quantize.folder import COMPANION_FILES, ShardWriter, atomic_folder, check_unused, copy_companions
from everyflop.quantize.gptq import round_with_correction
from everyflop.quantize.naming import Naming
from everyflop.quantize.progress import reported
from everyflop.runner.sizing import choose_dtype
from everyflop.support.files import write_json
from everyflop.support.progress import track

# Experts are rounded together until their matrices and moments hold this many values.
BATCH_VALUES = 1 << 27


@dataclass(frozen=True)
class Written:
    format: Format
    calibration_tokens: int
    # Over all layers: those that no token of the calibration text was routed to.
    unreached_experts: int
    source_bytes: int
    written_bytes: int


@torch.inference_mode()
def quantize_model(
    source: EngineConfig, out: Path, scheme: str, calibration_text: Path | None, calibration_tokens: int
) -> Written:
    """Of `source`, only the model, where it comes from, and the device count."""
    if scheme not in SCHEMES:
        raise InputError(f"The scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}.")
    check_unused(out)
    device = choose_device(source.device)
    folder = model_folder(source, weights=False, extra_files=COMPANION_FILES)
    config, spec = read_config(folder), read_spec(folder)
    if spec.quantization:
        raise InputError(
            f"{source.model} is already quantised by {spec.quantization.method}. Start from 16-bit weights."
        )
    if spec.family == "gpt2":
        raise InputError("Checkpoints of the gpt2 family are not written. --quantization fp8 takes it.")
    format_ = _choose_format(scheme, spec)
    windows = calibration_windows(calibration_text, folder, spec, calibration_tokens) if calibration_text else []
    checkpoint = open_checkpoint(model_folder(source), spec, device)
    if spec.multimodal and isinstance(checkpoint, MistralCheckpoint):
        raise InputError(f"{source.model} takes images and is in Mistral's layout. Start from its Hugging Face one.")

    with atomic_folder(out) as partial:
        writer = _Writer(spec, checkpoint, format_, ShardWriter(partial))
        try:
            dtype = choose_dtype(source, spec, device)
            writer.calibration = Calibration(spec, checkpoint, dtype, windows) if windows else None
            writer.write()
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{device_name(device)} ran out of memory. Lower --calibration-tokens, or use --device cpu."
            ) from error
        settings = quantization_config(format_, writer.naming.skipped)
        write_json(partial / "config.json", config.values | {"quantization_config": settings})
        copy_companions(folder, partial)
    tokens = sum(map(len, windows))
    return Written(format_, tokens, writer.unreached_experts, writer.source_bytes, writer.shards.total_bytes)


def _choose_format(scheme: str, spec: ModelSpec) -> Format:
    routed = {linear_spec.columns for _, linear_spec in model_routed_linears(spec)}
    format_ = scheme_format(scheme, routed | {linear_spec.columns for linear_spec in model_linears(spec)})
    if format_.bits == 4 and (odd := [columns for columns in routed if columns % RUN]):
        raise ModelError(f"With 4 bits, {RUN} must divide the experts' {odd[0]:,} columns. Use fp8 or int8.")
    return format_


class _Writer:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, format_: Format, shards: ShardWriter) -> None:
        self.spec, self.checkpoint, self.format, self.shards = spec, checkpoint, format_, shards
        self.names, self.naming = checkpoint.unread(), Naming(checkpoint, spec)
        self.calibration: Calibration | None = None
        self.source_bytes = self.unreached_experts = 0

    def write(self) -> None:
        spec = self.spec
        layers = [self._linears(index) for index in range(len(spec.layers))]
        rounded = {f"{module}.weight" for layer in layers for linear_spec in layer for module, _ in linear_spec.parts}
        routed = tuple(f"{place}." for index in range(len(layers)) for place in self._expert_places(index))
        copied = [name for name in self.names if name not in rounded and not name.startswith(routed)]
        for name in track(copied, "Copying tensors"):
            self._copy(self.checkpoint, name)
        for index in reported(range(len(layers)), "Quantising layers"):
            if self.calibration:
                self.calibration.observe(index)
            for linear_spec in layers[index]:
                moments = [self.calibration.take_moments(linear_spec)] if self.calibration else []
                self._quantize(self.checkpoint, [linear_spec], moments)
            if experts := spec.layers[index].experts:
                self._quantize_experts(index, experts)
            if self.calibration and index + 1 < len(layers):
                self.calibration.advance()
        if unread := self.checkpoint.unread():
            raise ModelError(f"The checkpoint holds {unread[0]}, which the model in config.json has no place for.")
        self.shards.finish()

    def _linears(self, index: int) -> list[LinearSpec]:
        """An indexer's head weights choose keys as a router chooses experts, and stay 16-bit as routers do."""
        return [each for each in layer_linears(self.spec, index) if not each.name.endswith("indexer.weights_proj")]

    def _expert_places(self, index: int) -> tuple[str, ...]:
        """What the layer's experts lie under, and what their stacks may."""
        if not (experts := self.spec.layers[index].experts):
            return ()
        layer = f"model.layers.{index}"
        return routed_linears(experts, 0, layer)[0].name.rsplit(".", 2)[0], f"{layer}.mlp.experts"

    def _quantize_experts(self, index: int, spec: ExpertSpec) -> None:
        """Each expert is written as modules of its own, whether or not the source stacks them."""
        stacked = next((place for place in self._expert_places(index) if has_stacks(self.checkpoint, place)), None)
        source = StackedCheckpoint(self.checkpoint, stacked, spec) if stacked else self.checkpoint
        members = [
            routed_linears(spec, self.spec.hidden_size, f"model.layers.{index}", each) for each in range(spec.count)
        ]
        together = max(1, BATCH_VALUES // sum(each.columns * (each.columns + each.rows) for each in members[0]))
        seen = self.calibration.routed if self.calibration else None
        for start in range(0, spec.count, together):
            experts = range(spec.count)[start : start + together]
            moments = [seen.moments(expert) for expert in experts] if seen else []
            self.unreached_experts += sum(not seen.reached(expert) for expert in experts) if seen else 0
            for side in range(2):
                self._quantize(source, [members[expert][side] for expert in experts], [each[side] for each in moments])
        for module, _ in (part for member in members for each in member if each.biased for part in each.parts):
            self._copy(source, f"{module}.bias")

    def _copy(self, source: Checkpoint, name: str) -> None:
        tensor = source.stored(name)
        self.naming.note_copy(name, tensor.ndim)
        self.source_bytes += tensor.nbytes
        # A vision tower's bounds may be infinite.
        checked = tensor if name.startswith(self.spec.unused_tensors) else check_finite(name, tensor)
        self.shards.add({self.naming.written(name): checked})

    def _quantize(self, source: Checkpoint, linear_specs: list[LinearSpec], moments: list[Tensor]) -> None:
        """A layer's parts are rounded as one matrix: engines that fuse them need NVFP4's second scale to be shared."""
        values = [
            torch.cat(
                [source.tensor(f"{module}.weight", (rows, each.columns), torch.float32) for module, rows in each.parts]
            )
            for each in linear_specs
        ]
        # Other engines cast scales to the model's type, so they are rounded to it first.
        dtype = source.stored_dtype(f"{linear_specs[0].name}.weight")
        self.source_bytes += len(values) * values[0].numel() * dtype.itemsize
        if moments:
            matrices = round_with_correction(values, moments, self.format, dtype)
        else:
            matrices = [round_to_nearest(each, self.format, dtype) for each in values]
        for linear_spec, matrix in zip(linear_specs, matrices, strict=True):
            modules, rows = zip(*linear_spec.parts, strict=True)
            for module, part in zip(modules, matrix.split(rows), strict=True):
                self.shards.add(module_tensors(self.naming.written(module), part))
                if self.calibration:
                    self.calibration.replace(module, part)
