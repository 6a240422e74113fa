"""Runs a plan on tensors: history, precision and noise.

A tensor operation costs a pass over memory on a CPU and a kernel launch on a GPU, and `torch.add` takes
only one free coefficient. So each sum is formed divided by the state's coefficient, its pivot. A stored
prediction simply stays divided, and the new state's pivot is restored by the operation that casts it back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from expsamplers.plan import Plan
from expsamplers.schedules import DATA, Form, Schedule
from expsamplers.thresholding import Threshold

_LEAST_PIVOT = 2.0**-60  # stands in for a state's weight of zero, and changes no digit
_LONG_HISTORY = 6  # from here, one matrix-vector product beats a chain of additions...
_CPU_CACHE = 1 << 17  # ...except on a CPU with more values than this, where both wait for memory


class _Instruction(NamedTuple):
    """A row, with everything worked out that does not need a tensor. Weights are relative to `pivot`."""

    output: Form
    slot: int
    output_weight: float | None  # store state + output_weight·output; None stores the output as it is
    pivot: float
    older: tuple[tuple[int, float], ...]  # slots and their weights
    newest: float
    noise: float


def _slot_count(plan: Plan) -> int:
    """A chain of additions is done with the oldest prediction before it stores the newest, so they share a slot."""
    return plan.depth if plan.depth >= _LONG_HISTORY else max(1, plan.depth - 1)


def _assemble(plan: Plan, schedule: Schedule, prediction: str, thresholded: bool) -> list[_Instruction]:
    instructions, scales, slots = [], [], _slot_count(plan)
    for index, (level, row) in enumerate(zip(plan.levels, plan.rows, strict=False)):
        output = schedule.output_form(prediction, level)
        u, v = (DATA if thresholded else output).convert(row.form, level)
        scales.append(u or v)
        pivot = row.a if abs(row.a) > _LEAST_PIVOT else _LEAST_PIVOT
        (slot, newest), *older = (
            ((index - age) % slots, b * scales[index - age] / pivot) for age, b in enumerate(row.b)
        )
        older = [term for term in older if term[1]]
        instructions.append(
            _Instruction(output, slot, v / u if u else None, pivot, tuple(older), newest, row.c / pivot)
        )
    return instructions


def _working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


class Engine:
    """One run of a plan. It sums in float32 or better, and never reads a value from the device.

    It neither changes nor relies on a tensor that the caller can reach, so callers may edit theirs in place.
    """

    def __init__(self, plan: Plan, schedule: Schedule, prediction: str, threshold: Threshold | None = None) -> None:
        schedule.check_prediction(prediction, plan.levels[0])
        self.plan = plan
        self._threshold = threshold
        self._instructions = _assemble(plan, schedule, prediction, threshold is not None)
        self._weights: Tensor | None = None
        self.rewind()

    def rewind(self) -> None:
        """Go back to the first row."""
        self.index = 0
        self._release()

    def _release(self) -> None:
        self._history: list[Any] = [None] * _slot_count(self.plan)
        self._stack: Tensor | None = None
        self._rounding: tuple[Tensor, float] | None = None
        self._tracks_gradients = False

    def upload(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Put a long history's coefficients on the device, so that no step has to."""
        if self.plan.depth < _LONG_HISTORY:
            return
        if self._weights is None:
            table = [[0.0] * self.plan.depth for _ in self._instructions]
            for weights, instruction in zip(table, self._instructions, strict=True):
                for slot, weight in (*instruction.older, (instruction.slot, instruction.newest)):
                    weights[slot] = weight
            self._weights = torch.tensor(table, dtype=torch.float64)
        self._weights = self._weights.to(dtype).to(device)

    def output_form(self, index: int) -> Form:
        """What the model's output means at row `index`."""
        return self._instructions[index].output

    def x0(self, index: int, x: Tensor, output: Tensor) -> Tensor:
        """The clean sample that `output` predicts at row `index`, thresholded, in the working precision."""
        u, v = self.output_form(index).convert(DATA, self.plan.levels[index])
        x0 = output.to(_working_dtype(x)).mul(v).add_(x, alpha=u)
        return self._threshold(x0) if self._threshold else x0

    def step(self, x: Tensor, output: Tensor, draw_noise: Callable[[Tensor], Tensor] = torch.randn_like) -> Tensor:
        """Apply the next row to the state `x`, given the model's output for it."""
        index = self.index
        _, slot, output_weight, pivot, older, newest, noise = self._instructions[index]
        if index == 0:
            self._begin(x)
        if not x.shape == output.shape == self._shape:
            raise ValueError(
                f"shapes must agree: the sample is {tuple(x.shape)}, the model output {tuple(output.shape)}, "
                f"and this run began with {tuple(self._shape)}"
            )
        if (output.requires_grad or x.requires_grad) and torch.is_grad_enabled():
            self._tracks_gradients, self._stack = True, None
        is_half = x.dtype is not self._dtype
        state = self._widen(x) if is_half else x
        if self._threshold:
            output = self.x0(index, state, output)

        history, total = self._history, None
        is_product = self._stack is not None and len(older) > 2
        for position, weight in () if is_product else older:
            total = _add(state, total, history[position], weight)
        # Reusing the slot saves a large allocation's page faults, but autograd cannot follow `out=`.
        buffer = None if self._tracks_gradients else history[slot]
        if output_weight is not None:
            history[slot] = torch.add(state, output, alpha=output_weight, out=buffer)
        else:
            history[slot] = output.to(self._dtype, copy=True) if buffer is None else buffer.copy_(output)
        total = self._add_stack(state, index) if is_product else _add(state, total, history[slot], newest)
        if noise:
            total.add_(draw_noise(state), alpha=noise)

        self._rounding = None
        result = self._narrow(total, pivot, x.dtype) if is_half else total if pivot == 1 else total.mul_(pivot)
        self.index = index + 1
        if self.index == len(self._instructions):
            self._release()
            if self._threshold and older and self.plan.levels[-1].sigma == 0:
                return self._threshold(result)  # a blend of clamped predictions can overshoot the clamp
        return result

    def _begin(self, x: Tensor) -> None:
        if not x.is_floating_point():
            raise TypeError(f"the sample must be a floating-point tensor, not {x.dtype}")
        self._shape, self._dtype = x.shape, _working_dtype(x)
        if self.plan.depth >= _LONG_HISTORY and x.is_contiguous() and not (x.is_cpu and x.numel() > _CPU_CACHE):
            self.upload(x.device, self._dtype)
            stack = x.new_empty((self.plan.depth, *x.shape), dtype=self._dtype)
            self._history = list(stack.unbind())
            self._stack = stack.view(self.plan.depth, -1).T

    def _add_stack(self, state: Tensor, index: int) -> Tensor:
        assert self._stack is not None
        assert self._weights is not None
        total = state.clone(memory_format=torch.contiguous_format)
        total.view(-1).addmv_(self._stack[:, : index + 1], self._weights[index, : index + 1])  # in place: no autocast
        return total

    def _widen(self, x: Tensor) -> Tensor:
        """Give back what `_narrow` rounded off, so that half precision's error does not grow with the steps."""
        if self._rounding is None:
            return x.to(self._dtype)
        residual, pivot = self._rounding
        return torch.add(x, residual, alpha=pivot, out=None if self._tracks_gradients else residual)

    def _narrow(self, total: Tensor, pivot: float, dtype: torch.dtype) -> Tensor:
        if self._tracks_gradients:
            x = (total * pivot).to(dtype)
        else:
            x = torch.mul(total, pivot, out=torch.empty_like(total, dtype=dtype))
        self._rounding = total.sub_(x, alpha=1 / pivot), pivot
        return x


def _add(state: Tensor, total: Tensor | None, term: Tensor, weight: float) -> Tensor:
    """Add a term to the running total, which begins as a new tensor so that the state is left alone."""
    return torch.add(state, term, alpha=weight) if total is None else total.add_(term, alpha=weight)
