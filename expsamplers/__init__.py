"""Exponential-integrator samplers for pretrained diffusion and flow models."""

# Names load on first use, so that the command line's help needs no torch, and a bare model no diffusers.
lazy from expsamplers import toys
lazy from expsamplers.api import calibrate, compare
lazy from expsamplers.core.grids import GRIDS
lazy from expsamplers.core.levels import Level
lazy from expsamplers.core.plan import Plan, Row
lazy from expsamplers.core.schedules import EDM, ContinuousVP, DiscreteVP, FlowMatching, Schedule
lazy from expsamplers.evaluation.report import Comparison
lazy from expsamplers.evaluation.results import Measurement
lazy from expsamplers.forecasting.handle import Forecast, forecast
lazy from expsamplers.kdiffusion.forecast import k_forecast
lazy from expsamplers.kdiffusion.host import KSampler
lazy from expsamplers.kdiffusion.sampler import k_sampler
lazy from expsamplers.kdiffusion.sigmas import k_sigmas
lazy from expsamplers.methods import METHODS, Method, Multistep, RungeKutta
lazy from expsamplers.methods.churn import Churn
lazy from expsamplers.planning.calibration import Calibration, UnusedCalibrationWarning
lazy from expsamplers.planning.fits import Fit, KeptPictures, Match
lazy from expsamplers.planning.names import register_method
lazy from expsamplers.runtime.cuda_graph import capture
lazy from expsamplers.runtime.guidance import CFGPlusPlus, Guidance, ProjectedGuidance
lazy from expsamplers.runtime.loop import Step
lazy from expsamplers.runtime.sampling import invert, sample
lazy from expsamplers.runtime.thresholding import DynamicThreshold, StaticClamp
lazy from expsamplers.scheduler import (
    ExpDDIMScheduler,
    ExpDEISScheduler,
    ExpDPMSolverPlusPlusScheduler,
    ExpDPMSolverScheduler,
    ExpHeunScheduler,
    ExpScheduler,
    ExpUniPCScheduler,
    SchedulerMixin,
)
lazy from expsamplers.scheduler.attaching import attach
lazy from expsamplers.scheduler.output import StepOutput

__version__ = "0.3.0"

# diffusers looks for SchedulerMixin beside a saved scheduler's class.
__all__ = [
    "EDM",
    "GRIDS",
    "METHODS",
    "CFGPlusPlus",
    "Calibration",
    "Churn",
    "Comparison",
    "ContinuousVP",
    "DiscreteVP",
    "DynamicThreshold",
    "ExpDDIMScheduler",
    "ExpDEISScheduler",
    "ExpDPMSolverPlusPlusScheduler",
    "ExpDPMSolverScheduler",
    "ExpHeunScheduler",
    "ExpScheduler",
    "ExpUniPCScheduler",
    "Fit",
    "FlowMatching",
    "Forecast",
    "Guidance",
    "KSampler",
    "KeptPictures",
    "Level",
    "Match",
    "Measurement",
    "Method",
    "Multistep",
    "Plan",
    "ProjectedGuidance",
    "Row",
    "RungeKutta",
    "Schedule",
    "SchedulerMixin",
    "StaticClamp",
    "Step",
    "StepOutput",
    "UnusedCalibrationWarning",
    "attach",
    "calibrate",
    "capture",
    "compare",
    "forecast",
    "invert",
    "k_forecast",
    "k_sampler",
    "k_sigmas",
    "register_method",
    "sample",
    "toys",
]
