"""One rank's share of an adapter."""

from everyflop.lora.adapter import Adapter
from everyflop.models.loading.sharded.reading import select
from everyflop.models.names import OTHER_MODALITIES
from everyflop.models.sharding.share import Share


def cut_adapter(adapter: Adapter, share: Share) -> Adapter:
    """Where a matrix is cut by columns, each rank's part of the adapter's sum goes through the same all-reduce."""
    factors = {}
    for module, (down, up) in adapter.factors.items():
        if module.startswith(share.spec.unused_tensors) and not module.startswith(OTHER_MODALITIES):
            continue
        if cut := share.cut(module):
            down, up = (select(down, cut, 1), up) if cut.columns else (down, select(up, cut, 0))
        factors[module] = down.clone(), up.clone()
    return Adapter(adapter.key, factors)
