"""Method and grid names as people type them: from this library, A1111, ComfyUI and the papers."""

import difflib
import re

from expsamplers.core.grids import GRIDS
from expsamplers.solvers import methods
from expsamplers.solvers.methods import METHODS, Method

TUNED_GRID = "tuned"  # the default's own
_AUTOMATIC = "Automatic"

_METHOD_ALIASES = {
    "Euler a": "euler_ancestral",
    "DPM2 a": "dpm_2_ancestral",
    "DPM++ 2S a": "dpmpp_2s_ancestral",
    "UniPC": "unipc_3",
    "uni_pc_bh2": "unipc_3",
    "DEIS": "deis_3",
    "PNDM": "plms",
    "DPM-Solver": "dpm_2",
    "DPM-Solver-1": "euler",
    "DPM-Solver-2": "dpm_2",
    "DPM-Solver-3": "dpm_3",
    "DPM-Solver++": "dpmpp_2m",
    "DPM-Solver++(2S)": "dpmpp_2s",
    "DPM-Solver++(2M)": "dpmpp_2m",
    "DPM-Solver++(3M)": "dpmpp_3m",
    "SDE-DPM-Solver++": "dpmpp_2m_sde",
    "SDE-DPM-Solver++(2M)": "dpmpp_2m_sde",
    "ER-SDE-Solver": "er_sde",
    **{f"{name}_gpu": name for name in ("dpmpp_sde", "dpmpp_2m_sde", "dpmpp_2m_sde_heun", "dpmpp_3m_sde")},
}
_GRID_ALIASES = {
    "Exponential": "logsnr",
    "Uniform": "linspace",
    "Normal": "linspace",
    "Simple": "trailing",
    "SGM Uniform": "trailing",
    "ddim_uniform": "leading",
    "Align Your Steps": "ays",
}
# What A1111 means by "Automatic". Its other samplers are spaced evenly in t.
_AUTOMATIC_GRIDS: dict[str | None, str] = {
    None: TUNED_GRID,
    **dict.fromkeys(("dpmpp_2m", "dpmpp_sde", "dpmpp_2s_ancestral", "dpm_2", "dpm_2_ancestral"), "karras"),
    **dict.fromkeys(("dpmpp_2m_sde", "dpmpp_2m_sde_heun", "dpmpp_3m_sde"), "logsnr"),
}
_UNSUPPORTED = {
    "lcm|tcd": "it is for consistency-distilled models, which follow no ODE; keep their own scheduler",
    "dpmadaptive|dpmad|dpmsolver(12|23)": "it chooses its steps as it runs, but a plan is fixed before; use dpm_3",
    "dpmfast": "it adapts its levels and orders to the number of steps; dpm_3 on logsnr is the nearest",
    "restart": "it climbs back to higher noise levels; for a like effect, use a stochastic method",
    ".*cfgpp": "CFG++ is a kind of guidance, and no sampler; see CFGPlusPlus",
}


def _key(name: object) -> str:
    return re.sub(r"^k_|[\s_\-()]", "", str(name).strip().casefold().replace("++", "pp"))


_GRID_NAMES = {name: name for name in (*GRIDS, TUNED_GRID, _AUTOMATIC)} | _GRID_ALIASES
_GRID_KEYS = {_key(typed): name for typed, name in _GRID_NAMES.items()}
_METHOD_KEYS = {_key(typed): name for typed, name in ({name: name for name in METHODS} | _METHOD_ALIASES).items()}


def register_method(name: str, method: Method) -> None:
    """Make a solver of your own known by `name`: to `sample`, the scheduler, `compare` and `k_sampler`.

    A saved scheduler config holds only the name, so register it again before you load one.
    """
    if not isinstance(method, Method):
        raise TypeError(f"a method must be a Method, such as a Multistep, not a {type(method).__name__}")
    if METHODS.get(name) != method and (not isinstance(name, str) or not _key(name) or _split(_key(name))):
        raise ValueError(f"the name {name!r} is empty or taken")
    methods.TABLE[name], _METHOD_KEYS[_key(name)] = method, name


def _split(key: str) -> tuple[str, str | None] | None:
    """The method and any grid that a name stands for."""
    for suffix, grid in (("", None), *_GRID_KEYS.items()):
        if key.endswith(suffix) and (method := _METHOD_KEYS.get(key.removesuffix(suffix))):
            return method, grid
    return None


def _unknown(kind: str, name: object, known: list[str]) -> ValueError:
    spelling = {_key(typed): typed for typed in known}
    nearest = [spelling[key] for key in difflib.get_close_matches(_key(name), spelling, n=3, cutoff=0)]
    return ValueError(f"unknown {kind} {name!r}; the nearest are {', '.join(nearest)}")


def _refusal(method: str) -> ValueError:
    for pattern, reason in _UNSUPPORTED.items():
        if re.fullmatch(f"({pattern})({'|'.join(_GRID_KEYS)})?", _key(method)):
            return ValueError(f"{method!r} is not supported: {reason}")
    return _unknown("method", method, [*METHODS, *_METHOD_ALIASES])


def resolve_names(method: str | None, grid: str | None) -> tuple[str | None, str | None]:
    """The keys of METHODS and GRIDS for these names. A method's name may end in a grid's: "DPM++ 2M Karras"."""
    if grid is not None:
        if _key(grid) not in _GRID_KEYS:
            raise _unknown("grid", grid, list(_GRID_NAMES))
        grid = _GRID_KEYS[_key(grid)]
    if method is not None:
        if not (found := _split(_key(method))):
            raise _refusal(method)
        if found[1] and grid not in (None, _AUTOMATIC, found[1]):
            raise ValueError(f"method {method!r} names the grid {found[1]!r}, but grid={grid!r}")
        method, grid = found[0], found[1] or grid
    return method, _AUTOMATIC_GRIDS.get(method, "linspace") if grid == _AUTOMATIC else grid
