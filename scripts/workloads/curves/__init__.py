"""The stock schedulers' error on each image of each workload, as bench_rivals.py measured it."""

import json
import math
from pathlib import Path

import numpy as np
import torch

from expsamplers.tools.results import Measurement
from workloads.settings import Setting


def path_of(setting: Setting) -> Path:
    return Path(__file__).with_name(f"{setting}.json")


def load(setting: Setting, curve: str) -> list[Measurement]:
    """The curve "best", of the best stock setting at each budget, or "own", of the pipeline's own scheduler."""
    return [
        Measurement(each["sampler"], each["steps"], each["calls"], np.array(each["errors"]), math.nan, torch.empty(0))
        for each in json.loads(path_of(setting).read_bytes())[curve]
    ]
