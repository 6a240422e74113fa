"""The images that constants are tuned on, and runs through which gradients flow. No benchmark uses their seeds."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import expsamplers as es
from expsamplers.solvers.derivation import HISTORY
from expsamplers.solvers.request import Request
from workloads import cifar
from workloads.canvas import Canvas
from workloads.networks import NETWORKS, SIZE
from workloads.settings import CACHE, SMALL, Setting

SEED = 5000
SCHEDULES = {
    "low_top": es.DiscreteVP.named("scaled_linear", 0.00085, 0.012),
    "high_top": es.DiscreteVP.named(),
    "pure_noise_top": es.FlowMatching(shift=3.0, t_min=3.0, t_max=1000.0),
}

Denoiser = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""x0 from a unit state, its angle, the labels and the guidance scale."""


class Case(NamedTuple):
    """A key of `SCHEDULES`, a network, a guidance scale, and a canvas's blocks."""

    kind: str
    network: str
    scale: float
    block: int = 1


class Examples(NamedTuple):
    noise: Tensor
    labels: Tensor
    reference: Tensor


DEVELOPMENT = [
    *(each for each in SMALL if each.network != "shapes"),
    Setting("latents", "flux", 3.5, 8),
    Setting("photos", "flux", 3.5, 4),
    Setting("photos", "wan", 7.5, 8),
    Setting("latents", "sdxl", 7.5, 8),
]
"""The workloads that calibration's constants are chosen on."""


def case_of(setting: Setting) -> Case:
    kind = "low_top" if setting.kind in ("epsilon", "sdxl") else "pure_noise_top"
    return Case(kind, setting.network, setting.scale, setting.block)


def request_for(setting: Setting, steps: int) -> Request:
    """What the setting's pipeline would ask for."""
    case = case_of(setting)
    guidance = 1.0 if setting.kind == "flux" else setting.scale
    return Request(SCHEDULES[case.kind], steps, guidance=guidance, size=examples(case).noise[0].numel())


@functools.cache
def denoiser(name: str) -> Denoiser:
    if name == "cifar":
        unet, schedule = cifar.load().unet.requires_grad_(False), SCHEDULES["high_top"]

        def from_epsilon(x: Tensor, angle: Tensor, labels: Tensor, scale: float) -> Tensor:
            t, nearby = schedule.time(np.tan(angle.item() - np.array([0, 1e-5])))
            t = t + (t - nearby) / 1e-5 * (angle - angle.detach())
            return (x - angle.sin() * cifar.predict_epsilon(unet, x, t.float(), scale)) / angle.cos()

        return from_epsilon
    canvas = Canvas(NETWORKS[name]).requires_grad_(False)

    def from_canvas(x: Tensor, angle: Tensor, labels: Tensor, scale: float) -> Tensor:
        def model(x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
            return canvas(x, angle.cos().float(), angle.sin().float(), labels)

        return es.Guidance(model, labels, torch.tensor(NETWORKS[name].classes), scale)(x, labels)

    return from_canvas


def as_table(plan: es.Plan) -> np.ndarray:
    """For each call: its angle, and its row for unit states, padded with zeros."""
    table = np.zeros((len(plan.rows), 2 + HISTORY))
    for entry, row, start, end in zip(table, plan.rows, plan.levels, plan.levels[1:], strict=False):
        entry[: 2 + len(row.b)] = start.angle, row.a * start.norm / end.norm, *(b / end.norm for b in row.b)
    return table


def run(table: Tensor, case: Case, x: Tensor, labels: Tensor) -> Tensor:
    """A run through which gradients reach the rows and the levels, which the engine takes as constants."""
    history: list[Tensor] = []
    for angle, a, *b in table:
        history.insert(0, denoiser(case.network)(x, angle, labels, case.scale))
        x = a * x + sum(weight * x0 for weight, x0 in zip(b, history, strict=False) if weight)
    return x


@functools.cache
def examples(case: Case) -> Examples:
    path = CACHE / f"tuning-{case.kind}-{case.network}-{case.scale:g}-x{case.block}.pt"
    if not path.exists():
        network, schedule, side = NETWORKS.get(case.network), SCHEDULES[case.kind], SIZE * case.block
        shape = (216 if case.block == 1 else 24, network.channels, side, side) if network else (24, 3, 32, 32)
        shape = (10, *shape[1:]) if not network and case.scale > 1 else shape  # these cost most
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(SEED + int(10 * case.scale)))
        labels = torch.tensor(np.resize(network.labels(for_test=False) if network else [0], len(noise)))
        times = es.GRIDS["logistic"](schedule, 60, centre=1.3 + np.log(case.block) / 2)
        table = torch.tensor(
            as_table(es.METHODS["unipc_2"].compile(schedule, [*schedule.levels(times), schedule.clean]))
        )
        results = [run(table, case, *batch) for batch in zip(noise.split(24), labels.split(24), strict=True)]
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([noise, labels, torch.cat(results)], path)
    return Examples(*torch.load(path))


@torch.no_grad()
def error(case: Case, plan: es.Plan, images: int = 48) -> float:
    """The plan's mean error on the case's first images."""
    noise, labels, reference = (each[:images] for each in examples(case))
    result = run(torch.tensor(as_table(plan)), case, noise, labels)
    return (result - reference).flatten(1).square().mean(1).sqrt().mean().item()
