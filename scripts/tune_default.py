"""Tune the default sampler's constants, and write them as the latest edition in expsamplers/methods/tunings.json.

For each kind of schedule, Adam follows the gradient of the log error through whole runs of 5 to 20 calls, at guidance
1 to 7.5. It starts from plain values, not from an earlier edition. The networks are `photos`, the even classes of
`latents`, and CIFAR-10 with and without guidance. `shapes` is kept out, and so are the benchmarks' seeds.
Each kind takes about half an hour on one core.
"""

import functools
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cifar_model
import click
import numpy as np
import small_model
import torch
from torch import Tensor
from tqdm import trange
from workloads import CACHE

import expsamplers as es
from expsamplers.methods import default
from expsamplers.planning.derivation import HISTORY

SEED = 5000
BUDGETS = (5, 6, 7, 7, 8, 9, 10, 10, 12, 14, 14, 20)
SCALES = (1.0, 1.0, 2.5, 4.0, 7.5, 7.5)
CIFAR_SCALES = (1.0, 1.0, 2.5)
REFERENCE_STEPS = 60
SCHEDULES = {
    "low_top": es.DiscreteVP.named("scaled_linear", 0.00085, 0.012),
    "high_top": es.DiscreteVP.named(),
    "pure_noise_top": es.FlowMatching(shift=3.0, t_min=3.0, t_max=1000.0),
}
CIFAR_SHARE = {"low_top": 0.1, "high_top": 0.35, "pure_noise_top": 0.0}  # an ε network cannot start from pure noise
# The grids of Align Your Steps are the only evidence from Stable Diffusion's weights. This is the loss for missing
# their mean by a factor of e at every call.
PUBLISHED_WEIGHT = {"low_top": 0.3, "high_top": 0.0, "pure_noise_top": 0.0}

GRID_START = {"centre": 1.0, "width": 1.8, "last_of_ten": 0.08, "last_power": 2.0}
# A third difference gained under 1%, and costs a step a quarter more memory traffic. Less than this costs 12% in error.
DAMPING_START = {
    "offset": 0.6, "last_reach": 0.25, "slope_length": 1.5, "slope_power": 0.0, "corrector_length": 1.0,
    "corrector_power": 0.0, "second_low": 0.0, "second_high": 0.0,
}  # fmt: skip
POSITIVE = {"width", "last_of_ten", "offset", "last_reach", "slope_length", "corrector_length"}

