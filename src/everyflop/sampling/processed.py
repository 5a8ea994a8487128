"""The logits that a draw really used. The draw itself never forms them, so they are made only to be reported."""

import numpy as np
import torch
from torch import Tensor

from everyflop.core import device_state as words
from everyflop.core.step import Ints
from everyflop.hardware.transfer import upload


class ProcessedLogits:
    """It keeps the requests' settings on the host too, so that it sorts only if a row needs it, and never waits."""

    def __init__(self, requests: int) -> None:
        self._settings = np.zeros((requests, words.SETTINGS_WORDS), np.int32)

    def admit(self, state_writes: Ints) -> None:
        request_indices, columns, values = state_writes[:, state_writes[1] < words.SETTINGS_WORDS]
        self._settings[request_indices, columns] = values

    def __call__(self, edited: Tensor, drawn: Tensor, request_indices: Ints) -> Tensor:
        """Divide by the temperature in place, and make what was truncated -inf. A greedy row stays as it is."""
        own = self._settings[request_indices]
        temperature, top_p, min_p = own.view(np.float32)[:, [words.TEMPERATURE, words.TOP_P, words.MIN_P]].T
        sampled = temperature > 0
        top_k, min_p = own[:, words.TOP_K] * sampled, min_p * sampled
        temperature, top_p = (np.where(sampled, column, np.float32(1)) for column in (temperature, top_p))
        temperatures, *limits = (each[:, None] for each in upload(edited.device, temperature, top_k, top_p, min_p))
        logits = edited.div_(temperatures)
        if not (top_k.any() or min_p.any() or (top_p < 1).any()):
            return logits
        depth = logits.shape[1] if ((top_p < 1) & (top_k == 0)).any() else max(1, int(top_k.max()))
        floors = _floors(logits, depth, *limits)
        # The draw sums in another order, and at the very edge may have kept one token more.
        floors = floors.minimum(logits.gather(1, drawn.long()[:, None]))
        return logits.masked_fill_(logits < floors, -torch.inf)


def _floors(logits: Tensor, depth: int, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The lowest logit that each row keeps: by min-p, top-k and then top-p. None lies below the `depth` largest."""
    best = logits.topk(depth).values
    floors = best[:, :1] + min_p.log()
    floors = floors.maximum(best.gather(1, (top_k.long() - 1).clamp_(min=0)).where(top_k > 0, -torch.inf))
    total = logits.masked_fill(logits < floors, -torch.inf).logsumexp(1, keepdim=True)
    last = ((best - total).exp_().cumsum_(1) < top_p).sum(1, keepdim=True).clamp_(max=depth - 1)
    return floors.maximum(best.gather(1, last).where(top_p < 1, -torch.inf))
