"""`ExpScheduler`, and its thin subclasses for UIs that list classes."""

from diffusers.schedulers.scheduling_utils import SchedulerMixin as SchedulerMixin

from expsamplers.hosts.diffusers.protocol import ExpScheduler


class ExpDDIMScheduler(ExpScheduler):
    """`ExpScheduler` whose default method is `ddim` (Song et al. 2021, arXiv:2010.02502)."""

    default_method = "ddim"


class ExpDPMSolverScheduler(ExpScheduler):
    """`ExpScheduler` whose default method is `dpm_2` (Lu et al. 2022, arXiv:2206.00927)."""

    default_method = "dpm_2"


class ExpDPMSolverPlusPlusScheduler(ExpScheduler):
    """`ExpScheduler` whose default method is `dpmpp_2m` (Lu et al. 2022, arXiv:2211.01095)."""

    default_method = "dpmpp_2m"


class ExpDEISScheduler(ExpScheduler):
    """`ExpScheduler` whose default method is `deis_2` (Zhang and Chen 2023, arXiv:2204.13902)."""

    default_method = "deis_2"


class ExpUniPCScheduler(ExpScheduler):
    """`ExpScheduler` whose default method is `unipc_2` (Zhao et al. 2023, arXiv:2302.04867)."""

    default_method = "unipc_2"


class ExpHeunScheduler(ExpScheduler):
    """`ExpScheduler` whose default method is `heun` (Karras et al. 2022, arXiv:2206.00364)."""

    default_method = "heun"


# A saved pipeline records its scheduler's module, and loading looks there for the class and for SchedulerMixin.
# The package's own name outlasts any move of the code, and a plain `import expsamplers` provides it.
for _class in (ExpScheduler, *ExpScheduler.__subclasses__()):
    if _class.__module__.startswith(__package__):
        _class.__module__ = "expsamplers"
