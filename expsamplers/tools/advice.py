"""A comparison's one recommendation, and the line to paste."""

from expsamplers.calibration.metrics import is_as_accurate
from expsamplers.calibration.samplers import Sampler
from expsamplers.solvers.fits import LEAST_PSNR
from expsamplers.tools.results import Results


def recommendation(results: Results, samplers: list[Sampler], calibration: str, is_pipeline: bool) -> str:
    """The fewest calls that keep the user's pictures or are as accurate. `calibration` is how the line names that."""
    baseline, by_name = results.baseline, {each.name: each for each in samplers}
    close = [each for each in results.forecasts if results.closeness[each.key].promised_psnr >= LEAST_PSNR]
    accurate = [each for each in results.ours if is_as_accurate(each.errors, baseline.errors)]
    cheaper = [each for each in close + accurate if each.calls < baseline.calls]
    if not cheaper:
        return (
            f"Keep your own setting. Nothing here is known to keep nine of its samples in ten to {LEAST_PSNR:g} dB, "
            "or to be as accurate, in fewer calls."
        )
    best = min(cheaper, key=lambda each: (each.calls, each.sampler not in {row.sampler for row in close}, each.error))
    sampler, psnr = by_name[best.sampler], results.closeness[best.key].psnr
    options = f", calibration={calibration}" if sampler.calibration or sampler.options.get("calibration") else ""
    options += f", method={method!r}" if (method := sampler.options.get("method")) else ""
    counts = f"in {best.calls:g} calls for your {baseline.calls:.3g}"
    if sampler.speedup:
        line = f"es.forecast(pipe, speedup={sampler.speedup:g}{options})"
        promise = int(results.closeness[best.key].promised_psnr)
        return f"We recommend a forecast. It keeps nine pictures in ten to {promise} dB, {counts}:\n{line}"
    line = f"es.sample(model, noise, schedule=schedule, steps={best.steps}{options})"
    line = f"es.attach(pipe{options})  # then num_inference_steps={best.steps}" if is_pipeline else line
    change = f"It is as accurate {counts}. Its samples are {psnr:.0f} dB from yours"
    return f"We recommend our sampler. {change}:\n{line}"
