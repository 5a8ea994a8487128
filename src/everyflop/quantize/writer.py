"""A 16-bit model to a compressed-tensors checkpoint, with one layer on the device at a time."""

from dataclasses import dataclass
from pathlib import Path

import torch

from everyflop.core.config import EngineConfig
from everyflop.core.errors import InputError, ModelError
from everyflop.hardware.device import choose_device, device_name
from everyflop.models.config import read_config, read_spec
from everyflop.models.linears import LinearSpec, layer_linears, model_linears
from everyflop.models.loading.checkpoint import Checkpoint, check_finite
from everyflop.models.loading.hub import model_folder
from everyflop.models.loading.opening import open_checkpoint
from everyflop.models.loading.quantized.rounding import round_to_nearest
from everyflop.models.names import RENAMED_FAMILIES
from everyflop.models.quantized.formats import SCHEMES, Format, scheme_format
from everyflop.models.spec import ModelSpec
from everyflop.quantize.calibration import Calibration, calibration_windows
from everyflop.quantize.encoding import module_tensors, quantization_config
from everyflop.quantize.folder import COMPANION_FILES, ShardWriter, atomic_folder, check_unused, copy_companions
from everyflop.quantize.gptq import round_with_correction
from everyflop.quantize.progress import reported
from everyflop.runner.sizing import choose_dtype
from everyflop.support.files import write_json
from everyflop.support.progress import track


@dataclass(frozen=True)
class Written:
    format: Format
    calibration_tokens: int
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
    if spec.multimodal or any(layer.experts for layer in spec.layers):
        has = "is multimodal" if spec.multimodal else "has experts"
        raise InputError(f"{source.model} {has}, and only dense text models are written. --quantization fp8 takes it.")
    if spec.family in RENAMED_FAMILIES:
        raise InputError(f"Checkpoints of the {spec.family} family are not written. --quantization fp8 takes it.")
    format_ = scheme_format(scheme, {linear_spec.columns for linear_spec in model_linears(spec)})
    windows = calibration_windows(calibration_text, folder, spec, calibration_tokens) if calibration_text else []
    checkpoint = open_checkpoint(model_folder(source), spec, device)

    with atomic_folder(out) as partial:
        writer = _Writer(checkpoint, format_, ShardWriter(partial))
        try:
            dtype = choose_dtype(source, spec, device)
            writer.write(spec, Calibration(spec, checkpoint, dtype, windows) if windows else None)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{device_name(device)} ran out of memory. Lower --calibration-tokens, or use --device cpu."
            ) from error
        settings = quantization_config(format_, sorted(writer.skipped))
        write_json(partial / "config.json", config.values | {"quantization_config": settings})
        copy_companions(folder, partial)
    return Written(format_, sum(map(len, windows)), writer.source_bytes, writer.shards.total_bytes)


class _Writer:
    def __init__(self, checkpoint: Checkpoint, format_: Format, shards: ShardWriter) -> None:
        self.checkpoint, self.format, self.shards = checkpoint, format_, shards
        self.names = set(checkpoint.unread())
        self.skipped = {"lm_head"}
        self.source_bytes = 0

    def write(self, spec: ModelSpec, calibration: Calibration | None) -> None:
        quantized = {f"{module}.weight" for linear_spec in model_linears(spec) for module, _ in linear_spec.parts}
        for name in track(sorted(self.names - quantized), "Copying tensors"):
            self._copy(name)
        for index in reported(range(len(spec.layers)), "Quantising layers"):
            if calibration:
                calibration.observe(index)
            for linear_spec in layer_linears(spec, index):
                self._quantize(linear_spec, calibration)
            if calibration and index + 1 < len(spec.layers):
                calibration.advance()
        self.shards.finish()

    def _copy(self, name: str) -> None:
        tensor = self.checkpoint.stored(name)
        if tensor.ndim == 2 and name.endswith(".weight") and "embed" not in name:
            self.skipped.add(name.removesuffix(".weight"))
        self.source_bytes += tensor.nbytes
        self.shards.add({name: check_finite(name, tensor)})

    def _quantize(self, linear_spec: LinearSpec, calibration: Calibration | None) -> None:
        """The parts are rounded as one matrix: engines that fuse them need NVFP4's second scale to be shared."""
        shapes = {f"{module}.weight": (rows, linear_spec.columns) for module, rows in linear_spec.parts}
        values = torch.cat([self.checkpoint.tensor(name, shape, torch.float32) for name, shape in shapes.items()])
        # Other engines cast scales to the model's type, so they are rounded to it first.
        dtype = self.checkpoint.stored_dtype(next(iter(shapes)))
        self.source_bytes += values.numel() * dtype.itemsize
        if calibration:
            matrix = round_with_correction(values, calibration.take_moments(linear_spec), self.format, dtype)
            calibration.replace(linear_spec, matrix)
        else:
            matrix = round_to_nearest(values, self.format, dtype)
        for (module, _), part in zip(
            linear_spec.parts, matrix.split([rows for _, rows in linear_spec.parts]), strict=True
        ):
            self.shards.add(module_tensors(module, part))
