"""Runs a plan on tensors: history, precision and noise.

A tensor operation costs a pass over memory on a CPU and a kernel launch on a GPU, and `torch.add` takes
only one free coefficient. So each sum is formed divided by its first coefficient, its pivot. A stored
prediction simply stays divided, and the state's pivot is restored by the operation that casts it back.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from expsamplers.plan import Plan
from expsamplers.schedules import DATA, Form, Schedule
from expsamplers.thresholding import Threshold

_NEGLIGIBLE = 1e-20  # a smaller coefficient changes no digit, and could overflow float32 as a pivot
_LONG_HISTORY = 5  # from here, one matrix-vector product beats a chain of additions...
_CPU_CACHE = 1 << 17  # ...except on a CPU with more values than this, where both wait for memory

_STATE, _NOISE = -2, -1  # positions among the operands, after the history


class _Instruction(NamedTuple):
    """A row, with everything worked out that does not need a tensor."""

    output: Form
    slot: int
    output_weight: float | None  # store state + output_weight·output; None stores the output as it is
    pivot_operand: int
    pivot: float
    terms: tuple[tuple[int, float], ...]  # further operands, and their coefficients over the pivot
    draws_noise: bool


def _assemble(plan: Plan, schedule: Schedule, prediction: str, thresholded: bool) -> list[_Instruction]:
    instructions, scales = [], []
    for index, (level, row) in enumerate(zip(plan.levels, plan.rows, strict=False)):
        output = schedule.output_form(prediction, level)
        u, v = (DATA if thresholded else output).convert(row.form, level)
        scales.append(u or v)
        history = [((index - age) % plan.depth, b * scales[index - age]) for age, b in enumerate(row.b)]
        terms = [term for term in [(_STATE, row.a), *history, (_NOISE, row.c)] if abs(term[1]) > _NEGLIGIBLE]
        (pivot_operand, pivot), *others = terms or [(_STATE, _NEGLIGIBLE)]
        instructions.append(
            _Instruction(
                output=output,
                slot=index % plan.depth,
                output_weight=v / u if u else None,
                pivot_operand=pivot_operand,
                pivot=pivot,
                terms=tuple((operand, weight / pivot) for operand, weight in others),
                draws_noise=abs(row.c) > _NEGLIGIBLE,
            )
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
        self._operands: list[Tensor | None] = [None] * (self.plan.depth + 2)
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
                for operand, weight in instruction.terms:
                    if operand >= 0:
                        weights[operand] = weight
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
        _, slot, output_weight, pivot_operand, pivot, terms, draws_noise = self._instructions[index]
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

        # Reusing the slot saves a large allocation's page faults, but autograd cannot follow `out=`.
        operands = self._operands
        buffer = None if self._tracks_gradients else operands[slot]
        if output_weight is not None:
            operands[slot] = torch.add(state, output, alpha=output_weight, out=buffer)
        else:
            operands[slot] = output.to(self._dtype, copy=True) if buffer is None else buffer.copy_(output)
        operands[_STATE], operands[_NOISE] = state, draw_noise(state) if draws_noise else None

        if self._stack is not None and pivot_operand == _STATE and not draws_noise and len(terms) > 2:
            total = self._add_stack(state, index)
        else:
            total = _weighted_sum(operands, pivot_operand, terms)
        operands[_STATE] = operands[_NOISE] = self._rounding = None
        result = self._narrow(total, pivot, x.dtype) if is_half else total if pivot == 1 else total.mul_(pivot)
        self.index = index + 1
        if self.index == len(self._instructions):
            self._release()
            if self._threshold and terms and self.plan.levels[-1].sigma == 0:
                return self._threshold(result)  # a blend of clamped predictions can overshoot the clamp
        return result

    def _begin(self, x: Tensor) -> None:
        if not x.is_floating_point():
            raise TypeError(f"the sample must be a floating-point tensor, not {x.dtype}")
        self._shape, self._dtype = x.shape, _working_dtype(x)
        if self.plan.depth >= _LONG_HISTORY and x.is_contiguous() and not (x.is_cpu and x.numel() > _CPU_CACHE):
            self.upload(x.device, self._dtype)
            stack = x.new_empty((self.plan.depth, *x.shape), dtype=self._dtype)
            self._operands[: self.plan.depth] = stack.unbind()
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
        return torch.add(x, residual, alpha=pivot)

    def _narrow(self, total: Tensor, pivot: float, dtype: torch.dtype) -> Tensor:
        if self._tracks_gradients:
            x = (total * pivot).to(dtype)
        else:
            x = torch.mul(total, pivot, out=torch.empty_like(total, dtype=dtype))
        self._rounding = total.sub_(x, alpha=1 / pivot), pivot
        return x


def _weighted_sum(operands: list, first: int, terms: tuple[tuple[int, float], ...]) -> Tensor:
    """operands[first] + Σ weight·operands[position], as a new tensor."""
    total = None
    for position, weight in terms:
        if total is None:
            total = torch.add(operands[first], operands[position], alpha=weight)
        else:
            total.add_(operands[position], alpha=weight)
    return operands[first].clone() if total is None else total
