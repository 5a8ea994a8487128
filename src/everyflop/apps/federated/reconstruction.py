"""Rebuild a client's images from its update, as a curious server could, knowing the defence and the labels."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everyflop.apps.federated.config import Defence
from everyflop.apps.federated.defence import leading_directions

SMOOTHNESS_WEIGHTS = (0.02, 0.2)
PRIOR_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 1.0)
INK_WEIGHT = 0.3
GATE_SOFTNESS = 0.15


@dataclass(frozen=True)
class Observation:
    """The mean gradient that an update amounts to, a tensor for each parameter, and all that was done to it."""

    gradients: list[Tensor]
    labels: Tensor
    defence: Defence | None = None
    clip_norm: float | None = None
    noise_deviation: float = 0.0


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Structural similarity (Wang et al., 2004) of each pair of [1, height, width] images with pixels from 0 to 1.

    The window is Gaussian with deviation 1.5, 11 wide or as wide as the image allows.
    """
    width = min(11, *(side - 1 + side % 2 for side in first.shape[-2:]))
    bell = torch.exp(-((torch.arange(width).double() - width // 2) ** 2) / (2 * 1.5**2))
    window = (bell.outer(bell) / bell.sum() ** 2)[None, None]
    x, y = first.double(), second.double()
    mean_x, mean_y, xx, yy, xy = (functional.conv2d(image, window) for image in (x, y, x * x, y * y, x * y))
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * (xy - mean_x * mean_y) + 0.03**2) / (xx + yy - mean_x**2 - mean_y**2 + 0.03**2)
    return (brightness * structure).mean(dim=(1, 2, 3))


class _SoftGate(torch.autograd.Function):
    """ReLU's exact slope, with a smooth derivative: which units were on is a clue that descent can then follow."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        return (inputs > 0).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (inputs,) = context.saved_tensors
        return gradient / (1 + 2 * inputs.abs()).square()


class _SoftGatedRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        return inputs.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * _SoftGate.apply(*context.saved_tensors)


class _Mismatch:
    """How unlikely the observation is if a guess is right, given the defence. 1 is what a gradient of zero scores."""

    def __init__(self, seen: Observation) -> None:
        self._seen = [gradient.flatten(1) if gradient.dim() > 1 else gradient[:, None] for gradient in seen.gradients]
        self._defence = seen.defence
        self._noisy = [
            self._noisy_directions(matrix) if gradient.dim() > 1 else None
            for matrix, gradient in zip(self._seen, seen.gradients, strict=True)
        ]
        everything = torch.cat([matrix.flatten() for matrix in self._seen])
        self._smallest_kept = float(everything[everything != 0].abs().min()) if everything.any() else 0.0
        self._scale = 1.0
        noise_energy = seen.noise_deviation**2 * len(everything)
        energy = float(self([torch.zeros_like(matrix) for matrix in self._seen]))
        # Noise that no guess can explain is left out of the scale, or the prior would drown what can be.
        self._scale = seen.clip_norm**2 / len(seen.labels) if seen.clip_norm and noise_energy else max(energy, 1e-30)

    def _noisy_directions(self, matrix: Tensor) -> Tensor | None:
        """The noise stays in the span of the directions that it covers, so the update gives them away."""
        if self._defence and self._defence.kind == "selective":
            return leading_directions(matrix, self._defence.directions)[0]
        return None

    def __call__(self, gradients: list[Tensor]) -> Tensor:
        total = torch.zeros(())
        for gradient, seen, noisy in zip(gradients, self._seen, self._noisy, strict=True):
            residual = gradient.view_as(seen) - seen
            if self._defence and self._defence.kind == "prune":
                # Of a pruned value, all that is known is that it was smaller than any that was kept.
                residual = residual.where(seen != 0, functional.softshrink(residual, self._smallest_kept))
            energy = residual.square().sum()
            if self._defence and noisy is not None:
                # What was sent untouched is trusted in full, and what was covered by its share of signal.
                outputs, inputs = seen.shape
                trust = 1 / (1 + inputs * self._defence.input_noise**2) / (1 + outputs * self._defence.output_noise**2)
                energy = energy - (1 - trust) * (noisy.T @ residual).square().sum()
            total = total + energy
        return total / self._scale


def reconstruct(model: nn.Module, seen: Observation, shape: tuple[int, ...], steps: int) -> list[Tensor]:
    """Several guesses at the batch, each [examples, *shape]: closed forms first, then gradient matching."""
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.forward = _SoftGatedRelu.apply  # type: ignore[method-assign]
    guesses = _read_off_first_layer(seen, shape) + _match_activations(model, seen, shape, steps)
    mismatch = _Mismatch(seen)
    start = torch.rand(len(seen.labels), *shape, generator=torch.Generator().manual_seed(0)) * 0.2
    return guesses + [_match_gradients(model, seen, mismatch, start, weight, steps) for weight in SMOOTHNESS_WEIGHTS]


def _read_off_first_layer(seen: Observation, shape: tuple[int, ...]) -> list[Tensor]:
    """For one example, each row of a dense first layer's gradient is the image times that row's bias gradient."""
    if len(seen.labels) > 1 or len(seen.gradients) < 2:
        return []
    weight, bias = seen.gradients[:2]
    if weight.shape != (len(bias), torch.Size(shape).numel()):
        return []
    if seen.defence and seen.defence.kind == "prune":
        row = weight[weight.norm(dim=1).argmax()].abs()
        image = row / row.max().clamp(min=1e-30)
    else:
        image = bias @ weight / bias.square().sum().clamp(min=1e-30)
    image = image.view(1, *shape)
    blurred = [image]
    for _ in range(4):
        blurred.append(functional.avg_pool2d(blurred[-1], 3, stride=1, padding=1))
    return [(guess - floor).clamp(0, 1) for guess in blurred for floor in (0.0, 0.2)]


def _match_gradients(
    model: nn.Module, seen: Observation, mismatch: _Mismatch, start: Tensor, smoothness: float, steps: int
) -> Tensor:
    images = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([images])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.15 * (1 - step / steps)
        roughness = images.diff(dim=-1).abs().mean() + images.diff(dim=-2).abs().mean()
        loss = mismatch(_gradients(model, images, seen)) + smoothness * (roughness + images.mean())
        (images.grad,) = torch.autograd.grad(loss, images)
        optimizer.step()
        with torch.no_grad():
            images.nan_to_num_().clamp_(0, 1)
    return images.detach()


def _gradients(model: nn.Module, images: Tensor, seen: Observation) -> list[Tensor]:
    """What the client would have computed from `images`, before any noise."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = functional.cross_entropy(model(images), seen.labels, reduction="none")
    if seen.clip_norm is None:
        return list(torch.autograd.grad(losses.mean(), parameters, create_graph=True, materialize_grads=True))
    clipped = []
    for loss in losses:
        own = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
        norm = (torch.stack([piece.square().sum() for piece in own]).sum() + 1e-20).sqrt()
        clipped.append([piece * (seen.clip_norm / norm).clamp(max=1) / len(losses) for piece in own])
    return [sum(pieces[1:], pieces[0]) for pieces in zip(*clipped, strict=True)]


def _match_activations(model: nn.Module, seen: Observation, shape: tuple[int, ...], steps: int) -> list[Tensor]:
    """Made for the selective defence, from all that it leaves of one example's pass through a stack of dense layers.

    Each layer's update gives its input, and the error at its output, up to noise of a known size. The errors hint at
    which units were on. The guess is the likeliest image under all of these.
    """
    layers = list(model) if isinstance(model, nn.Sequential) else []
    dense = [layer for layer in layers if isinstance(layer, nn.Linear)]
    selective = seen.defence if seen.defence and seen.defence.kind == "selective" else None
    if not selective or len(seen.labels) > 1 or 2 * len(dense) != len(seen.gradients):
        return []
    clues = {
        layer: _LayerClues.read(weight, bias, selective)
        for layer, weight, bias in zip(dense, seen.gradients[::2], seen.gradients[1::2], strict=True)
    }
    priors = torch.tensor(PRIOR_WEIGHTS)
    images = torch.full((len(priors), *shape), 0.1, requires_grad=True)
    optimizer = torch.optim.Adam([images])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / steps)
        roughness = images.diff(dim=-1).abs().sum((1, 2, 3)) + images.diff(dim=-2).abs().sum((1, 2, 3))
        loss = priors @ (roughness + INK_WEIGHT * images.sum((1, 2, 3)))
        (images.grad,) = torch.autograd.grad(loss + _surprise(layers, clues, images, int(seen.labels)), images)
        optimizer.step()
        with torch.no_grad():
            images.nan_to_num_().clamp_(0, 1)
    found = images.detach()
    softened = functional.avg_pool2d(found, 3, stride=1, padding=1)
    brightened = softened / softened.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-6)
    return list(torch.cat([found, softened, brightened]).split(1))


