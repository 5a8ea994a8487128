"""Reads a checkpoint's processor files. What they leave out follows from config.json, as in transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Resampling

from everyflop.core.errors import InputError, ModelError
from everyflop.frontend.images import layouts
from everyflop.models.config import read_config, read_fields

Colours = tuple[tuple[float, ...], tuple[float, ...]]
_HALVES: Colours = (0.5,) * 3, (0.5,) * 3
_UNCHANGED: Colours = (0.0,) * 3, (1.0,) * 3
_CLIP: Colours = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_IMAGENET: Colours = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Processor:
    """A prompt has one `placeholder` for an image, inside `frame`. It becomes the layout's pieces, in runs of `token`.

    `colours` are the mean and the standard deviation.
    """

    layout: layouts.Layout
    resample: Resampling
    colours: Colours
    token: str
    placeholder: str
    frame: str = "{}"


class Settings:
    """The processor's values, with the tower's config to fall back on."""

    def __init__(self, config: dict[str, Any], values: dict[str, Any]) -> None:
        self.config, self.vision, self.values = config, config.get("vision_config") or {}, values

    def get(self, *names: str, default: Any) -> Any:
        """The first that is set. A name may have one dot."""
        for name, _, key in (one.partition(".") for one in names):
            value = self.values.get(name)
            if (value := value.get(key) if key and isinstance(value, Mapping) else value) is not None:
                return value
        return default

    def count(self, *names: str, default: Any) -> int:
        value = self.get(*names, default=default)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise InputError(f"The image processor's {names[0]} must be a whole number above 0, not {value!r:.80}.")
        return value

    def processor(
        self, layout: layouts.Layout, resample: Resampling, colours: Colours, token: str, **spelling: str
    ) -> Processor:
        mean, std = self.get("image_mean", default=colours[0]), self.get("image_std", default=colours[1])
        if not self.get("do_normalize", default=True):
            mean, std = _UNCHANGED
        scale = 255 * self.get("rescale_factor", default=1 / 255) if self.get("do_rescale", default=True) else 255
        mean, std = (tuple(np.broadcast_to(one, 3) / scale) for one in (mean, std))
        resample = Resampling(self.get("resample", default=resample))
        return Processor(layout, resample, (mean, std), token, **{"placeholder": token, **spelling})


def _qwen(settings: Settings) -> Processor:
    patch = settings.count("patch_size", default=settings.vision.get("patch_size", 16))
    unit = patch * settings.count("merge_size", default=settings.vision.get("spatial_merge_size", 2))
    least = settings.count("min_pixels", "size.shortest_edge", default=1 << 16)
    layout = layouts.QwenLayout(unit, least, settings.count("max_pixels", "size.longest_edge", default=1 << 24))
    frame = "<|vision_start|>{}<|vision_end|>"
    return settings.processor(layout, Resampling.BICUBIC, _HALVES, "<|image_pad|>", frame=frame)


def _gemma3(settings: Settings) -> Processor:
    if settings.get("do_pan_and_scan", default=False):
        raise InputError("do_pan_and_scan is not supported. Send the crops as images of their own.")
    side = settings.count("size.height", default=settings.vision.get("image_size", 896))
    layout = layouts.Gemma3Layout(side, settings.config.get("mm_tokens_per_image", 256))
    return settings.processor(
        layout, Resampling.BILINEAR, _HALVES, "<image_soft_token>", placeholder="<start_of_image>"
    )


def _gemma4(settings: Settings) -> Processor:
    patch = settings.count("patch_size", default=settings.vision.get("patch_size", 16))
    unit = patch * settings.count("pooling_kernel_size", default=settings.vision.get("pooling_kernel_size", 3))
    layout = layouts.Gemma4Layout(unit, settings.count("max_soft_tokens", default=280))
    return settings.processor(layout, Resampling.BICUBIC, _UNCHANGED, "<|image|>")


def _mistral(settings: Settings) -> Processor:
    unit = settings.vision.get("patch_size", 14) * settings.config.get("spatial_merge_size", 2)
    longest = settings.count("size.longest_edge", default=settings.vision.get("image_size", 1540))
    return settings.processor(layouts.MistralLayout(unit, longest), Resampling.BICUBIC, _CLIP, "[IMG]")


def _internvl(settings: Settings) -> Processor:
    config, is_original = settings.config, settings.config["model_type"] == "internvl_chat"
    if is_original:
        # Its own code reads no preprocessor_config.json, and the one beside it describes another resizing.
        tiling = {name: value for name, value in settings.values.items() if "dynamic" in name}
        settings = Settings(config, config | tiling)
    side = settings.count("force_image_size", "size.height", default=settings.vision.get("image_size", 448))
    patch = Settings(config, settings.vision).count("patch_size", default=14)
    tokens = round((side // patch * config.get("downsample_ratio", 0.5)) ** 2)
    least = settings.count("min_dynamic_patch", "min_patches", default=1)
    most = settings.count("max_dynamic_patch", "max_patches", default=12)
    tiles = (least, most) if settings.get("dynamic_image_size", default=True) else (1, 1)
    layout = layouts.InternLayout(side, tokens, *tiles, settings.get("use_thumbnail", default=True))
    spelling = {"placeholder": "<image>" if is_original else "<IMG_CONTEXT>", "frame": "{}\n"}
    return settings.processor(layout, Resampling.BICUBIC, _IMAGENET, "<IMG_CONTEXT>", **spelling)


def _smolvlm(settings: Settings) -> Processor:
    side = settings.count("max_image_size.longest_edge", default=settings.vision.get("image_size", 364))
    tokens = (side // settings.vision.get("patch_size", 14) // settings.config.get("scale_factor", 2)) ** 2
    longest = settings.count("size.longest_edge", default=4 * side) if settings.get("do_resize", default=True) else None
    layout = layouts.SmolLayout(side, tokens, longest, settings.get("do_image_splitting", default=True))
    return settings.processor(layout, Resampling.LANCZOS, _HALVES, "<image>")


_FAMILIES: dict[str, Callable[[Settings], Processor]] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen),
    **dict.fromkeys(("internvl", "internvl_chat"), _internvl),
    **dict.fromkeys(("idefics3", "smolvlm"), _smolvlm),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral,
}


class ProcessorFiles:
    def __init__(self, folder: Path) -> None:
        names = ("config.json", "preprocessor_config.json", "processor_config.json")
        files = (read_fields(folder / name).values if (folder / name).is_file() else {} for name in names)
        self.config, older, newer = files
        if not self.config and (folder / "params.json").is_file():
            self.config = read_config(folder).values
        self._values = newer.get("image_processor") or older

    def processor(self, overrides: Mapping[str, Any]) -> Processor:
        """`overrides` are vLLM's `mm_processor_kwargs`."""
        if (family := _FAMILIES.get(self.config.get("model_type", ""))) is None:
            raise ModelError(f"No image processor is known for the model type {self.config.get('model_type')!r}.")
        # A `size` that is given must not lose to the files' older names for the same bounds.
        stale = ("min_pixels", "max_pixels") if "size" in overrides else ()
        values = {name: value for name, value in self._values.items() if name not in stale}
        return family(Settings(self.config, values | dict(overrides)))
