"""The predictions that a run keeps, and the weighted sum over them, which is most of a step's cost.

A history is a value. Adding a prediction gives a new history and leaves the old one as it was, so a run can be
resumed from any copy of its state.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_STACKED_DEPTH = 4  # from here, one matrix-vector product beats a chain of additions...
_CPU_CACHE = 1 << 17  # ...except on a CPU with more values than this, where the product runs on one core
_LEAST_PIVOT = 2.0**-60  # stands in for a state's weight of zero, and changes no digit


def blend(x: Tensor, output: Tensor, weight: float | None, out: Tensor | None = None) -> Tensor:
    """x + weight·output in a tensor of our own. None stands for the output alone."""
    if weight is not None:
        return torch.add(x, output, alpha=weight, out=out)
    return output.to(x.dtype, copy=True) if out is None else out.copy_(output)


class Chain(NamedTuple):
    """Separate tensors, newest first, that are never written to. It serves any layout, and autograd."""

    tensors: tuple[Tensor, ...] = ()

    def advance(
        self, x: Tensor, output: Tensor, weight: float | None, a: float, b: tuple[float, ...], depth: int, one: Tensor
    ) -> tuple[Tensor, Tensor, "Chain"]:
        """The new prediction, the sum a·x + Σ b_j·m_j, and the history that the next row needs."""
        # `add` has one free coefficient, so the sum is formed divided by a. `addr` has two, and ends it.
        pivot, total = a if abs(a) > _LEAST_PIVOT else _LEAST_PIVOT, None
        for older, share in zip(self.tensors, b[1:], strict=False):
            if share:
                total = x.add(older, alpha=share / pivot) if total is None else total.add_(older, alpha=share / pivot)
        newest = blend(x, output, weight)
        if total is None:
            total = x.add(newest, alpha=b[0] / pivot).mul_(pivot)
        elif total.is_contiguous() and newest.is_contiguous():
            total.view(1, -1).addr_(one, newest.view(-1), beta=pivot, alpha=b[0])
        else:
            total.add_(newest, alpha=b[0] / pivot).mul_(pivot)
        return newest, total, Chain((newest, *self.tensors)[: depth - 1])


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
        return depth >= _STACKED_DEPTH and x.is_contiguous() and not (x.is_cpu and x.numel() > _CPU_CACHE)

    def advance(
        self, x: Tensor, output: Tensor, weight: float | None, a: float, b: Tensor, depth: int
    ) -> tuple[Tensor, Tensor, "Stack"]:
        """As for a `Chain`, but `b` is on the device, oldest first."""
        block, end, written = self
        if end != written[0] or end == len(block):
            kept = block[max(0, end + 1 - depth) : end]
            block, end, written = torch.empty_like(block), len(kept), [0]
            block[:end] = kept
        written[0] = stop = end + 1
        newest, size, count = blend(x, output, weight, out=block[end]), x.numel(), b.shape[0]
        columns, total = block.as_strided((size, count), (1, size), (stop - count) * size), x.new_empty(size)
        torch.addmv(x.reshape(-1), columns, b, beta=a, out=total)  # `out=` keeps autocast away
        return newest, total.view_as(x), Stack(block, stop, written)

    def unstacked(self) -> Chain:
        return Chain(self.block[: self.end].flip(0).unbind())