@dataclass(frozen=True)
class _LayerClues:
    inputs: Tensor
    input_variance: float
    errors: Tensor
    error_variance: float

    @staticmethod
    def read(weight: Tensor, bias: Tensor, defence: Defence) -> "_LayerClues":
        inputs = (bias.double() @ weight.double() / bias.double().square().sum().clamp(min=1e-300)).float()

        def noise_in(values: Tensor, noise: float) -> float:
            ratio = len(values) * noise**2
            return float(values.square().mean()) * (ratio + 0.01) / (1 + ratio) + 1e-20

        return _LayerClues(inputs, noise_in(inputs, defence.input_noise), bias, noise_in(bias, defence.output_noise))


def _surprise(layers: list[nn.Module], clues: dict[nn.Linear, _LayerClues], images: Tensor, label: int) -> Tensor:
    """The negative log-likelihood of the clues, summed over the guesses in `images`."""
    total, values, outputs = torch.zeros(()), images, {}
    for layer in layers:
        inputs, values = values, layer(values)
        if isinstance(layer, nn.Linear):
            total = total + (inputs - clues[layer].inputs).square().sum() / (2 * clues[layer].input_variance)
            outputs[layer] = values
    *hidden, above = outputs
    errors = values.softmax(dim=1) - functional.one_hot(torch.tensor(label), values.shape[1])
    total = total + (errors - clues[above].errors).square().sum() / (2 * clues[above].error_variance)
    for layer in reversed(hidden):
        clue, if_on = clues[layer], errors.detach() @ above.weight.detach()
        evidence_for_on = (clue.errors.square() - (clue.errors - if_on).square()) / (2 * clue.error_variance)
        margin = outputs[layer] / (layer.weight.detach().norm(dim=1) * GATE_SOFTNESS)
        on, off = torch.special.log_ndtr(margin), torch.special.log_ndtr(-margin)
        total = total - torch.logaddexp(on + evidence_for_on.clamp(-10, 10), off).sum()
        errors, above = if_on * (margin > 0), layer
    return total
