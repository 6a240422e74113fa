"""A run that is made to measure a model, rather than for its picture."""

from collections.abc import Callable
from typing import NamedTuple

from expsamplers.core.plan import Plan
from expsamplers.runtime.engine import Observer, RowSource
from expsamplers.solvers.request import Request


class Trial(NamedTuple):
    """Whoever makes the run asks for `steps` calls as usual, but `choose` answers the request."""

    steps: int
    choose: Callable[[Request], Plan]
    observer: Observer | None = None
    rows: RowSource | None = None
