"""The names that a written checkpoint uses: the source's own, which other engines expect of its architecture."""

import re

from everyflop.models.loading.checkpoint import Checkpoint
from everyflop.models.spec import ModelSpec

_LAYERS = "model.layers."


class Naming:
    """Everything that it is given is a plain name, as in models/names.py."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint, self._unused = checkpoint, spec.unused_tensors
        first = next((name for name in checkpoint.unread() if name.startswith(_LAYERS)), None)
        self._layers = checkpoint.published_name(first).removesuffix(first[len(_LAYERS) :]) if first else _LAYERS
        self._is_mixtral = any(layer.experts and layer.experts.naming == "mixtral" for layer in spec.layers)
        self._skipped = {"lm_head"} | ({_anywhere("lm_head") + "$"} if spec.multimodal else set())

    @property
    def skipped(self) -> list[str]:
        """The config's patterns for the modules that were copied."""
        return sorted(self._skipped)

    def written(self, name: str) -> str:
        if name.startswith(_LAYERS):
            return self._layers + self._usual(name).removeprefix(_LAYERS)
        return self._checkpoint.published_name(name)

    def note_copy(self, name: str, dimensions: int) -> None:
        module = self._usual(name).removesuffix(".weight")
        if prefix := next((prefix for prefix in self._unused if name.startswith(prefix)), None):
            self._skipped.add(_anywhere(prefix))
        elif dimensions == 2 and name.endswith(".weight") and "embed" not in name:
            # Engines rename the prefixes before they match the patterns, each in its own way.
            self._skipped.add(module if self._layers == _LAYERS else _anywhere(module) + "$")

    def _usual(self, name: str) -> str:
        """A Mixtral that was saved with stacked experts has another name for its routers too."""
        return name.replace(".mlp.gate.", ".block_sparse_moe.gate.") if self._is_mixtral else name


def _anywhere(name: str) -> str:
    return r"re:.*\b" + re.escape(name.removeprefix("model."))
