"""A comparison as a table, a plot and a contact sheet."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL.Image import Image
from tabulate import tabulate

from expsamplers.evaluation.comparison import Comparison
from expsamplers.evaluation.pictures import contact_sheet, thumbnail
from expsamplers.evaluation.workload import Workload


def table(comparison: Comparison) -> str:
    """At each budget: ours, the best stock setting, and the popular one."""
    best, budgets = comparison.best_stock(), {measured.steps for measured in comparison.ours}
    shown = [(measured.sampler, measured) for measured in comparison.ours]
    for measured in comparison.stock:
        if measured.steps in budgets and (measured is best[measured.steps] or measured.sampler == comparison.popular):
            kind = "best stock" if measured is best[measured.steps] else "stock"
            shown.append((f"{kind}: {measured.sampler}", measured))
    rows = [
        (
            measured.steps,
            name,
            f"{measured.error:.4f}",
            str(comparison.saving(measured)),
            str(comparison.saving(measured, comparison.popular)),
            f"{measured.seconds:.3f}",
        )
        for name, measured in sorted(shown, key=lambda item: item[1].steps)
    ]
    headers = ["Calls", "Sampler", "Error", "Calls saved", f"against {comparison.popular}", "Seconds an image"]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def draw_errors(axes: Axes, comparison: Comparison) -> None:
    """Error against model calls, on logarithmic axes."""
    curves = {name: [each for each in comparison.ours if each.sampler == name] for name, *_ in comparison.ours}
    for name, points in curves.items():
        axes.loglog([each.steps for each in points], [each.error for each in points], "o-", label=name)
    popular = [each for each in comparison.stock if each.sampler == comparison.popular]
    best = list(comparison.best_stock().values())
    for name, points, style in (("best stock", best, "k.-"), (comparison.popular, popular, "k.:")):
        axes.loglog([each.steps for each in points], [each.error for each in points], style, label=name)
    budgets = [each.steps for each in best]
    axes.set_xticks(budgets, [str(steps) for steps in budgets])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="model calls", ylabel="RMS distance to the converged sample")
    axes.grid(alpha=0.3)
    axes.legend()


def plot(comparison: Comparison) -> bytes:
    """`draw_errors` as a PNG file."""
    figure, file = Figure(layout="constrained"), io.BytesIO()
    draw_errors(figure.subplots(), comparison)
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def side_by_side(comparison: Comparison, workload: Workload, budgets: list[int], images: int = 8) -> Image:
    """The same seeds in rows: the reference, then at each budget the best stock setting and ours."""
    rows, best = {"reference": comparison.reference}, comparison.best_stock()
    for steps in budgets:
        if steps in best:
            rows[f"{steps} calls, best stock: {best[steps].sampler}"] = best[steps].latents
        rows |= {f"{steps} calls, {each.sampler}": each.latents for each in comparison.ours if each.steps == steps}
    pictures = [thumbnail(picture) for latents in rows.values() for picture in workload.pictures(latents, images)]
    return contact_sheet(pictures, list(rows))
