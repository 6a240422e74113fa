from . import toys as toys
from .api import calibrate as calibrate
from .core.grids import GRIDS as GRIDS
from .core.plan import Plan as Plan
from .core.plan import Row as Row
from .core.schedules import EDM as EDM
from .core.schedules import ContinuousVP as ContinuousVP
from .core.schedules import DiscreteVP as DiscreteVP
from .core.schedules import FlowMatching as FlowMatching
from .core.schedules import Level as Level
from .core.schedules import Schedule as Schedule
from .methods import METHODS as METHODS
from .methods import Method as Method
from .planning.calibration import Calibration as Calibration
from .planning.fits import Fit as Fit
from .runtime.cuda_graph import capture as capture
from .runtime.guidance import CFGPlusPlus as CFGPlusPlus
from .runtime.guidance import Guidance as Guidance
from .runtime.guidance import ProjectedGuidance as ProjectedGuidance
from .runtime.loop import Step as Step
from .runtime.sampling import invert as invert
from .runtime.sampling import sample as sample
from .runtime.thresholding import DynamicThreshold as DynamicThreshold
from .runtime.thresholding import StaticClamp as StaticClamp
from .scheduler import ExpDDIMScheduler as ExpDDIMScheduler
from .scheduler import ExpDEISScheduler as ExpDEISScheduler
from .scheduler import ExpDPMSolverPlusPlusScheduler as ExpDPMSolverPlusPlusScheduler
from .scheduler import ExpDPMSolverScheduler as ExpDPMSolverScheduler
from .scheduler import ExpHeunScheduler as ExpHeunScheduler
from .scheduler import ExpScheduler as ExpScheduler
from .scheduler import ExpUniPCScheduler as ExpUniPCScheduler
from .scheduler import SchedulerMixin as SchedulerMixin  # diffusers looks for it beside a saved scheduler's class
from .scheduler.output import StepOutput as StepOutput

__version__: str
from .scheduler.attaching import attach as attach
