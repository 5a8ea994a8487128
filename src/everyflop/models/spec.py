"""A model as data. Families differ in these values, and share one decoder. No torch."""

from dataclasses import dataclass
from typing import NamedTuple

from everyflop.models.layer_specs import LayerSpec
from everyflop.models.quantized.formats import Quantization


class NormNames(NamedTuple):
    """Of a layer's norms in a checkpoint. With `after`, each block's output is normalised too."""

    mixer: str = "input_layernorm"
    feed: str = "post_attention_layernorm"
    after: tuple[str, str] | None = None


USUAL_NORMS = NormNames()


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_context: int
    tied_head: bool = False
    norm_names: NormNames = USUAL_NORMS
    # LayerNorm with a bias, in place of RMSNorm.
    centred_norms: bool = False
    # Those of a table of learned positions, which is added to the embeddings.
    position_rows: range | None = None
    # Added to the stored weights of norms.
    norm_offset: float = 0.0
    # Embeddings are multiplied by the root of their width.
    scaled_embedding: bool = False
    # Each layer ends by multiplying the residual with a stored number.
    layer_scalars: bool = False
    # The width of a second embedding that each layer has of the token.
    layer_input_size: int = 0
    logit_cap: float | None = None
    # Prefixes of tensors that a checkpoint may hold and generation has no use for.
    unused_tensors: tuple[str, ...] = ()
    multimodal: bool = False
    # Its activations pass float16's largest value.
    overflows_float16: bool = False
    checkpoint_dtype: str | None = None
    eos_token_ids: tuple[int, ...] = ()
    quantization: Quantization | None = None

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def rope_switch(self) -> int | None:
        return next((layer.mixer.rope.switch_length for layer in self.layers if layer.mixer.rope), None)

    @property
    def kv_elements_per_token(self) -> int:
        return sum(heads * size for layer in self.layers for heads, size in layer.mixer.paged)
