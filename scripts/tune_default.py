"""Tune the default sampler's constants, and write them to expsamplers/solvers/tunings.json.

Adam follows the gradient of the log error through whole runs of 5 to 20 calls, at guidance 1 to 7.5. It has three
stages, each of which starts from the result of those before:

  small   For small latents, from plain values: one grid, and the damping with and without guidance.
  guided  For small latents under guidance: a grid of their own, and the damping again. Only schedules with a high top
          take this stage. SDXL's base and refiner must share a grid at any two scales, and for flows the gain on these
          networks is lost on others.
  large   For large latents, on canvases.

The networks are `photos`, the even classes of `latents`, and CIFAR-10 with and without guidance. `shapes` and
`transformer` are kept out, and so are the benchmarks' seeds.

On one core, each kind of schedule takes about half an hour for the first stage, and ten minutes for each other.
"""

import json
import math
import random
from pathlib import Path

import click
import numpy as np
import torch
from measures import fine_amplitude
from torch import Tensor
from tqdm import trange
from workloads.examples import SCHEDULES, SEED, Case, as_table, examples, run

import expsamplers as es
from expsamplers.solvers import default

ITERATIONS = {"small": 800, "guided": 160, "large": 240}
BUDGETS = {"small": (5, 6, 7, 7, 8, 9, 10, 10, 12, 14, 14, 20), "guided": (6, 7, 10, 10, 14)}
BUDGETS["large"] = (7, 10, 10, 12, 14, 14, 20)
SCALES = {"small": (1.0, 1.0, 2.5, 4.0, 7.5, 7.5), "guided": (4.0, 7.5), "large": (3.5, 3.5, 7.5)}
BLOCKS = (4, 8, 8)
CIFAR_SCALES = {"small": (1.0, 1.0, 2.5), "guided": (2.5,)}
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
    """A stage's free constants as one vector: moves that both corners share, and then moves of the guided one alone."""

    def __init__(self, kind: str, stage: str) -> None:
        self.kind, self.stage, self.schedule = kind, stage, SCHEDULES[kind]
        self.origin = {key: dict(values) for key, values in default.TUNINGS[kind]["small"].items()}
        self.shared, self.guided = [*SMALL_GRID, *DAMPING], [*DAMPING]
        if stage == "guided":
            self.shared, self.guided = [], self.shared
        # Only for flows does anything published say how the grid grows beyond a large latent.
        layout = {name: value for name, value in LAYOUT.items() if name != "layout_growth" or kind == "pure_noise_top"}
        self.shared += layout if stage == "large" else []
        for values in self.origin.values():
            values.update({"small": SMALL_GRID | DAMPING, "guided": {}, "large": layout}[stage])
            if stage == "large":
                values.update({name: self.origin["unguided"][name] for name in SMALL_GRID})

    def corners(self, vector: np.ndarray, digits: int = 15) -> default.Corners:
        def moved(values: dict[str, float], names: list[str], moves: np.ndarray) -> dict[str, float]:
            for name, move in zip(names, moves.tolist(), strict=True):
                values = values | {name: values[name] * math.exp(move) if name in POSITIVE else values[name] + move}
            values["layout_share"] = min(max(values["layout_share"], 0.0), 1.0)
            return {name: round(value, digits) for name, value in values.items()}

        shared, own = np.split(vector, [len(self.shared)])
        tuned = {key: moved(values, self.shared, shared) for key, values in self.origin.items()}
        tuned["guided"] = moved(tuned["guided"], self.guided, own)
        stored = default.TUNINGS[self.kind]
        if self.stage == "large":
            return {**stored, "large": tuned}
        # Until they are tuned, large latents have the constants of small ones.
        return {"small": tuned, "large": tuned if stored["large"] == stored["small"] else stored["large"]}

    def table(self, vector: np.ndarray, steps: int, scale: float, size: int) -> np.ndarray:
        sampler = default.default_for(self.schedule, scale, size, corners=self.corners(vector))
        levels = [*self.schedule.levels(sampler.grid(self.schedule, steps)), self.schedule.clean]
        return as_table(sampler.method.compile(self.schedule, levels))

    def differentiable_table(self, vector: Tensor, steps: int, scale: float, size: int) -> Tensor:
        """Compiling is cheap, so its derivatives are differences."""
        at = vector.detach().numpy()
        table = self.table(at, steps, scale, size)
        slopes = [(self.table(at + 1e-6 * unit, steps, scale, size) - table) / 1e-6 for unit in np.eye(len(at))]
        return torch.tensor(table) + torch.tensor(np.stack(slopes, -1)) @ (vector - vector.detach())


def distance_from_published(constants: Constants, vector: Tensor) -> Tensor | float:
    """The first call is at the top in any case. A small latent's grid is held near Stable Diffusion's too."""
    published = PUBLISHED[constants.kind] if constants.stage == "large" or constants.kind == "low_top" else {}
    distances = []
    for size, ratios in published.items():
        ours = constants.differentiable_table(vector, 10, 1.0, size if constants.stage == "large" else 1)[1:, 0]
        distances.append((ours.tan().log() - torch.tensor(ratios[1:]).log()).square().mean())
    return sum(distances) / max(len(distances), 1)


def draw_case(constants: Constants, chance: random.Random) -> tuple[Case, float]:
    """A case, and the guidance scale that the sampler is told."""
    kind, network = constants.kind, chance.choice(["photos", "latents"])
    if (stage := constants.stage) != "large":
        is_cifar = chance.random() < CIFAR_SHARE[kind]
        scale = chance.choice(CIFAR_SCALES[stage] if is_cifar else SCALES[stage])
        return Case(kind, "cifar" if is_cifar else network, scale), scale
    scale = chance.choice(SCALES["large"])
    # Hardly anyone runs a large model unguided. One that is told 1 has guidance built in, as FLUX.1-dev has.
    is_built_in = scale < 4 and chance.random() < 0.6
    return Case(kind, network, scale, chance.choice(BLOCKS)), 1.0 if is_built_in else scale


def tune(constants: Constants, iterations: int) -> default.Corners:
    chance = random.Random(SEED)
    vector = torch.zeros(len(constants.shared + constants.guided), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([vector], lr=0.04, betas=(0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    for _ in trange(iterations, mininterval=30, desc=constants.kind):
        case, told_scale = draw_case(constants, chance)
        steps = chance.choice(BUDGETS[constants.stage])
        noise, labels, reference = examples(case)
        images = (2 if case.scale == 1 else 1) if case.network == "cifar" else 3 if case.block > 1 else 12
        batch = chance.sample(range(len(noise)), images)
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
@click.argument("stage", type=click.Choice(list(ITERATIONS)))
@click.argument("kinds", nargs=-1, type=click.Choice(list(SCHEDULES)))
@click.option("--iterations", type=int, help=f"[default: {ITERATIONS}]")
@click.option("--out", type=click.Path(path_type=Path), default=Path(default.__file__).with_name("tunings.json"))
def main(stage: str, kinds: tuple[str, ...], iterations: int | None, out: Path) -> None:
    for kind in kinds or [each for each in SCHEDULES if stage != "guided" or each == "high_top"]:
        corners = tune(Constants(kind, stage), iterations or ITERATIONS[stage])
        tunings = json.loads(out.read_bytes()) if out.exists() else default.TUNINGS
        out.write_text(json.dumps(tunings | {kind: corners}, indent=1) + "\n")


if __name__ == "__main__":
    main()
