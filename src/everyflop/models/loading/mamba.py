"""Loads a Mamba-2 layer."""

import torch

from everyflop.kernels.elementwise.norm import Norm
from everyflop.kernels.recurrent.state_space import ScanHeads
from everyflop.layers.mamba import Mamba
from everyflop.models.layer_specs import MambaSpec
from everyflop.models.linears import mamba_linears
from everyflop.models.loading.modules import ModuleLoader


def load_mamba(loader: ModuleLoader, layer_name: str, spec: MambaSpec, norm: Norm) -> Mamba:
    name = f"{layer_name}.mixer"
    inputs, output = map(loader.linear, mamba_linears(spec, loader.spec.hidden_size, layer_name))
    log_rates, step_bias, skips = (
        loader.tensor(f"{name}.{part}", spec.heads, dtype=torch.float32) for part in ("A_log", "dt_bias", "D")
    )
    return Mamba(
        norm=norm,
        inputs=inputs,
        taps=loader.tensor(f"{name}.conv1d.weight", spec.channels, 1, spec.conv_width)[:, 0].T.contiguous(),
        tap_bias=loader.tensor(f"{name}.conv1d.bias", spec.channels) if spec.conv_bias else None,
        heads=ScanHeads(log_rates.exp(), step_bias, skips),
        groups=spec.groups,
        group_norm=loader.norm(f"{name}.norm", spec.heads * spec.head_dim),
        output=output,
    )
