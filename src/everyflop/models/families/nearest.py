"""For a model that no family here runs, the family that is most like it."""

import re
from difflib import SequenceMatcher

from everyflop.models.families import FAMILIES, MULTIMODAL
from everyflop.models.fields import Fields

# Of two names without their endings. Below this, the likeness is chance.
_LEAST_LIKENESS = 0.75
# The first row with a field that the config sets decides.
_BY_FIELD = (
    ("deepseek_v3", ("kv_lora_rank",)),
    ("qwen3_next", ("linear_num_key_heads",)),
    ("nemotron_h", ("mamba_d_state", "ssm_state_size", "state_size")),
    ("qwen3_moe", ("num_experts", "num_local_experts", "n_routed_experts")),
    ("gpt2", ("n_embd",)),
)


def nearest_family(config: Fields, architecture: str) -> str:
    """The key of a family whose name is alike, or else whose layers are."""
    keys = {wrapper.architecture: wrapper.family for wrapper in MULTIMODAL.values()}
    keys |= {family.architecture: key for key, family in FAMILIES.items()}
    likeness = {known: SequenceMatcher(None, _stem(known), _stem(architecture[:80])).ratio() for known in keys}
    if likeness[best := max(reversed(likeness), key=likeness.__getitem__)] >= _LEAST_LIKENESS:
        return keys[best]
    text = config.nested("text_config") if config.get("text_config") else config
    return next((key for key, names in _BY_FIELD if any(map(text.get, names))), "llama")


def _stem(architecture: str) -> str:
    return re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$|_", "", architecture).lower()
