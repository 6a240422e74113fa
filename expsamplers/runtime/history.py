"""The predictions that a run keeps, and the weighted sum over them, which is most of a step's cost.

A history is a value: nothing that a copy of it can reach is ever overwritten. It is either a tuple of tensors, newest
first, which serves any layout and autograd, or a `Stack`.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

_CPU_CACHE = 1 << 17  # values; beyond it, a CPU's matrix-vector product is slower than its additions
_LEAST_PIVOT = 2.0**-60  # stands in for a state's weight of zero, and changes no digit


def blend(x: Tensor, output: Tensor, weight: float | None, out: Tensor | None = None) -> Tensor:
    """x + weight·output in a tensor of our own. None stands for the output alone."""
    if weight is not None:
        return torch.add(x, output, alpha=weight, out=out)
    return output.to(x.dtype, copy=True) if out is None else out.copy_(output)


def reclaim(tensors: list[Tensor]) -> tuple[Tensor, bool]:
    """Take out the last tensor, and say whether it may be overwritten: whether nothing else refers to it."""
    memory, reference = tensors[-1].detach(), weakref.ref(tensors.pop())
    return memory, reference() is None


def advance_chain(
    history: list[Tensor],
    x: Tensor,
    output: Tensor,
    weight: float | None,
    a: float,
    b: tuple[float, ...],
    depth: int,
    one: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The new prediction m_0, which joins `history`, and a·x + Σ b_j·m_j. Without `one`, autograd can follow."""
    # `add` has one free coefficient, so the sum is formed divided by a.
    pivot, total = a if abs(a) > _LEAST_PIVOT else _LEAST_PIVOT, None
    for age in range(1, len(b)):
        if share := b[age] / pivot:
            total = x.add(history[age - 1], alpha=share) if total is None else total.add_(history[age - 1], alpha=share)
    oldest, is_free = reclaim(history) if history and len(history) >= depth - 1 else (None, False)
    history.insert(0, newest := blend(x, output, weight, out=oldest if is_free and one is not None else None))
    if total is None:
        return newest, x.add(newest, alpha=b[0] / pivot).mul_(pivot)
    if one is not None and total.is_contiguous() and newest.is_contiguous():
        total.view(1, -1).addr_(one, newest.view(-1), beta=pivot, alpha=b[0])  # two free coefficients: one pass less
        return newest, total
    return newest, total.add_(newest, alpha=b[0] / pivot).mul_(pivot)


class Stack(NamedTuple):
    """The rows of one block, oldest first, up to `end`. One product reads each of them once, in one kernel.

    Rows are only appended. All copies share `written`, so one that finds its next row taken moves to a new block.
    """

    block: Tensor
    end: int
    written: list[int]

    @classmethod
    def empty(cls, x: Tensor, rows: int) -> "Stack":
        return cls(x.new_empty((rows, *x.shape)), 0, [0])

    @staticmethod
    def suits(x: Tensor, depth: int) -> bool:
        """Whether the product beats a chain of additions. On a CPU, that takes long rows that fit in the cache."""
        return x.is_contiguous() and (depth >= 6 and x.numel() <= _CPU_CACHE if x.is_cpu else depth >= 4)

    def advance(
        self, x: Tensor, output: Tensor, weight: float | None, a: float, b: Tensor, depth: int
    ) -> tuple[Tensor, Tensor, "Stack"]:
        """The new prediction, the sum and the new stack. `b` is on the device, oldest first."""
        block, end, written = self
        if end != written[0] or end == block.shape[0]:
            kept = block[max(0, end + 1 - depth) : end]
            block, end, written = torch.empty_like(block), len(kept), [0]
            block[:end] = kept
        written[0] = stop = end + 1
        newest, size, count = blend(x, output, weight, out=block[end]), x.numel(), b.shape[0]
        columns = block.as_strided((size, count), (1, size), (stop - count) * size)
        total = x.clone(memory_format=torch.contiguous_format)
        total.view(-1).addmv_(columns, b, beta=a)  # in place, which keeps autocast away
        return newest, total, Stack(block, stop, written)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.block[: self.end].flip(0).unbind()
