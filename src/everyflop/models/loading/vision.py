"""Builds a vision tower from its spec and a checkpoint."""

import math

import torch
from torch import Tensor

from everyflop.core.errors import ModelError
from everyflop.kernels.elementwise.layer_norm import LayerNorm
from everyflop.layers.encoder import Bounds, ClippedLinears, Projection
from everyflop.layers.linear import Linear
from everyflop.layers.projector import Merge, Normalize, Project, ProjectorStep, Standardize
from everyflop.models.linears import LinearSpec
from everyflop.models.loading.checkpoint import DummyCheckpoint
from everyflop.models.loading.encoder import load_encoder
from everyflop.models.loading.modules import ModuleLoader
from everyflop.models.vision.spec import MergeStep, NormStep, StandardizeStep, Step, VisionSpec, apart
from everyflop.models.vision.tower import VisionTower

# Older checkpoints store what the config already gives.
_DERIVED = ("position_ids", "inv_freq")


def load_tower(modules: ModuleLoader, spec: VisionSpec) -> VisionTower:
    """A module that the checkpoint stores quantised runs so."""
    tower = _TowerLoader(modules, spec).tower()
    if unread := [name for name in modules.checkpoint.unread() if spec.uses(name) and not name.endswith(_DERIVED)]:
        raise ModelError(f"The checkpoint holds {unread[0]}, which the vision tower in config.json has no place for.")
    return tower


class _TowerLoader:
    def __init__(self, modules: ModuleLoader, spec: VisionSpec) -> None:
        self._modules, self._spec, self._hidden = modules, spec, spec.encoder.hidden_size

    def tower(self) -> VisionTower:
        spec, positions = self._spec, self._positions()
        class_token = None
        if spec.class_token and positions is not None:
            class_token, positions = self.tensor(spec.class_token, 1, 1, self._hidden) + positions[0], positions[1:]
        if positions is not None and spec.positions:
            positions = positions.view(-1, spec.positions.side, self._hidden)
        return VisionTower(
            spec=spec,
            patch_embedding=self._patch_embedding(),
            positions=positions,
            class_token=class_token,
            input_norm=self._norm(spec.input_norm) if spec.input_norm else None,
            encoder=load_encoder(self, spec.encoder),
            projector=tuple(map(self._step, spec.projector)),
            deepstack=tuple(tuple(map(self._step, steps)) for _, steps in spec.deepstack),
        )

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._modules.tensor(name, *shape)

    def linear(self, linear_spec: LinearSpec) -> Projection:
        """One of the encoder's."""
        if not self._spec.encoder.clipped:
            return self._modules.linear(linear_spec)
        parts = apart(linear_spec)
        bounds = (tuple(self._bounds(part.name, side) for part in parts) for side in ("input", "output"))
        return ClippedLinears(tuple(map(self._modules.linear, parts)), *bounds)

    def _bounds(self, module: str, side: str) -> Bounds:
        checkpoint, name = self._modules.checkpoint, f"{module.removesuffix('.linear')}.{side}"
        if isinstance(checkpoint, DummyCheckpoint):
            return -math.inf, math.inf
        return checkpoint.view(f"{name}_min").item(), checkpoint.view(f"{name}_max").item()

    def _patch_embedding(self) -> Linear:
        modules, patches, linear_spec = self._modules, self._spec.patches, self._spec.patch_linear
        if patches.flat:
            return modules.linear(linear_spec)
        kernel = self.tensor(f"{patches.name}.weight", self._hidden, *patches.shape)
        return modules.linear(linear_spec, modules.dense(kernel.flatten(1)))

    def _positions(self) -> Tensor | None:
        if (positions := self._spec.positions) is None:
            return None
        if positions.by_axis:
            return self.tensor(positions.name, 2, positions.side, self._hidden)
        if self._spec.class_token:
            return self.tensor(positions.name, 1, positions.side**2 + 1, self._hidden)[0]
        return self.tensor(positions.name, positions.side**2, self._hidden)

    def _norm(self, step: NormStep) -> LayerNorm:
        if step.name is None:
            return LayerNorm(torch.ones(step.width, device=self._modules.checkpoint.device), None, step.eps, False)
        weight = self.tensor(f"{step.name}.weight", step.width)
        bias = self.tensor(f"{step.name}.bias", step.width) if step.centred else None
        return LayerNorm(weight.float() + step.offset if step.offset else weight, bias, step.eps, step.centred)

    def _step(self, step: Step) -> ProjectorStep:
        modules = self._modules
        if isinstance(step, NormStep):
            return Normalize(self._norm(step))
        if isinstance(step, MergeStep):
            return Merge(step.kind, self._spec.merge**2)
        if isinstance(step, StandardizeStep):
            return Standardize(step.gain, *(self.tensor(name, self._hidden).float() for name in step.names or ()))
        if not step.transposed:
            return Project(modules.linear(step.linear), step.activation)
        matrix = self.tensor(step.linear.name, step.linear.columns, step.linear.rows)
        return Project(Linear(modules.dense(matrix.T.contiguous())), step.activation)
