"""How much of its images a client's update gives away under each defence, and what each defence costs."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from tqdm import tqdm

from everyflop.apps.federated.comparison import finished_run, summarise
from everyflop.apps.federated.config import Config, Defence, Privacy, as_plain, load_config
from everyflop.apps.federated.data import read_train_and_test
from everyflop.apps.federated.defence import defend
from everyflop.apps.federated.plots import draw_leakage, draw_leakage_scores
from everyflop.apps.federated.privacy import clip
from everyflop.apps.federated.randomness import public_rng
from everyflop.apps.federated.reconstruction import Observation, reconstruct, ssim
from everyflop.apps.federated.report import REPORT_VERSION, public_settings
from everyflop.apps.federated.secret_stream import KEY_BYTES, SecretStream
from everyflop.apps.federated.simulation import Simulation
from everyflop.apps.federated.task import Examples, Task
from everyflop.core.errors import InputError
from everyflop.support.files import write_json

SHOWN_IMAGES = 10
# Few large batches: what DP-SGD needs to do well, and far cheaper than the other rows' many small ones.
PRIVATE_RECIPE = {"rounds": 10, "local_epochs": 1, "batch_size": 64, "learning_rate": 0.5}


class Attack(NamedTuple):
    """Rebuild `images` images, `batch` to an update, in `steps` steps, once `after_rounds` have trained the model."""

    images: int
    batch: int
    steps: int
    after_rounds: int


def _defences(config: Config) -> dict[str, Config]:
    plain = replace(config, model=config.model or "mlp", defence=None, privacy=None)
    defence = config.defence or Defence()
    private = (
        {"privacy": config.privacy} if config.privacy_for("example") else {"privacy": Privacy(8), **PRIVATE_RECIPE}
    )
    variants = {
        "undefended": plain,
        "pruned": replace(plain, defence=replace(defence, kind="prune")),
        "DP-SGD": replace(plain, **private),
        "selective": replace(plain, defence=replace(defence, kind="selective")),
    }
    return {name: load_config(**as_plain(variant)) for name, variant in variants.items()}


def observe(task: Task, batch: Examples, noise_multiplier: float, stream: SecretStream) -> Observation:
    """What the server gets from a client that holds `batch` alone and takes one step: the worst case for the client."""
    config, parameters = task.config, list(task.parameters.values())
    task.model.eval().requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_(True)
    own = [
        torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True) for loss in task.losses(batch)
    ]
    gradients = torch.stack([torch.cat([piece.flatten() for piece in pieces]) for pieces in own])
    clip_norm, deviation = None, 0.0
    if config.privacy:
        clip_norm = config.privacy.clip_norm
        gradients, deviation = clip(gradients, clip_norm), noise_multiplier * clip_norm / len(batch)
    update = gradients.mean(dim=0)
    if deviation:
        update += deviation * stream.normal(len(update))
    if config.defence:
        update = defend(update, [parameter.shape for parameter in parameters], config.defence, stream)
    pieces = update.split([parameter.numel() for parameter in parameters])
    shaped = [piece.view_as(parameter) for piece, parameter in zip(pieces, parameters, strict=True)]
    return Observation(shaped, batch.targets, config.defence, clip_norm, deviation)


def best_match(guesses: list[Tensor], truth: Tensor) -> tuple[Tensor, Tensor]:
    """The guess nearest the truth, put in its order, and each image's SSIM. Choosing so favours the server."""
    matches = []
    for guess in guesses:
        scores = torch.stack([ssim(image.expand_as(guess), guess) for image in truth])
        rows, columns = linear_sum_assignment(scores.numpy(), maximize=True)
        matches.append((guess[columns], scores[rows, columns]))
    return max(matches, key=lambda match: float(match[1].mean()))


def _attack(config: Config, attack: Attack, bar: tqdm) -> dict[str, Tensor]:
    images, batch, steps, after_rounds = attack
    train, test = read_train_and_test(config)
    simulation = Simulation(config, train, test)
    task, victim = simulation.task, simulation.clients[0]
    if len(victim.examples) < images:
        raise InputError(f"The first client has {len(victim.examples)} images, fewer than the {images} asked for.")
    weights = task.initial_weights
    if after_rounds:
        earlier = Simulation(replace(config, rounds=after_rounds, defence=None, privacy=None), train, test)
        earlier.run()
        weights = earlier.coordinator.weights
    task.weights.copy_(weights)
    noise_multiplier = victim.record.ledger.noise_multiplier if victim.record.ledger else 0.0
    rng = public_rng(config.public_seed, "strangers")
    # This update is sent nowhere, so its noise may repeat with the seed.
    key = public_rng(config.public_seed, "key", "victim").bytes(KEY_BYTES)
    found: dict[str, list[Tensor]] = {"truth": [], "rebuilt": [], "ssim": [], "stranger_ssim": []}
    for number, indices in enumerate(torch.arange(images).split(batch)):
        secret = victim.examples[indices]
        seen = observe(task, secret, noise_multiplier, SecretStream(key, number))
        guesses = reconstruct(task.model, seen, tuple(secret.inputs.shape[1:]), steps)
        # The control: held-out images of the same classes, which this update knows nothing about.
        same_class = [(simulation.test.targets == label).nonzero().flatten().tolist() for label in secret.targets]
        strangers = simulation.test.inputs[[int(rng.choice(choices or [0])) for choices in same_class]]
        values = (secret.inputs, *best_match(guesses, secret.inputs), best_match(guesses, strangers)[1])
        for parts, value in zip(found.values(), values, strict=True):
            parts.append(value)
        bar.update(len(secret))
    return {name: torch.cat(parts) for name, parts in found.items()}


def measure_leakage(
    config: Config, attack: Attack, seeds: list[int], folder: Path, *, accuracy: bool, progress: bool = False
) -> dict[str, Any]:
    if read_train_and_test(config)[0].kind != "images" or config.model == "edges" or config.device != "cpu":
        raise InputError("Leakage is measured on the CPU, on images, with a model that learns from their pixels.")
    variants, rows = _defences(config), []
    pictures: dict[str, Tensor] = {}
    with tqdm(total=len(variants) * len(seeds) * attack.images, unit="image", disable=not progress) as bar:
        for name, variant in variants.items():
            bar.set_description(name)
            seeded = [replace(variant, seed=seed) for seed in seeds]
            results = [_attack(each, attack, bar) for each in seeded]
            found = {key: torch.cat([result[key] for result in results]) for key in results[0]}
            row = {
                "name": name,
                "ssim": float(found["ssim"].mean()),
                "ssim_by_seed": [float(result["ssim"].mean()) for result in results],
                "worst_ssim": float(found["ssim"].max()),
                "stranger_ssim": float(found["stranger_ssim"].mean()),
            }
            caption = f"{name}\nSSIM {row['ssim']:.2f}"
            if accuracy:
                summary = summarise(name, [finished_run(each, folder) for each in seeded])
                row |= {key: summary[key] for key in ("final_accuracy", "accuracies", "epsilon")}
                caption += f"\naccuracy {summary['final_accuracy']:.1%}"
            rows.append(row)
            pictures |= {"training images": found["truth"][:SHOWN_IMAGES], caption: found["rebuilt"][:SHOWN_IMAGES]}
    report = {"version": REPORT_VERSION, "seeds": seeds, **attack._asdict(), "defences": rows}
    report["config"] = public_settings(config)
    write_json(folder / "leakage.json", report)
    if config.public_data or config.data == Config().data:
        draw_leakage(pictures, folder / "leakage.png")
    else:
        draw_leakage_scores(rows, folder / "leakage.png")
    return report