Denoiser = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""x0 from a unit state, its angle, the labels and the guidance scale."""


class Examples(NamedTuple):
    noise: Tensor
    labels: Tensor
    reference: Tensor


@functools.cache
def denoiser(name: str) -> Denoiser:
    if name == "cifar":
        unet, schedule = cifar_model.load().unet.requires_grad_(False), SCHEDULES["high_top"]

        def from_epsilon(x: Tensor, angle: Tensor, labels: Tensor, scale: float) -> Tensor:
            t, nearby = schedule.time(np.tan(angle.item() - np.array([0, 1e-5])))
            t = t + (t - nearby) / 1e-5 * (angle - angle.detach())
            return (x - angle.sin() * cifar_model.predict_epsilon(unet, x, t.float(), scale)) / angle.cos()

        return from_epsilon
    network = small_model.NETWORKS[name]
    unet = network.load().requires_grad_(False)

    def from_v(x: Tensor, angle: Tensor, labels: Tensor, scale: float) -> Tensor:
        def model(x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
            return small_model.predict_v(unet, x, angle.float(), labels)

        v = es.Guidance(model, labels, torch.tensor(network.classes), scale)(x, labels)
        return angle.cos() * x - angle.sin() * v

    return from_v


def as_table(plan: es.Plan) -> np.ndarray:
    """For each call: its angle, and its row for unit states, padded with zeros."""
    table = np.zeros((len(plan.rows), 2 + HISTORY))
    for entry, row, start, end in zip(table, plan.rows, plan.levels, plan.levels[1:], strict=False):
        entry[: 2 + len(row.b)] = start.angle, row.a * start.norm / end.norm, *(b / end.norm for b in row.b)
    return table


def run(table: Tensor, name: str, x: Tensor, labels: Tensor, scale: float) -> Tensor:
    """A run through which gradients reach the rows and the levels, which the engine takes as constants."""
    history: list[Tensor] = []
    for angle, a, *b in table:
        history.insert(0, denoiser(name)(x, angle, labels, scale))
        x = a * x + sum(weight * x0 for weight, x0 in zip(b, history, strict=False))
    return x


@functools.cache
def examples(kind: str, name: str, scale: float) -> Examples:
    path = CACHE / f"tuning-{kind}-{name}-{scale}.pt"
    if not path.exists():
        network, schedule = small_model.NETWORKS.get(name), SCHEDULES[kind]
        shape = (216, network.channels, 16, 16) if network else (24, 3, 32, 32)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(SEED + int(10 * scale)))
        labels = torch.tensor(np.resize(network.labels(for_test=False) if network else [0], len(noise)))
        levels = [*schedule.levels(es.GRIDS["logistic"](schedule, REFERENCE_STEPS)), schedule.clean]
        table = torch.tensor(as_table(es.METHODS["unipc_2"].compile(schedule, levels)))
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([noise, labels, run(table, name, noise, labels, scale)], path)
    return Examples(*torch.load(path))


class Constants:
    """The free constants as one vector: the grid's, the unguided damping's, and what guidance adds to those."""

    def __init__(self, kind: str, frozen: tuple[str, ...]) -> None:
        self.kind, self.damping = kind, [name for name in DAMPING_START if not name.startswith(frozen)]
        starts = [*GRID_START.items(), *((name, DAMPING_START[name]) for name in self.damping)]
        self.start = np.array(
            [math.log(v) if name in POSITIVE else v for name, v in starts] + [0.0] * len(self.damping)
        )

    def tuning(self, vector: np.ndarray, digits: int = 15) -> default.Tuning:
        def named(names: list[str], values: np.ndarray) -> dict[str, float]:
            return {
                n: round(math.exp(v) if n in POSITIVE else float(v), digits) for n, v in zip(names, values, strict=True)
            }

        grid, unguided, added = np.split(vector, [len(GRID_START), len(GRID_START) + len(self.damping)])
        return default.Tuning(
            **named(list(GRID_START), grid),
            first_over_second=3.0 * (self.kind == "high_top"),
            low_shift=0.25,
            unguided=named(self.damping, unguided),
            guided=named(self.damping, unguided + added),
        )

    def table(self, vector: np.ndarray, steps: int, scale: float) -> np.ndarray:
        tuning, schedule = self.tuning(vector), SCHEDULES[self.kind]
        levels = [*schedule.levels(tuning.grid(schedule, steps)), schedule.clean]
        return as_table(tuning.method(schedule, scale).compile(schedule, levels))

    def differentiable_table(self, vector: Tensor, steps: int, scale: float) -> Tensor:
        """Compiling is cheap, so its derivatives are differences."""
        at = vector.detach().numpy()
        table = self.table(at, steps, scale)
        slopes = np.stack([(self.table(at + 1e-6 * unit, steps, scale) - table) / 1e-6 for unit in np.eye(len(at))], -1)
        return torch.tensor(table) + torch.tensor(slopes) @ (vector - vector.detach())


def distance_from_published(constants: Constants, vector: Tensor) -> Tensor:
    schedule = SCHEDULES[constants.kind]
    published = np.mean(
        [[-level.log_snr for level in schedule.levels(es.GRIDS[name](schedule, 10))] for name in ("ays", "ays_sdxl")], 0
    )
    ours = constants.differentiable_table(vector, 10, 1.0)[:, 0].tan().log()
    return (ours - torch.tensor(published)).square().mean()


def tune(constants: Constants, iterations: int, cifar_share: float) -> default.Tuning:
    chance, kind = random.Random(SEED), constants.kind
    vector = torch.tensor(constants.start, requires_grad=True)
    optimiser = torch.optim.Adam([vector], lr=0.04, betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    for _ in trange(iterations, mininterval=30, desc=kind):
        name = "cifar" if chance.random() < cifar_share else chance.choice(["photos", "latents"])
        scale, steps = chance.choice(CIFAR_SCALES if name == "cifar" else SCALES), chance.choice(BUDGETS)
        noise, labels, reference = examples(kind, name, scale)
        batch = chance.sample(range(len(noise)), 2 if name == "cifar" else 12)
        result = run(constants.differentiable_table(vector, steps, scale), name, noise[batch], labels[batch], scale)
        errors = (result - reference[batch]).flatten(1).square().mean(1).sqrt()
        # Between the log of the mean, which a few images that branch off would decide, and the mean of the logs.
        loss = (errors + errors.mean().detach()).log().mean() * 2
        if PUBLISHED_WEIGHT[kind]:
            loss = loss + PUBLISHED_WEIGHT[kind] * distance_from_published(constants, vector)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([vector], 2.0)
        optimiser.step()
        decay.step()
    return constants.tuning(vector.detach().numpy(), digits=3)


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(SCHEDULES)))
@click.option("--iterations", default=800, show_default=True)
@click.option("--without", multiple=True, help="Leave out the terms whose constants begin so, such as 'corrector'.")
@click.option("--cifar/--no-cifar", default=True)
@click.option("--out", type=click.Path(path_type=Path), default=Path(default.__file__).with_name("tunings.json"))
def main(kinds: tuple[str, ...], iterations: int, without: tuple[str, ...], cifar: bool, out: Path) -> None:
    for kind in kinds or SCHEDULES:
        tuning = tune(Constants(kind, without), iterations, CIFAR_SHARE[kind] * cifar)
        editions = json.loads(out.read_bytes()) if out.exists() else default.EDITIONS
        editions[str(default.LATEST_TUNING)][kind] = tuning._asdict()
        out.write_text(json.dumps(editions, indent=1) + "\n")


if __name__ == "__main__":
    main()
