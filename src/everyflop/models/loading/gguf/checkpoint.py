"""A GGUF file's tensors, as if they had been saved in the Hugging Face layout.

A matrix that stays quantised also has a `qweight`, which is its blocks. Its `weight` is always the expanded values.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.core.ggml_types import BLOCK_TYPES
from everyflop.models.gguf.file import open_gguf
from everyflop.models.gguf.names import BY_KEY_HEAD, Source, find_source, model_name, own_name, split_layer
from everyflop.models.layer_specs import AttentionSpec, DeltaSpec, LatentSpec
from everyflop.models.loading.checkpoint import Checkpoint, Select, check_finite
from everyflop.models.loading.quantized.blocks import BlockMatrix
from everyflop.models.loading.quantized.matrix import sort_pieces
from everyflop.models.spec import ModelSpec

if TYPE_CHECKING:
    from everyflop.models.gguf.header import Stored

# Expanding takes several bytes for each weight, so it goes through this many at a time.
EXPANDED_AT_ONCE = 1 << 24
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# llama.cpp rotates neighbouring dimensions of these architectures' heads, and the kernels rotate the two halves.
_INTERLEAVED = ("llama", "mistral3", "smollm3")
# These have their value heads in another order.
_TILED = ("qwen35", "qwen35moe")
# The config has read the first, and the others are of a vision or audio tower.
_NOT_WEIGHTS = ("rope_", "v.", "mm.", "a.")


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, spec: ModelSpec, device: torch.device) -> None:
        self.device = device
        self._file, self._spec = open_gguf(path), spec
        self._architecture = self._file.metadata.get("general.architecture")
        self._unread = {name for name in self._file.tensors if self._is_needed(name)}

    def __contains__(self, name: str) -> bool:
        module, _, suffix = name.rpartition(".")
        if suffix == "qweight":
            return self._spec.quantization is not None and self._spec.quantization.format_of(module) is not None
        if suffix == "column_order":
            return self._column_order(module) is not None
        # A tied head needs a copy of its own only if that stays quantised.
        is_tied = name == "lm_head.weight" and self._spec.tied_head
        return not is_tied and find_source(self._file, self._spec, name) is not None

    def view(self, name: str) -> Tensor:
        module, _, suffix = name.rpartition(".")
        if suffix == "column_order" and (order := self._column_order(module)) is not None:
            return order.argsort().int()
        if suffix == "qweight":
            source = self._source(f"{module}.weight")
            return self._in_model_order(module, source, torch.from_numpy(source.stored.read()))
        return self._values(name, torch.float32)

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, select: Select | None = None) -> Tensor:
        # Vectors are changed before they are rounded.
        value = self._values(name, dtype if len(shape) == 2 else torch.float32)
        # The file drops sides of length 1, and folds some vectors.
        value = value.flatten() if len(shape) == 1 else value
        if [side for side in value.shape if side != 1] != [side for side in shape if side != 1]:
            raise ModelError(
                f"{own_name(name, self._spec)} has shape {list(value.shape)}, and the file's sizes imply {list(shape)}."
            )
        value = value.reshape(shape)
        return check_finite(
            own_name(name, self._spec) or name, (self._copy(select(value)) if select else value).to(dtype)
        )

    def unread(self) -> list[str]:
        return sorted(map(model_name, self._unread))

    def _is_needed(self, name: str) -> bool:
        block, _, rest = name.removeprefix("blk.").partition(".")
        if not block.isdecimal():
            return not name.startswith(_NOT_WEIGHTS)
        # Past the model's layers are those that predict further tokens.
        if int(block) >= len(self._spec.layers):
            return int(block) >= self._file.metadata.get(f"{self._architecture}.block_count")
        shares_cache = self._spec.layers[int(block)].mixer.cache_source is not None
        return not (shares_cache and rest.startswith(("attn_k", "attn_v")))

    def _source(self, name: str) -> Source:
        if (source := find_source(self._file, self._spec, name)) is None:
            raise ModelError(f"{self._file.paths[0]} lacks the tensor {own_name(name, self._spec) or name}.")
        self._unread.discard(source.name)
        return source

    def _values(self, name: str, dtype: torch.dtype) -> Tensor:
        (index, rest), module = split_layer(name), name.rpartition(".")[0]
        mixer = None if index is None else self._spec.layers[index].mixer
        if isinstance(mixer, LatentSpec) and rest == "self_attn.kv_b_proj.weight" and name not in self:
            return self._latent_expansion(name, mixer, dtype)
        source = self._source(name)
        value = self._in_model_order(
            name.removesuffix(".weight").removesuffix(".bias"), source, self._expanded(source, dtype)
        )
        if (order := self._column_order(module)) is not None and value.shape[-1] == len(order):
            value = value[..., order.to(self.device)]
        if rest.endswith(".A_log"):
            return value.neg().log()
        # The converter has added the offset that these families store their norms without.
        return value - self._spec.norm_offset if rest.endswith("norm.weight") and "linear_attn" not in rest else value

    def _expanded(self, source: Source, dtype: torch.dtype) -> Tensor:
        stored = source.stored
        values = torch.empty(stored.rows, stored.shape[-1], dtype=dtype, device=self.device)
        step = max(EXPANDED_AT_ONCE // max(stored.shape[-1], 1), 1)
        try:
            for first in range(0, stored.rows if values.numel() else 0, step):
                values[first : first + step] = self._decoded(stored.row_range(first, min(step, stored.rows - first)))
        except NotImplementedError as error:
            raise ModelError(f"{source.name} has the type {stored.kind}, which cannot be expanded here.") from error
        return values.view(stored.shape)

    def _decoded(self, stored: "Stored") -> Tensor:
        if stored.kind not in (*_FLOATS, *BLOCK_TYPES):
            return torch.from_numpy(stored.values())
        rows = torch.from_numpy(stored.read()).to(self.device)
        if stored.kind in _FLOATS:
            return rows.view(_FLOATS[stored.kind])
        return BlockMatrix("blocks", rows, block_type=stored.kind).dequantized()

    def _latent_expansion(self, name: str, spec: LatentSpec, dtype: torch.dtype) -> Tensor:
        """Newer files hold the keys' rows apart from the values', and transposed."""
        keys = self.tensor(name.replace("kv_b", "k_b"), (spec.heads, spec.latent_rank, spec.plain_dim), dtype)
        values = self.tensor(name.replace("kv_b", "v_b"), (spec.heads, spec.value_dim, spec.latent_rank), dtype)
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def _in_model_order(self, module: str, source: Source, rows: Tensor) -> Tensor:
        """Rows of the wrong number are left for the check of the shape."""
        index, rest = split_layer(module)
        mixer = None if index is None else self._spec.layers[index].mixer
        if isinstance(mixer, DeltaSpec) and source.name.split(".")[2] in BY_KEY_HEAD:
            return _by_key_head(mixer, rest, rows)
        order = self._row_order(module)
        return rows if order is None or len(order) != len(rows) else rows[order.to(rows.device)]

    def _row_order(self, module: str) -> Tensor | None:
        """The file's row for each of the model's."""
        index, rest = split_layer(module)
        mixer = None if index is None else self._spec.layers[index].mixer
        if (
            isinstance(mixer, AttentionSpec)
            and self._architecture in _INTERLEAVED
            and rest in ("self_attn.q_proj", "self_attn.k_proj")
        ):
            heads = mixer.heads if rest == "self_attn.q_proj" else mixer.kv_heads
            return torch.arange(heads * mixer.head_dim).view(heads, -1, 2).mT.flatten()
        if not isinstance(mixer, DeltaSpec) or self._architecture not in _TILED:
            return None
        match rest.removeprefix("linear_attn."):
            case "in_proj_b" | "in_proj_a" | "A_log" | "dt_bias":
                return _value_order(mixer, 1)
            case "in_proj_z":
                return _value_order(mixer, mixer.value_dim)
            case "in_proj_qkv" | "conv1d":
                first = 2 * mixer.key_heads * mixer.key_dim
                return torch.cat([torch.arange(first), first + _value_order(mixer, mixer.value_dim)])
        return None

    def _column_order(self, module: str) -> Tensor | None:
        index, rest = split_layer(module)
        mixer = None if index is None or rest != "linear_attn.out_proj" else self._spec.layers[index].mixer
        if isinstance(mixer, DeltaSpec) and self._architecture in _TILED and mixer.value_heads > mixer.key_heads:
            return _value_order(mixer, mixer.value_dim)
        return None


def _by_key_head(spec: DeltaSpec, module: str, rows: Tensor) -> Tensor:
    """The module's rows, of a matrix that holds its neighbour's too."""
    share = spec.value_heads // spec.key_heads
    is_wide = module.endswith(("qkv", "z"))
    sizes = (spec.key_dim,) * 2 + (share * spec.value_dim,) * 2 if is_wide else (share, share)
    if len(rows) != spec.key_heads * sum(sizes):
        return rows
    first, second = sort_pieces(rows, sizes).tensor_split([len(rows) - spec.key_heads * sizes[-1]])
    return (first if module.endswith(("qkv", "b")) else second).contiguous()


def _value_order(spec: DeltaSpec, width: int) -> Tensor:
    """The file has each key head's first value head, then each one's second. The model keeps them together."""
    return torch.arange(spec.value_heads * width).view(-1, spec.key_heads, width).transpose(0, 1).flatten()
