"""The published timesteps, and where on them a pipeline is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Timeline:
    """Pipelines hand back elements of the tensor that we published. Such an element's address gives its
    position, with no read from the device.
    """

    def __init__(self, values: list[float], dtype: torch.dtype, device: Any, previous: "Timeline | None") -> None:
        self.values = values
        self.tensor = torch.tensor(values, dtype=torch.float64).to(dtype).to(device)
        # A loop over the tensor before this one is recognised too: it may belong to another request.
        self._published: list[tuple[Tensor, list[float]]] = [
            (self.tensor, values),
            *(previous._published[:1] if previous else ()),
        ]
        self._is_integer_scale = max(values) > 10

    def _by_address(self, timestep: Tensor) -> tuple[list[float], int] | None:
        address = timestep.data_ptr()
        for tensor, values in self._published:
            index = (address - tensor.data_ptr()) // tensor.element_size()
            if 0 <= index < len(values):
                return values, index
        return None

    def _is_near(self, value: float, index: int) -> bool:
        """Callers round timesteps to integers or to bfloat16."""
        return abs(value - self.values[index]) <= max(0.005 * abs(value), 1.0 if self._is_integer_scale else 1e-3)

    def locate(self, timestep: Tensor | float) -> int:
        """The position of a run's first timestep. This may read one value from the device."""
        if isinstance(timestep, Tensor):
            found = self._by_address(timestep)
            if found and found[0] is self.values:
                return found[1]
            timestep = timestep.flatten()[0].item()
        # Of two calls at one level, the later begins a step.
        index = len(self.values) - 1 - int(np.abs(np.array(self.values[::-1]) - timestep).argmin())
        if not self._is_near(timestep, index):
            raise ValueError(f"timestep {timestep} is not one of scheduler.timesteps")
        return index

    def contradicts(self, timestep: Tensor | float, index: int) -> bool:
        """Whether `timestep` is known, without a read from the device, not to be the one at `index`."""
        if not isinstance(timestep, Tensor):
            return not self._is_near(timestep, index)
        found = self._by_address(timestep)
        return found is not None and found[0][found[1]] != self.values[index]
