"""The nodes that put a forecast around the user's own sampler."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from expsamplers.comfyui.host import CATEGORY, NO_CALIBRATION, NODE_ID, calibration_choices, chosen_calibration
from expsamplers.comfyui.text import show
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import check_speedup
from expsamplers.hosts.kdiffusion.forecast import KForecast, k_forecast
from expsamplers.solvers.calibration import Calibration

SPEEDUP = ("FLOAT", {"default": 3.0, "min": 1.0, "max": 100.0, "step": 0.1})
_KEY = "expsamplers"
_MISSES_SHOWN = 8


def with_forecast(sampler: Any, speedup: float, calibration: Calibration | None = None, on_plan: Any = None) -> Any:
    """A copy of ComfyUI's sampler object, with this forecast in place of any other."""
    if not hasattr(sampler, "sampler_function"):
        raise ValueError(f"a {type(sampler).__name__} is no k-diffusion sampler, so it cannot be forecast")
    twin, function = copy.copy(sampler), sampler.sampler_function
    plain = function.sampler if isinstance(function, KForecast) else function
    twin.sampler_function = k_forecast(plain, speedup, calibration, on_plan=on_plan)
    return twin


def _show_plan(node_id: Any, plan: ForecastPlan) -> None:
    misses = ", ".join(f"{each:.3g}" for each in plan.miss[:_MISSES_SHOWN]) + ", …" * (len(plan.miss) > _MISSES_SHOWN)
    gist = f"Made {len(plan.calls)} of {len(plan.rows)} calls\nMiss: {misses}"
    show(node_id, f"{gist if len(plan.calls) < len(plan.rows) else 'Nothing was skipped'}\nPlan: {plan.reason}.")


class ExpForecast:
    """From SAMPLER to SAMPLER."""

    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("SAMPLER",)
    DESCRIPTION = "Nearly the picture that this sampler gives, in fewer model calls. Keep your steps and your seed."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {"sampler": ("SAMPLER",), "speedup": SPEEDUP, "calibration": calibration_choices()}
        return {"required": required, "hidden": NODE_ID}

    def build(
        self, sampler: Any, speedup: float = 3.0, calibration: str = NO_CALIBRATION, node_id: Any = None
    ) -> tuple[Any]:
        return (with_forecast(sampler, speedup, chosen_calibration(calibration), partial(_show_plan, node_id)),)


class ExpForecastModel:
    """From MODEL to MODEL, for whichever sampler that model then meets."""

    CATEGORY, FUNCTION, RETURN_TYPES = CATEGORY, "build", ("MODEL",)
    DESCRIPTION = "Nearly the picture that your KSampler gives, in fewer model calls. Keep your steps and your seed."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {"model": ("MODEL",), "speedup": SPEEDUP, "calibration": calibration_choices()}
        return {"required": required, "hidden": NODE_ID}

    def build(
        self, model: Any, speedup: float = 3.0, calibration: str = NO_CALIBRATION, node_id: Any = None
    ) -> tuple[Any]:
        from comfy.patcher_extension import WrappersMP

        fits, on_plan = chosen_calibration(calibration), partial(_show_plan, node_id)
        wrap = partial(with_forecast, speedup=check_speedup(speedup), calibration=fits, on_plan=on_plan)
        model = model.clone()
        model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY)
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, partial(_sample, wrap, node_id))
        return (model,)


def _sample(wrap: Callable[[Any], Any], node_id: Any, executor: Any, /, *args: Any, **keywords: Any) -> Any:
    """Other nodes may hold the sampler too, so the rest of the chain of wrappers is led to a copy of it."""
    sampler = executor.class_obj
    function = getattr(sampler, "sampler_function", None)
    if function is None or isinstance(function, KForecast) or str(function.__module__).startswith("expsamplers."):
        show(node_id, f"Not used: the sampler is {'one of ours' if function else 'of an unknown kind'}.")
        return executor(*args, **keywords)
    twin = wrap(sampler)
    return executor.new_class_executor(twin.sample, twin, executor.wrappers, executor.idx + 1).execute(
        *args, **keywords
    )
