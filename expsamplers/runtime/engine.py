"""The engine: it applies a plan's rows to tensors. It keeps nothing of a run, whose state is a `RunState`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from expsamplers.core.levels import DATA, Form
from expsamplers.core.plan import Plan, Row
from expsamplers.core.schedules import Schedule
from expsamplers.runtime.history import Chain, Constants, Stack, blend, reclaim
from expsamplers.runtime.thresholding import Threshold

Observer = Callable[[int, Tensor, Tensor, Tensor], None]
"""Is shown each call's index, its state, the predicted x0, and the new state."""

RowSource = Callable[[int, Tensor, Tensor], Row]
"""Is shown each call's index, its state and the predicted x0, and gives a row in place of the plan's."""


class RunState(NamedTuple):
    """Where a run stands. It is plain data that no step changes, so it can be copied, pickled and resumed."""

    call: int = 0
    shape: tuple[int, ...] = ()
    history: tuple[Tensor, ...] | Stack = ()
    rounding: tuple[Tensor, ...] = ()  # what half precision dropped from the latest sample


MID_STEP = RunState(-1)
"""What a run holds while a step is under way, or after one failed."""


class Run:
    """The holder of a run's state. A step replaces it, and reuses the old one's memory if nobody kept a copy."""

    state = RunState()


class Prediction(NamedTuple):
    """A predicted x0, short of one multiplication: few callers want it, and it costs a pass over memory."""

    unscaled: Tensor
    scale: float

    def x0(self) -> Tensor:
        return self.unscaled * self.scale


class _Blend(NamedTuple):
    """u·x + v·output, as `scale`·(x + `weight`·output). The bracket is one operation, and the scale can wait."""

    weight: float | None
    scale: float

    @classmethod
    def of(cls, u: float, v: float) -> _Blend:
        return cls(v / u, u) if u else cls(None, v)


class Engine:
    """It sums in float32 or better, and never reads a value from the device.

    It neither changes nor relies on a tensor that the caller can reach, so callers may edit theirs in place.
    """

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        prediction: str,
        threshold: Threshold | None = None,
        observer: Observer | None = None,
        rows: RowSource | None = None,
    ) -> None:
        schedule.check_prediction(prediction, plan.levels[0])
        self.plan, self._threshold, self._observer, self._rows = plan, threshold, observer, rows
        self.times = [schedule.model_time(level.t) for level in plan.levels]
        self.output_forms: list[Form] = [schedule.output_form(prediction, level) for level in plan.levels[:-1]]
        calls = list(zip(self.output_forms, plan.levels, plan.rows, strict=False))
        self._to_x0 = [_Blend.of(*form.convert(DATA, level)) for form, level, _ in calls]
        self._to_stored = [
            _Blend.of(*(DATA if threshold else form).convert(row.form, level)) for form, level, row in calls
        ]
        self._weights = [self._weights_of(call, row) for call, row in enumerate(plan.rows)]
        self._steps = [
            (row, Chain.of(row.a, weights), *stored, not (threshold or rows) and row.form == DATA)
            for row, weights, stored in zip(plan.rows, self._weights, self._to_stored, strict=True)
        ]
        self.calls, self.draws_noise = len(plan.rows), any(row.c for row in plan.rows)
        self._constants: dict[tuple[torch.device, torch.dtype], list[Constants]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine:
        return self

    def _weights_of(self, call: int, row: Row) -> tuple[float, ...]:
        return tuple(b * self._to_stored[call - age].scale for age, b in enumerate(row.b))

    def upload(self, device: torch.device, dtype: torch.dtype = torch.float32) -> list[Constants]:
        """Each row's numbers on the device. Call it early, so that no step copies."""
        if (device, dtype) not in self._constants:
            weights = [weight for row in self._weights for weight in row[::-1]]
            with torch.inference_mode(False):
                table = _on_device([*weights, *(chain.a for _, chain, *_ in self._steps), 1.0], device, dtype)
                *b, a, one = table.split([*map(len, self._weights), self.calls, 1])
                self._constants[device, dtype] = [Constants(*each, one) for each in zip(b, a.unbind(), strict=True)]
        return self._constants[device, dtype]

    def step(
        self, run: Run, x: Tensor, output: Tensor, draw_noise: Callable[[Tensor], Tensor] = torch.randn_like
    ) -> tuple[Tensor, Prediction]:
        """Apply the run's next row to the sample `x`, given the model's output for it."""
        call, shape, history, dropped = run.state
        shape = shape if call else _checked_shape(x)
        if not x.shape == output.shape == shape:
            raise ValueError(
                f"shapes must agree: the sample is {tuple(x.shape)}, the model output {tuple(output.shape)}, "
                f"and this run began with {shape}"
            )
        run.state = MID_STEP
        tracks_gradients = (output.requires_grad or x.requires_grad) and torch.is_grad_enabled()
        is_half, rounding, dropped = x.dtype.itemsize < 4, list(dropped), ()
        wide = _widen(x, rounding, tracks_gradients) if is_half else x

        row, chain, weight, scale, stores_x0 = self._steps[call]
        prediction = None
        if not stores_x0:
            prediction = Prediction(blend(wide, output, self._to_x0[call].weight), self._to_x0[call].scale)
            if self._threshold:
                output = self._threshold(prediction.x0())
                prediction = Prediction(output, 1.0)
            if self._rows:
                row = self._rows(call, x, prediction.x0())
                chain = Chain.of(row.a, self._weights_of(call, row))

        depth, constants = self.plan.depth, self.upload(wide.device, wide.dtype)[call]
        if call == 0 and not self._rows and Stack.suits(wide, depth):
            history = Stack.empty(wide, min(self.calls, 3 * depth))
        if isinstance(history, Stack) and not tracks_gradients:
            newest, total, history = history.advance(wide, output, weight, row.a, constants.b, depth)
        else:
            kept, history = list(history.tensors() if isinstance(history, Stack) else history), ()
            known = None if tracks_gradients or self._rows else constants
            newest, total = chain.advance(kept, wide, output, weight, depth, known)
            history = tuple(kept)
        prediction = prediction or Prediction(newest, scale)
        if row.c:
            total.add_(draw_noise(wide), alpha=row.c)

        result = total.to(x.dtype) if is_half else total
        if call + 1 < self.calls:
            run.state = RunState(call + 1, shape, history, (total.sub_(result),) if is_half else ())
        else:
            run.state = RunState(call + 1, shape)
            if self._threshold and any(row.b[1:]) and self.plan.levels[-1].sigma == 0:
                result = self._threshold(result)  # a blend of clamped predictions can overshoot the clamp
        if self._observer:
            self._observer(call, x, prediction.x0(), result)
        return result, prediction


def _widen(x: Tensor, rounding: list[Tensor], tracks_gradients: bool) -> Tensor:
    """Give back what was rounded off, so that half precision's error does not grow with the steps."""
    if not rounding:
        return x.float()
    residual, is_free = reclaim(rounding)
    return torch.add(x, residual, out=residual if is_free and not tracks_gradients else None)


def _on_device(values: list[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # a graph can record no copy from the host
        return torch.stack([torch.full((), value, dtype=dtype, device=device) for value in values])
    return torch.tensor(values, dtype=dtype, device=device)


def _checked_shape(x: Tensor) -> tuple[int, ...]:
    if not x.is_floating_point():
        raise TypeError(f"the sample must be a floating-point tensor, not {x.dtype}")
    return tuple(x.shape)
