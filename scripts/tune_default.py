"""Tune the default sampler's constants, and write them to expsamplers/methods/tunings.json.

Adam follows the gradient of the log error through whole runs of 5 to 20 calls, at guidance 1 to 7.5. The constants
for small latents start from plain values. Those for large latents start from the small ones, and are tuned on canvases.
The networks are `photos`, the even classes of `latents`, and CIFAR-10 with and without guidance. `shapes` and
`transformer` are kept out, and so are the benchmarks' seeds.

On one core, each kind of schedule takes about half an hour for small latents, and ten minutes for large ones.
"""

import json
import math
import random
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor
from tqdm import trange
from workloads.examples import SCHEDULES, SEED, Case, as_table, examples, run

import expsamplers as es
from expsamplers.evaluation.metrics import fine_amplitude
from expsamplers.methods import default

BUDGETS = {"small": (5, 6, 7, 7, 8, 9, 10, 10, 12, 14, 14, 20), "large": (7, 10, 10, 12, 14, 14, 20)}
SCALES = {"small": (1.0, 1.0, 2.5, 4.0, 7.5, 7.5), "large": (3.5, 3.5, 7.5)}
BLOCKS = (4, 8, 8)
CIFAR_SCALES = (1.0, 1.0, 2.5)
CIFAR_SHARE = {"low_top": 0.1, "high_top": 0.35, "pure_noise_top": 0.0}  # an ε network cannot start from pure noise

# σ/α at the ten calls of the grids that were optimised on real weights, by the size of the model's latent. They are
# Align Your Steps (arXiv:2404.14507) for Stable Diffusion and SDXL, and Optimal Steps (arXiv:2503.21774) for FLUX and,
# taking every second of its 20 calls, for Wan.
_ALIGNED = {
    size: [level.ratio for level in SCHEDULES["low_top"].levels(es.GRIDS[name](SCHEDULES["low_top"], 10))]
    for size, name in ((4 * 64 * 64, "ays"), (4 * 128 * 128, "ays_sdxl"))
}
PUBLISHED = {
    "low_top": _ALIGNED,
    "high_top": {},
    "pure_noise_top": {
        16 * 128 * 128: (312, 87, 54, 39, 28, 18, 11, 4.8, 1.2, 0.39),
        16 * 21 * 60 * 104: (math.inf, 199, 110, 76, 49, 36, 24, 13, 6.4, 1.2),
    },
}
# The loss for missing such a grid by a factor of e at every call. A canvas on Stable Diffusion's betas has its layout
# decided at the very top, which the real weights have not, so it takes more to hold that grid.
PUBLISHED_WEIGHT, STRONG_PUBLISHED_WEIGHT = 0.3, 1.0
DETAIL_WEIGHT = 1.0  # the loss for a canvas whose fine detail is too weak or too strong by a factor of e

SMALL_GRID = {"centre": 1.0, "width": 1.8, "last_of_ten": 0.08, "last_power": 2.0}
LAYOUT = {"layout_centre": 3.0, "layout_width": 1.0, "layout_share": 0.5, "layout_growth": 1.0}
# A third difference gained under 1%, and costs a step a quarter more memory traffic. Less than this costs 12% in error.
DAMPING = {
    "offset": 0.6, "last_reach": 0.25, "slope_length": 1.5, "slope_power": 0.0, "corrector_length": 1.0,
    "corrector_power": 0.0, "second_low": 0.0, "second_high": 0.0,
}  # fmt: skip
POSITIVE = {"width", "layout_width", "last_of_ten", "offset", "last_reach", "slope_length", "corrector_length"}


class Constants:
    """The free constants for one size of latent, as a vector: the unguided ones, and then the guided damping's."""

    def __init__(self, kind: str, size: str) -> None:
        self.kind, self.size = kind, size
        self.schedule, small = SCHEDULES[kind], default.TUNINGS[kind]["small"]
        if size == "small":
            unguided, guided = SMALL_GRID | DAMPING, DAMPING
        else:
            unguided = {name: small["unguided"][name] for name in SMALL_GRID | DAMPING} | LAYOUT
            guided = {name: small["guided"][name] for name in DAMPING}
            if kind != "pure_noise_top":  # nothing published says how these grow beyond SDXL's size
                del unguided["layout_growth"]
        self.names = [*unguided, *guided]
        values = [*unguided.values(), *guided.values()]
        self.start = np.array([math.log(v) if n in POSITIVE else v for n, v in zip(self.names, values, strict=True)])

    def corners(self, vector: np.ndarray, digits: int = 15) -> default.Corners:
        # A step in a damping constant moves the guided value too, as the second part of the vector is added to it.
        moves = dict(zip(self.names[: -len(DAMPING)], vector - self.start, strict=False))
        vector = vector + [*[0] * len(moves), *(moves[name] for name in DAMPING)]
        named = [
            (name, round(math.exp(value) if name in POSITIVE else float(value), digits))
            for name, value in zip(self.names, vector, strict=True)
        ]
        stored = default.TUNINGS[self.kind]
        unguided = {**stored["small"]["unguided"], **dict(named[: len(moves)])}
        unguided["layout_share"] = min(max(unguided["layout_share"], 0.0), 1.0)
        if self.size == "small":
            unguided["layout_centre"] = unguided["centre"]
        return {**stored, self.size: {"unguided": unguided, "guided": unguided | dict(named[len(moves) :])}}

    def table(self, vector: np.ndarray, steps: int, scale: float, size: int) -> np.ndarray:
        grid, method = default.default_for(self.schedule, scale, size, corners=self.corners(vector))
        levels = [*self.schedule.levels(grid(self.schedule, steps)), self.schedule.clean]
        return as_table(method.compile(self.schedule, levels))

    def differentiable_table(self, vector: Tensor, steps: int, scale: float, size: int) -> Tensor:
        """Compiling is cheap, so its derivatives are differences."""
        at = vector.detach().numpy()
        table = self.table(at, steps, scale, size)
        slopes = [(self.table(at + 1e-6 * unit, steps, scale, size) - table) / 1e-6 for unit in np.eye(len(at))]
        return torch.tensor(table) + torch.tensor(np.stack(slopes, -1)) @ (vector - vector.detach())


