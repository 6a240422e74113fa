"""What a pipeline's source says of the facts in the table of families. survey_pipelines.py reports any difference."""

import ast
import re
from collections.abc import Iterator

from expsamplers.hosts.diffusers.families import WINDOWS, Family, Guides, family_named

# Parameters that are named like a window over the steps, and are none.
NOT_WINDOWS = {
    "denoising_start": "a share of the schedule, which Call reads",
    "denoising_end": "the same",
    "cfg_truncation": "compared with the level",
    "cfg_interval_start": "compared with the level",
    "cfg_interval_end": "compared with the level",
    "repainting_start": "seconds of audio",
    "repainting_end": "seconds of audio",
    "callback_on_step_end": "a function",
    "scale_factor": "a step size",
    "reference_downscale_factor": "of a picture",
    "edit_mom_beta": "a momentum",
    "sld_mom_beta": "a momentum",
}


def _guides(pipeline: ast.ClassDef, parameters: list[str]) -> Guides | None:
    """How the class combines its branches. None if it has no scale, or leaves that to a guider."""
    if not {"guidance_scale", "true_cfg_scale"} & set(parameters):
        return None
    products = [node for node in ast.walk(pipeline) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
    factors = [ast.unparse(node.left) for node in products]
    if any("true_cfg_scale" in factor for factor in factors):
        return Guides.BY_TRUE_SCALE
    if any(factor.startswith("guidance_scale + 1") for factor in factors):
        return Guides.FROM_ZERO_ABOVE_ONE
    source = ast.unparse(pipeline)
    if re.search(r"\b(\w+) \+ \S*guidance_scale \* \(\1 - ", source):  # c + s·(c − u)
        return Guides.FROM_ZERO
    is_used = (
        any(re.search("guidance_scale|cfg|^gw", factor) for factor in factors)
        or "guidance_scale=" in source.split("__call__")[-1]
    )
    return Guides.USUALLY if is_used else Guides.BY_INPUT


def differences(pipeline: ast.ClassDef) -> Iterator[str]:
    """Each way in which the table is wrong about a class. One that `attach` refuses may still be forecast."""
    family = family_named(pipeline.name) or Family()
    call = next((node for node in pipeline.body if getattr(node, "name", "") == "__call__"), None)
    if not isinstance(call, ast.FunctionDef):
        return
    parameters, source = [each.arg for each in call.args.args + call.args.kwonlyargs], ast.unparse(call)
    if re.search(r"deepcopy\(self\.scheduler", source) and not (family.steps_copies or family.forecast_refusal):
        yield "steps copies of its scheduler"
    if "enable_grad" in source and not family.forecast_refusal:
        yield "follows gradients"
    if family.refusal:
        return
    if (guides := _guides(pipeline, parameters)) not in (None, family.guides):
        yield f"guides as {guides.name}"
    if (
        re.search(r"audio_scheduler|retrieve_timesteps\([^)]*timesteps, sigmas, mu=", source)
        and not family.keeps_sigmas
    ):
        yield "needs its own sigmas"
    if family.time_format == "float32" and re.search(r"\bt\.expand\([^\n]*?\)\.to\([^\n]*?dtype\)", source):
        yield "rounds its timesteps to the network's dtype"
    for name in parameters:
        if re.search("_(start|end|stop|ratio|factor|beta|truncation)$", name) and name not in {*WINDOWS, *NOT_WINDOWS}:
            yield f"has {name}, which may be a window"
