"""Three solvers on two-point data, whose ε is exact: the table of errors, and a plot of them and the grids."""

import math
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

import expsamplers as es

SCHEDULE = es.ContinuousVP(beta_min=0.1, beta_max=20.0, t_min=1e-3)
CALLS = (8, 16, 32, 64, 128)
COLUMNS = (("euler_t", "linspace"), ("ddim", "logsnr"), ("dpm_2", "logsnr"))
SWAPPED = (("euler_t", "logsnr"), ("ddim", "linspace"))


def make_error() -> Callable[[str, str, int], float]:
    """error(method, grid, calls): the mean absolute distance to a 2,000-call solution."""
    model, noise = es.toys.TwoPoints(SCHEDULE), torch.from_numpy(np.random.default_rng(0).normal(size=2000))

    def solve(method: str, grid: str, calls: int) -> torch.Tensor:
        return es.sample(model, noise, schedule=SCHEDULE, steps=calls, method=method, grid=grid, denoise_final=False)

    reference = solve("dpm_2", "logsnr", 2000)
    return lambda method, grid, calls: (solve(method, grid, calls) - reference).abs().mean().item()


def plot(errors: dict[tuple[str, str], list[float]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (method, grid), values in errors.items():
        left.loglog(CALLS, values, "o-" if (method, grid) in COLUMNS else ".:", label=f"{method}, {grid}")
    left.set(xlabel="model calls", ylabel="mean absolute error")
    for grid in ("linspace", "logsnr"):
        levels = SCHEDULE.levels(es.GRIDS[grid](SCHEDULE, 17))
        right.plot([level.t for level in levels], [level.log_snr for level in levels], "o", label=grid)
    right.set(xlabel="t", ylabel="λ = log(α/σ)", title="16 steps on each grid")
    left.legend()
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


@click.command(help=__doc__)
@click.option("--out", default="results/testbench.png", type=click.Path(path_type=Path), show_default=True)
def main(out: Path) -> None:
    error = make_error()
    errors = {pair: [error(*pair, calls) for calls in CALLS] for pair in COLUMNS + SWAPPED}
    rows = [[calls, *(f"{values[row]:.3e}" for values in errors.values())] for row, calls in enumerate(CALLS)]
    rows.append(["Order, 32 → 128", *(f"{math.log(values[2] / values[4], 4):.2f}" for values in errors.values())])
    print(tabulate(rows, ["Calls", *map(", ".join, errors)], "github", disable_numparse=True))
    plot(errors, out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
