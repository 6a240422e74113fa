"""What `step` returns."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from expsamplers.runtime.engine import Prediction


class _PendingX0:
    """Holds x0's place in the tuple. `torch.stack` reads a tuple's items directly, and so comes here."""

    def __init__(self, prediction: Prediction, dtype: torch.dtype) -> None:
        self._prediction, self._dtype = prediction, dtype

    @cached_property
    def tensor(self) -> Tensor:
        return self._prediction.x0().to(self._dtype)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def filled(value: Any) -> Any:
            return (*value,) if isinstance(value, StepOutput) else value

        return function(*map(filled, args), **{name: filled(value) for name, value in (kwargs or {}).items()})


class StepOutput(tuple[Any, ...]):
    """The pair (prev_sample, pred_original_sample), also by attribute and by key.

    Few pipelines want the predicted x0, so it is scaled and cast when first read, from a tensor of the engine's own.
    """

    _FIELDS = ("prev_sample", "pred_original_sample")

    @classmethod
    def of(cls, prev_sample: Tensor, prediction: Prediction) -> StepOutput:
        return cls((prev_sample, _PendingX0(prediction, prev_sample.dtype)))

    @property
    def prev_sample(self) -> Tensor:
        return tuple.__getitem__(self, 0)

    @property
    def pred_original_sample(self) -> Tensor:
        x0 = tuple.__getitem__(self, 1)
        return x0.tensor if isinstance(x0, _PendingX0) else x0

    def __iter__(self) -> Iterator[Tensor]:
        yield self.prev_sample
        yield self.pred_original_sample

    def __getitem__(self, key: Any) -> Any:
        if key == 0:
            return tuple.__getitem__(self, 0)
        return getattr(self, key) if key in self._FIELDS else (*self,)[key]

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self, *other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ((*self,),)

    def __repr__(self) -> str:
        return f"StepOutput{(*self,)!r}"


class CompiledStepOutput(NamedTuple):
    """The same pair under `torch.compile`, which cannot trace a tuple that fills itself in."""

    prev_sample: Tensor
    pred_original_sample: Tensor
