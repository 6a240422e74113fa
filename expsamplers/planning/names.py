"""Method and grid names as people type them, from this library, A1111 and ComfyUI."""

import difflib
import re

from expsamplers.core.grids import GRIDS
from expsamplers.methods import METHODS

TUNED_GRID = "tuned"  # the default's own

_METHOD_ALIASES = {
    "Euler a": "euler_ancestral",
    "DPM++ 2S a": "dpmpp_2s_ancestral",
    "UniPC": "unipc_3",
    "uni_pc_bh2": "unipc_3",
    "DEIS": "deis_3",
    "dpmpp_2m_sde_gpu": "dpmpp_2m_sde",
    "dpmpp_3m_sde_gpu": "dpmpp_3m_sde",
}
_GRID_ALIASES = {
    "Exponential": "logsnr",
    "Uniform": "linspace",
    "Normal": "linspace",
    "Simple": "trailing",
    "SGM Uniform": "trailing",
    "ddim_uniform": "leading",
}


def _key(name: str) -> str:
    return re.sub(r"[\s_\-()]", "", name.casefold().replace("++", "pp"))


_METHOD_NAMES = {name: name for name in METHODS} | _METHOD_ALIASES
_GRID_NAMES = {name: name for name in (*GRIDS, TUNED_GRID)} | _GRID_ALIASES
_METHOD_KEYS = {_key(typed): name for typed, name in _METHOD_NAMES.items()}
_GRID_KEYS = {_key(typed): name for typed, name in _GRID_NAMES.items()}


def _unknown(kind: str, name: object, known: dict[str, str]) -> ValueError:
    spelling = {_key(typed): typed for typed in known}
    nearest = [spelling[key] for key in difflib.get_close_matches(_key(str(name)), spelling, n=3, cutoff=0)]
    return ValueError(f"unknown {kind} {name!r}; the nearest are {', '.join(nearest)}")


def resolve_names(method: str | None, grid: str | None) -> tuple[str | None, str | None]:
    """The keys of METHODS and GRIDS for these names. A method's name may end in a grid's: "DPM++ 2M Karras"."""
    if grid is not None:
        if _key(str(grid)) not in _GRID_KEYS:
            raise _unknown("grid", grid, _GRID_NAMES)
        grid = _GRID_KEYS[_key(grid)]
    if method is None:
        return None, grid
    key = _key(str(method))
    if key in _METHOD_KEYS:
        return _METHOD_KEYS[key], grid
    for suffix, named_grid in _GRID_KEYS.items():
        if key.endswith(suffix) and key.removesuffix(suffix) in _METHOD_KEYS:
            if grid not in (None, named_grid):
                raise ValueError(f"method {method!r} names the grid {named_grid!r}, but grid={grid!r}")
            return _METHOD_KEYS[key.removesuffix(suffix)], named_grid
    raise _unknown("method", method, _METHOD_NAMES)
