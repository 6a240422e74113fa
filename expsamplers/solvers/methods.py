"""Every method, by name. A method compiles levels to a plan; `docs/method.md` derives the families."""

from collections.abc import Mapping
from types import MappingProxyType

from expsamplers.core.levels import NOISE
from expsamplers.solvers import averages
from expsamplers.solvers.base import Method
from expsamplers.solvers.multistep import Multistep
from expsamplers.solvers.pseudo_linear import PseudoLinear
from expsamplers.solvers.singlestep import EulerInTime, RungeKutta
from expsamplers.solvers.updates import reverse_sde

__all__ = ["METHODS", "Method", "Multistep", "RungeKutta"]

_SCORE_SDE = "Song et al. 2021, Score-Based Generative Modeling through SDEs, arXiv:2011.13456"
_DDPM = "Ho et al. 2020, Denoising Diffusion Probabilistic Models, arXiv:2006.11239"
_DDIM = "Song et al. 2021, Denoising Diffusion Implicit Models, arXiv:2010.02502"
_EDM = "Karras et al. 2022, Elucidating the Design Space of Diffusion-Based Generative Models, arXiv:2206.00364"
_DPM = "Lu et al. 2022, DPM-Solver, arXiv:2206.00927"
_DPMPP = "Lu et al. 2022, DPM-Solver++, arXiv:2211.01095"
_DEIS = "Zhang and Chen 2023, Fast Sampling of Diffusion Models with Exponential Integrator, arXiv:2204.13902"
_UNIPC = "Zhao et al. 2023, UniPC, arXiv:2302.04867"
_RES = "Zhang et al. 2023, Improved Order Analysis and Design of Exponential Integrator, arXiv:2308.02157"
_ER_SDE = "Cui et al. 2023, Elucidating the Solution Space of Extended Reverse-Time SDE, arXiv:2309.06169"
_PNDM = "Liu et al. 2022, Pseudo Numerical Methods for Diffusion Models on Manifolds, arXiv:2202.09778"
_SA = "Xue et al. 2023, SA-Solver, arXiv:2309.05019"

_FIRST_ORDER = Multistep(order=1, paper=_DDIM, nodes=1)
_ANCESTRAL = Multistep(order=1, paper=_DDPM, nodes=1, kept=reverse_sde)

TABLE: dict[str, Method] = {
    "euler_t": EulerInTime(order=1, paper=_SCORE_SDE),
    "ddim": _FIRST_ORDER,
    "euler": _FIRST_ORDER,
    "heun": RungeKutta(order=2, paper=_EDM, form=None, stages=(1,), average=averages.polynomial),
    "dpm_2": RungeKutta(order=2, paper=_DPM, form=NOISE, stages=(1 / 2,), average=averages.midpoint),
    "dpm_3": RungeKutta(order=3, paper=_DPM, form=NOISE, stages=(1 / 3, 2 / 3), average=averages.exponential),
    "dpmpp_2s": RungeKutta(order=2, paper=_DPMPP, stages=(1 / 2,), average=averages.midpoint),
    "dpmpp_2m": Multistep(order=2, paper=_DPMPP, nodes=2, average=averages.midpoint),
    "dpmpp_3m": Multistep(order=3, paper=_DPMPP, nodes=3),
    "deis_2": Multistep(order=2, paper=_DEIS, form=NOISE, nodes=2),
    "deis_3": Multistep(order=3, paper=_DEIS, form=NOISE, nodes=3),
    "unipc_2": Multistep(order=3, paper=_UNIPC, nodes=2, average=averages.unipc, corrector=True),
    "unipc_3": Multistep(order=4, paper=_UNIPC, nodes=3, average=averages.unipc, corrector=True),
    "ipndm": Multistep(order=2, paper=_DEIS, form=None, nodes=4, average=averages.equal_steps),
    "lms": Multistep(order=4, paper=_EDM, form=None, nodes=4, average=averages.polynomial, reaches_clean=True),
    "plms": PseudoLinear(order=2, paper=_PNDM, form=None, nodes=4, average=averages.equal_steps),
    "res_multistep": Multistep(order=2, paper=_RES, nodes=2),
    "ddpm": _ANCESTRAL,
    "euler_ancestral": _ANCESTRAL,
    "dpmpp_2s_ancestral": RungeKutta(
        order=2, paper=_DPMPP, stages=(1,), average=averages.ancestral_midpoint, kept=reverse_sde
    ),
    "dpm_2_ancestral": RungeKutta(
        order=2, paper=_DPM, form=NOISE, stages=(1,), average=averages.ancestral_midpoint, kept=reverse_sde
    ),
    "dpmpp_sde": RungeKutta(
        order=2, paper=_DPMPP, stages=(1 / 2,), average=averages.midpoint, kept=reverse_sde, noisy_stages=True
    ),
    "dpmpp_2m_sde_heun": Multistep(order=2, paper=_DPMPP, nodes=2, average=averages.exponential_sde, kept=reverse_sde),
    "dpmpp_2m_sde": Multistep(order=2, paper=_DPMPP, nodes=2, average=averages.midpoint, kept=reverse_sde),
    "dpmpp_3m_sde": Multistep(order=2, paper=_DPMPP, nodes=3, average=averages.exponential_sde, kept=reverse_sde),
    "er_sde": Multistep(order=3, paper=_ER_SDE, nodes=3, average=averages.extended_reverse, kept=averages.er_kept),
    "sa_solver": Multistep(
        order=2, paper=_SA, nodes=2, average=averages.exponential_sde, kept=reverse_sde, corrector=True
    ),
}
METHODS: Mapping[str, Method] = MappingProxyType(TABLE)
"""Every method, by name. `register_method` adds to it."""
