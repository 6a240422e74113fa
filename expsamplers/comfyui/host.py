"""What the nodes share: their folder of calibrations, their inputs, and their progress."""

import re
from pathlib import Path
from typing import Any

from expsamplers.calibration.progress import Progress
from expsamplers.comfyui.text import show
from expsamplers.core.files import write_new
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.codec import as_bytes

CATEGORY = "sampling/custom_sampling/expsamplers"
NO_CALIBRATION = "none"
NODE_ID = {"node_id": "UNIQUE_ID"}
MORE_PROMPTS = {f"positive_{number}": ("CONDITIONING",) for number in range(2, 9)}


def folder() -> Path:
    import folder_paths

    return Path(folder_paths.models_dir) / "expsamplers"


def calibration_choices() -> tuple[list[str]]:
    """An input that lists the folder's files."""
    return ([NO_CALIBRATION, *sorted(path.name for path in folder().glob("*") if path.suffix.casefold() == ".json")],)


def chosen_calibration(name: str) -> Calibration | None:
    """A request to the server can hold any text, so only a name from the list is taken."""
    if name not in calibration_choices()[0]:
        raise ValueError(f"there is no calibration named {name!r} in {folder()}")
    return None if name == NO_CALIBRATION else Calibration.load(folder() / name)


def new_file(name: str) -> Path:
    """The path for a typed name, which cannot leave the folder."""
    stem = re.sub(r"(?i)\.json$", "", name.strip())
    if not re.fullmatch(r"\w[\w .+-]{0,99}", stem):
        raise ValueError(f"a calibration's name takes up to 100 letters, digits, spaces and . + - _, not {name!r}")
    folder().mkdir(parents=True, exist_ok=True)
    return folder() / f"{stem}.json"


def save(calibration: Calibration, path: Path, node_id: Any) -> dict[str, Any]:
    """Write the file beside any of that name, and return the node's result."""
    saved = write_new(path, as_bytes(calibration.to_dict()))
    promises = "".join(f"9 in 10 reach {fit.promised_psnr:.1f} dB\n" for fit in calibration.forecasts)
    summary = f"{promises}Saved {saved.name}\nPress R to see it in the lists.\n{calibration}"
    show(node_id, summary)
    return {"ui": {"text": (summary,)}, "result": (summary,)}


def latent_for(model: Any, latent: dict[str, Any]) -> Any:
    """An empty latent gets the model's own channels and size, as it does in ComfyUI's samplers."""
    import comfy.sample

    ratios = {name: value for name, value in latent.items() if name.startswith("downscale_ratio")}
    return comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)


def progress_on(node_id: Any) -> Progress:
    """A calibration's bar and words, on its node. The user's interrupt stops it at the next model call."""
    import comfy.model_management
    import comfy.utils

    bar = comfy.utils.ProgressBar(1)

    def update(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return Progress(update, lambda text: show(node_id, text))