def distance_from_published(constants: Constants, vector: Tensor) -> Tensor | float:
    """The first call is at the top in any case. A small latent's grid is held near Stable Diffusion's too."""
    published = PUBLISHED[constants.kind] if constants.size == "large" or constants.kind == "low_top" else {}
    distances = []
    for size, ratios in published.items():
        ours = constants.differentiable_table(vector, 10, 1.0, size if constants.size == "large" else 1)[1:, 0]
        distances.append((ours.tan().log() - torch.tensor(ratios[1:]).log()).square().mean())
    return sum(distances) / max(len(distances), 1)


def draw_case(constants: Constants, chance: random.Random) -> tuple[Case, float]:
    """A case, and the guidance scale that the sampler is told."""
    kind, network = constants.kind, chance.choice(["photos", "latents"])
    if constants.size == "small":
        is_cifar = chance.random() < CIFAR_SHARE[kind]
        scale = chance.choice(CIFAR_SCALES if is_cifar else SCALES["small"])
        return Case(kind, "cifar" if is_cifar else network, scale), scale
    scale = chance.choice(SCALES["large"])
    # Hardly anyone runs a large model unguided. One that is told 1 has guidance built in, as FLUX.1-dev has.
    is_built_in = scale < 4 and chance.random() < 0.6
    return Case(kind, network, scale, chance.choice(BLOCKS)), 1.0 if is_built_in else scale


def tune(constants: Constants, iterations: int) -> default.Corners:
    chance = random.Random(SEED)
    vector = torch.tensor(constants.start, requires_grad=True)
    optimiser = torch.optim.Adam([vector], lr=0.04, betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    for _ in trange(iterations, mininterval=30, desc=constants.kind):
        case, told_scale = draw_case(constants, chance)
        steps = chance.choice(BUDGETS[constants.size])
        noise, labels, reference = examples(case)
        batch = chance.sample(range(len(noise)), 2 if case.network == "cifar" else 3 if case.block > 1 else 12)
        table = constants.differentiable_table(vector, steps, told_scale, noise[0].numel())
        result = run(table, case, noise[batch], labels[batch])
        errors = (result - reference[batch]).flatten(1).square().mean(1).sqrt()
        # Between the log of the mean, which a few images that branch off would decide, and the mean of the logs.
        loss = (errors + errors.mean().detach()).log().mean() * 2
        weight = STRONG_PUBLISHED_WEIGHT if case.kind == "low_top" and case.block > 1 else PUBLISHED_WEIGHT
        loss = loss + weight * distance_from_published(constants, vector)
        if case.block > 1:
            loss = loss + DETAIL_WEIGHT * (fine_amplitude(result) / fine_amplitude(reference[batch])).log().abs()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([vector], 2.0)
        optimiser.step()
        decay.step()
    return constants.corners(vector.detach().numpy(), digits=3)


@click.command(help=__doc__)
@click.argument("size", type=click.Choice(["small", "large"]))
@click.argument("kinds", nargs=-1, type=click.Choice(list(SCHEDULES)))
@click.option("--iterations", type=int, help="[default: 800 for small latents, and 240 for large ones]")
@click.option("--out", type=click.Path(path_type=Path), default=Path(default.__file__).with_name("tunings.json"))
def main(size: str, kinds: tuple[str, ...], iterations: int | None, out: Path) -> None:
    for kind in kinds or SCHEDULES:
        corners = tune(Constants(kind, size), iterations or (800 if size == "small" else 240))
        tunings = json.loads(out.read_bytes()) if out.exists() else default.TUNINGS
        out.write_text(json.dumps(tunings | {kind: corners}, indent=1) + "\n")


if __name__ == "__main__":
    main()
