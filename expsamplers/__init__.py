"""Exponential-integrator samplers for pretrained diffusion and flow models."""

# Names load on first use, so that the command line's help needs no torch, and a bare model no diffusers.
lazy from expsamplers import toys
lazy from expsamplers.core.grids import GRIDS
lazy from expsamplers.core.levels import Level
lazy from expsamplers.core.plan import Plan, Row
lazy from expsamplers.core.schedules import EDM, ContinuousVP, DiscreteVP, FlowMatching, Schedule
lazy from expsamplers.hosts.diffusers.attaching import attach
lazy from expsamplers.hosts.diffusers.handle import Forecast, forecast
lazy from expsamplers.hosts.diffusers.output import StepOutput
lazy from expsamplers.hosts.diffusers.schedulers import (
    ExpDDIMScheduler,
    ExpDEISScheduler,
    ExpDPMSolverPlusPlusScheduler,
    ExpDPMSolverScheduler,
    ExpHeunScheduler,
    ExpScheduler,
    ExpUniPCScheduler,
    SchedulerMixin,
)
lazy from expsamplers.hosts.kdiffusion.forecast import k_forecast
lazy from expsamplers.hosts.kdiffusion.host import KSampler
lazy from expsamplers.hosts.kdiffusion.sampler import k_sampler
lazy from expsamplers.hosts.kdiffusion.sigmas import k_sigmas
lazy from expsamplers.hosts.loops import Forecaster
lazy from expsamplers.runtime.cuda_graph import capture
lazy from expsamplers.runtime.guidance import CFGPlusPlus, Guidance, ProjectedGuidance
lazy from expsamplers.runtime.loop import Step
lazy from expsamplers.runtime.sampling import invert, sample
lazy from expsamplers.runtime.thresholding import DynamicThreshold, StaticClamp
lazy from expsamplers.solvers.calibration import Calibration, UnusedCalibrationWarning
lazy from expsamplers.solvers.churn import Churn
lazy from expsamplers.solvers.fits import Fit, KeptPictures, Match
lazy from expsamplers.solvers.fitted_forecast import FittedForecast
lazy from expsamplers.solvers.methods import METHODS, Method, Multistep, RungeKutta
lazy from expsamplers.solvers.names import register_method
lazy from expsamplers.tools.api import calibrate, compare
lazy from expsamplers.tools.forecast_api import calibrate_forecast
lazy from expsamplers.tools.report import Comparison
lazy from expsamplers.tools.results import Measurement

__version__ = "0.4.0"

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
    "FittedForecast",
    "FlowMatching",
    "Forecast",
    "Forecaster",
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
    "calibrate_forecast",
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
