"""The predictions that a run keeps, and the weighted sum over them, which is most of a step's cost.

A history is a value: nothing that a copy of it can reach is ever overwritten. It is either a tuple of tensors, newest
first, which serves any layout and autograd, or a `Stack`.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CPU_CACHE = 1 << 17  # values; beyond it, a CPU's matrix-vector product is slower than its additions
_CPU_SMALL = 1 << 15  # values; up to it, a pass that converts nothing costs less than the Python to avoid it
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


class Constants(NamedTuple):
    """A row's numbers on the device: the weights `b`, oldest first, the state's weight `a`, and a 1."""

    b: Tensor
    a: Tensor
    one: Tensor


class Chain(NamedTuple):
    """a·x + Σ b_j·m_j as a·(x + Σ (b_j/a)·m_j), because `add` has one free coefficient.

    Attributes:
        older: The position in the history and b_j/a, for each j > 0 that counts.
    """

    a: float
    newest: float
    older: tuple[tuple[int, float], ...]

    @classmethod
    def of(cls, a: float, b: Sequence[float]) -> Chain:
        a = a if abs(a) > _LEAST_PIVOT else _LEAST_PIVOT
        return cls(a, b[0] / a, tuple((position, each / a) for position, each in enumerate(b[1:]) if each))

    def advance(
        self,
        history: list[Tensor],
        x: Tensor,
        output: Tensor,
        weight: float | None,
        depth: int,
        constants: Constants | None,
    ) -> tuple[Tensor, Tensor]:
        """The new prediction m_0, which joins `history`, and the sum. Without `constants`, autograd can follow."""
        a, share, older = self
        total = memory = None
        for position, each in older:
            total = x.add(history[position], alpha=each) if total is None else total.add_(history[position], alpha=each)
        is_small = x.is_cpu and x.numel() <= _CPU_SMALL and output.dtype is x.dtype
        is_frugal = constants is not None and not is_small
        if history and len(history) >= depth - 1:
            oldest, is_free = reclaim(history) if is_frugal else (history.pop(), False)
            memory = oldest if is_free else None
        history.insert(0, newest := blend(x, output, weight, memory))
        if total is None:
            total = x.add(newest, alpha=share)
        elif constants and is_frugal and total.is_contiguous() and newest.is_contiguous():
            # `addr` has two free coefficients, which saves a pass.
            total.view(1, -1).addr_(constants.one, newest.view(-1), beta=a, alpha=a * share)
            return newest, total
        else:
            total.add_(newest, alpha=share)
        return newest, total.mul_(constants.a if constants else a)


class Stack(NamedTuple):
    """The rows of one block, oldest first, up to `end`. One product reads each of them once, in one kernel.

    Rows are only appended. All copies share `written`, so one that finds its next row taken moves to a new block.
    """

    block: Tensor
    end: int
    written: list[int]

    @classmethod
    def empty(cls, x: Tensor, rows: int) -> Stack:
        return cls(x.new_empty((rows, *x.shape)), 0, [0])

    @staticmethod
    def suits(x: Tensor, depth: int) -> bool:
        """Whether the product beats a chain of additions. On a CPU, that takes long rows that fit in the cache."""
        return x.is_contiguous() and (depth >= 6 and x.numel() <= _CPU_CACHE if x.is_cpu else depth >= 4)

    def advance(
        self, x: Tensor, output: Tensor, weight: float | None, a: float, b: Tensor, depth: int
    ) -> tuple[Tensor, Tensor, Stack]:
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
