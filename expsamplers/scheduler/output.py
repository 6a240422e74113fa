"""What `step` returns."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor


class StepOutput(tuple[Tensor, ...]):
    """The pair (prev_sample, pred_original_sample), also by attribute and by key.

    Few pipelines want the predicted x0, and it would cost as much as the step. So it is computed when it
    is first read, from the tensors that `step` was given: read it before you overwrite those in place.
    """

    _FIELDS = ("prev_sample", "pred_original_sample")
    prev_sample: Tensor
    _predict: Callable[[], Tensor]

    @classmethod
    def of(cls, prev_sample: Tensor, predict: Callable[[], Tensor]) -> "StepOutput":
        output = cls((prev_sample,))
        output.prev_sample, output._predict = prev_sample, predict
        return output

    @cached_property
    def pred_original_sample(self) -> Tensor:
        return self._predict()

    def __len__(self) -> int:
        return 2

    def __iter__(self) -> Iterator[Tensor]:
        yield self.prev_sample
        yield self.pred_original_sample

    def __getitem__(self, key: Any) -> Any:
        if key == 0:
            return self.prev_sample
        return getattr(self, key) if key in self._FIELDS else (*self,)[key]


class CompiledStepOutput(NamedTuple):
    """The same pair under `torch.compile`, which cannot trace a tuple that fills itself in."""

    prev_sample: Tensor
    pred_original_sample: Tensor
