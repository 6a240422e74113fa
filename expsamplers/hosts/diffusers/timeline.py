"""The published timesteps, and where on them a pipeline is."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SHARED = "Call set_timesteps() before each run, and give each concurrent request its own scheduler.fork()."
_REMEMBERED = 8


def position_in(timesteps: Tensor, timestep: object) -> int | None:
    """Which element of `timesteps` this is, if any. Its address tells, with no read from the device."""
    if not isinstance(timestep, Tensor):
        return None
    index = (timestep.data_ptr() - timesteps.data_ptr()) // timesteps.itemsize
    return index if 0 <= index < timesteps.shape[0] else None


def nearest_position(values: list[float], timestep: float) -> int:
    """Of two calls at one level, the later begins a step."""
    return len(values) - 1 - int(np.abs(np.array(values[::-1]) - timestep).argmin())


class Timeline(NamedTuple):
    """Pipelines hand back elements of the tensor that we published.

    Attributes:
        earlier: Those of the runs before, whose loops are recognised too: they may belong to other requests.
        has_moved: Whether the values were changed after they were published.
    """

    values: list[float]
    tensor: Tensor
    earlier: tuple[Timeline, ...] = ()
    has_moved: bool = False

    @classmethod
    def of(
        cls, values: list[float], dtype: torch.dtype, device: str | torch.device | None, previous: Timeline | None
    ) -> Timeline:
        tensor = torch.tensor(values, dtype=torch.float64).to(dtype).to(device)
        return cls(values, tensor, (previous._replace(earlier=()), *previous.earlier[:_REMEMBERED]) if previous else ())

    def moved(self, values: list[float]) -> Timeline:
        """Overwrite the tensor, and with it the slices that a loop has taken."""
        with torch.inference_mode(self.tensor.is_inference()):
            self.tensor.copy_(torch.tensor(values))
        return self._replace(values=values, has_moved=True)

    def index_of(self, timesteps: Tensor | float) -> int | None:
        """The position of the one value that `timesteps` holds, if it is one of ours. This reads from the device."""
        given = set(torch.as_tensor(timesteps).flatten().tolist())
        published = np.array(self.values, dtype=np.float32).tolist()
        return published.index(given.pop()) if len(given) == 1 and given <= set(published) else None

    def followed_by(self, timestep: Tensor | float) -> Timeline:
        """The timeline of the loop that takes a run's first step. It may have kept an earlier run's equal timesteps."""
        for other in (
            self.earlier if isinstance(timestep, Tensor) and position_in(self.tensor, timestep) is None else ()
        ):
            if (position := position_in(other.tensor, timestep)) is not None:
                if other.values != self.values or position:
                    raise RuntimeError(f"step() got a timestep of a run that another has replaced. {SHARED}")
                return other._replace(earlier=(self._replace(earlier=()), *self.earlier))
        return self

    def _is_near(self, value: float, index: int) -> bool:
        """Callers round timesteps to integers or to bfloat16."""
        is_integer_scale = max(self.values[0], self.values[-1]) > 10
        return abs(value - self.values[index]) <= max(0.005 * abs(value), 1.0 if is_integer_scale else 1e-3)

    def locate(self, timestep: Tensor | float, begin_index: int | None) -> int:
        """The position of a run's first timestep. This may read one value from the device."""
        if begin_index == len(self.values):
            raise RuntimeError(f"this run has no step left. {SHARED}")
        if begin_index is not None and not self.has_moved:
            return begin_index
        if isinstance(timestep, Tensor):
            if (position := position_in(self.tensor, timestep)) is not None:
                return position
            timestep = timestep.flatten()[0].item()
        if begin_index is not None and not self._is_near(timestep, begin_index):
            raise ValueError("add_noise moved the timesteps to suit this edit; read scheduler.timesteps after it")
        index = nearest_position(self.values, timestep)
        if not self._is_near(timestep, index):
            raise ValueError(f"timestep {timestep} is not one of scheduler.timesteps")
        return index if begin_index is None else begin_index

    def check(self, timestep: Tensor | float, index: int, is_first: bool) -> None:
        """Refuse a timestep that is known, without a read from the device, not to be the one at `index`."""
        values = self.values
        if index >= len(values):
            raise RuntimeError(f"this run's {len(values)} steps are done. {SHARED}")
        if not isinstance(timestep, Tensor):
            is_right = self._is_near(timestep, index)
        elif timestep.ndim and _differ(timestep, may_read=timestep.is_cpu or is_first):
            raise ValueError("step() got a different timestep for each sample, but a plan takes them all together")
        elif (position := position_in(self.tensor, timestep)) is not None:
            is_right = values[position] == values[index]
        elif any(position_in(other.tensor, timestep) is not None for other in self.earlier):
            raise RuntimeError(f"step() got a timestep of a run that another has replaced. {SHARED}")
        else:
            return
        if not is_right:
            raise RuntimeError(f"step() got timestep {timestep}, but the next one is {values[index]}. {SHARED}")


def _differ(timesteps: Tensor, may_read: bool) -> bool:
    return may_read and any(timesteps.stride()) and len(set(timesteps.flatten().tolist())) > 1
