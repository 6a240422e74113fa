"""A comparison's results as a table, a plot and a contact sheet."""

import base64
import html
import io
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL.Image import Image
from tabulate import tabulate

from expsamplers.core.files import write_new
from expsamplers.solvers.fits import duration
from expsamplers.tools.pictures import contact_sheet, png_bytes, thumbnail
from expsamplers.tools.results import Results
from expsamplers.tools.workloads import Workload
lazy from expsamplers.tools.perception import PerceptualDistance

_SHEET_IMAGES = 8
_LEGEND = 'The error is measured from the converged sample. "From yours" and PSNR are measured from your own.'


@dataclass(repr=False)
class Comparison:
    """The result of `compare`. Print it for a table, show it in a notebook, or `save` it.

    Attributes:
        results: Every `Measurement`: `results.baseline`, and the lists `ours`, `stock`, `forecasts` and `caches`.
        recommendation: What to use, and the line to paste.
        sheet: The same seeds in rows: your own pictures, the reference, then each row of the table; or None.
        about: What was compared, for the JSON file.
    """

    results: Results
    recommendation: str
    sheet: Image | None = None
    about: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, results: Results, recommendation: str, workload: Workload, distance: PerceptualDistance | None = None
    ) -> Comparison:
        """Decode the pictures for the sheet and, if asked, measure their perceptual distances."""
        rows, count = results.shown(), len(results.reference) if distance else _SHEET_IMAGES
        reference = workload.pictures(results.reference, count)
        if not reference:
            if distance:
                raise ValueError("a perceptual distance needs a pipeline that decodes its latents to pictures")
            return cls(results, recommendation)
        features = distance.features(reference) if distance else None
        own = workload.pictures(results.own, _SHEET_IMAGES)
        thumbnails = [thumbnail(picture) for picture in own + reference[:_SHEET_IMAGES]]
        for row in rows:
            pictures = workload.pictures(row.latents, count)
            thumbnails += map(thumbnail, pictures[:_SHEET_IMAGES])
            if distance and features is not None:
                results.perceptual[row.sampler, row.steps] = float(distance(pictures, features).mean())
        labels = [
            "your own pictures",
            "converged reference" if results.ours else "the reference: your own again",
            *(f"{row.calls:.3g} calls, {row.sampler}" for row in rows),
        ]
        return cls(results, recommendation, contact_sheet(thumbnails, labels))

    def table(self, form: str = "github") -> str:
        """The table, in one of `tabulate`'s formats."""
        results, rows = self.results, []
        for row in results.shown():
            is_ours, is_baseline = any(row is each for each in results.ours), row is results.baseline
            is_best_rival = row.sampler != results.baseline.sampler and any(row is each for each in results.stock)
            cells = {
                "Calls": f"{row.calls:.3g}",
                "Sampler": f"best rival: {row.sampler}" if is_best_rival else row.sampler,
                "Error": f"{row.error:.4f}",
                "95% interval": "{:.4f} to {:.4f}".format(*row.interval) if row.interval else "",
                "Worst image": f"{row.errors.max():.4f} (no. {row.errors.argmax()})",
                "Against the baseline": "baseline" if is_baseline else f"{results.change(row):+.0f}%",
                "Calls saved": results.saving(row) if is_ours else "",
                "From yours": f"{results.closeness[row.key].distance:.4f}",
                "PSNR": f"{results.closeness[row.key].psnr:.1f} dB",
                "Time an image": duration(row.seconds),
            }
            if not results.ours:  # there is no converged sample, so the error is the distance from yours
                del cells["Against the baseline"], cells["Calls saved"], cells["From yours"]
            if not any(each.interval for each in results.shown()):
                del cells["95% interval"]
            distance = results.perceptual.get((row.sampler, row.steps))
            rows.append(cells if distance is None else cells | {"Perceptual distance": f"{distance:.4f}"})
        return tabulate(
            [{name: str(cell) for name, cell in row.items()} for row in rows], "keys", form, disable_numparse=True
        )

    def __repr__(self) -> str:
        failed = len(self.results.failures)
        notes = [f"{failed} rival runs failed and were left out; the JSON file says why."] if failed else []
        return "\n".join(
            [
                self.table(),
                "",
                _LEGEND if self.results.ours else "Error and PSNR are measured from your own sample.",
                *notes,
                "",
                self.recommendation,
            ]
        )

    def _repr_html_(self) -> str:
        files = {"Error against model calls": self.plot()} | ({"Pictures": png_bytes(self.sheet)} if self.sheet else {})
        tags = (
            f'<img alt="{html.escape(name)}" src="data:image/png;base64,{base64.b64encode(file).decode()}">'
            for name, file in files.items()
        )
        return self.table("html") + "".join(tags) + f"<pre>{html.escape(self.recommendation)}</pre>"

    def draw(self, axes: Axes) -> None:
        """Draw error against model calls, on logarithmic axes."""
        results = self.results
        curves = {name: [each for each in results.ours if each.sampler == name] for name, *_ in results.ours}
        for name, points in curves.items():
            axes.loglog([each.calls for each in points], [each.error for each in points], "o-", label=name)
            low, high = zip(*(each.interval or (each.error, each.error) for each in points), strict=True)
            axes.fill_between([each.calls for each in points], low, high, alpha=0.15)
        own, best = (
            [each for each in results.stock if each.sampler == results.baseline.sampler],
            [*results.best_stock().values()],
        )
        for name, points, style in (("best rival", best, "k.-"), (results.baseline.sampler, own, "k.:")):
            axes.loglog([each.calls for each in points], [each.error for each in points], style, label=name)
        axes.axhline(
            results.baseline.error, color="grey", linestyle="--", label=f"the same at {results.baseline.steps} steps"
        )
        for name, points in (("forecasts", results.forecasts), ("diffusers' caches", results.caches)):
            if points:
                axes.loglog([each.calls for each in points], [each.error for each in points], "x", label=name)
        budgets = [each.calls for each in best]
        axes.set_xticks(budgets, [f"{calls:.3g}" for calls in budgets])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="model calls", ylabel="RMS distance to the converged sample")
        axes.grid(alpha=0.3)
        axes.legend()

    def plot(self) -> bytes:
        """`draw`, as a PNG file."""
        figure, file = Figure(layout="constrained"), io.BytesIO()
        self.draw(figure.subplots())
        figure.savefig(file, format="png", dpi=130)
        return file.getvalue()

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as plain JSON values."""
        return {**self.about, **self.results.to_dict(), "recommendation": self.recommendation}

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the JSON file, the plot and the sheet, replacing nothing, and return their paths."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        files = {
            "results.json": json.dumps(self.to_dict(), indent=1, ensure_ascii=False).encode(),
            "errors.png": self.plot(),
        }
        files |= {"contact-sheet.png": png_bytes(self.sheet)} if self.sheet else {}
        stem = time.strftime("%Y%m%d-%H%M%S")
        return [write_new(Path(folder, f"{stem}-{name}"), content) for name, content in files.items()]
