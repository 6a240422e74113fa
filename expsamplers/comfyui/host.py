"""What the nodes share: their folder of calibrations, and the text that they show."""

import logging
import re
import sys
from pathlib import Path
from typing import Any

from expsamplers.solvers.calibration import Calibration

CATEGORY = "sampling/custom_sampling/expsamplers"
NO_CALIBRATION = "none"
NODE_ID = {"node_id": "UNIQUE_ID"}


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


def show(node_id: Any, text: str) -> None:
    """On the node itself, if a server is running, and in the log."""
    logging.getLogger("expsamplers").info(text)
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server and node_id is not None:
        server.send_progress_text(text, node_id)
