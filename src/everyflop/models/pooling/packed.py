"""One pass's sequences on the device, end to end, and what a model does with them."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from everyflop.hardware.roofline import Work


class Packed(NamedTuple):
    """All are int32, with one entry a token. `starts` is 0, and then the end of each sequence."""

    token_ids: Tensor
    positions: Tensor
    token_types: Tensor
    starts: Tensor


class Backbone(Protocol):
    def __call__(self, packed: Packed) -> Tensor:
        """Each token's last hidden state, normalised."""

    def work(self, lengths: np.ndarray) -> Work: ...
