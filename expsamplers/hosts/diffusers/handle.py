"""`forecast`, and the handle that it returns."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from expsamplers.forecasting.forecaster import Reporting
from expsamplers.forecasting.planner import Options, check_speedup
from expsamplers.hosts.diffusers.attaching import scheduler_for
from expsamplers.hosts.diffusers.caches import check_no_cache
from expsamplers.hosts.diffusers.gates import networks_of
from expsamplers.hosts.diffusers.reading import check_readable
from expsamplers.hosts.diffusers.session import Session
from expsamplers.hosts.diffusers.traits import part, traits_of
from expsamplers.hosts.diffusers.wrapping import set_wrappers, wrappers_of
from expsamplers.solvers.calibration import Calibration, CalibrationSource

_busy: set[int] = set()  # the schedulers that are in a call
_lock = threading.Lock()


def forecast(
    pipe: Any, speedup: float = 3, calibration: CalibrationSource = None, real_steps: Iterable[int] = ()
) -> Forecast:
    """Make a diffusers pipeline give nearly the pictures that it gives now, in fewer model calls.

    Its scheduler, steps and seeds stay. At most steps no network runs, and the scheduler gets a forecast of the
    guided output. A forecast that the pipeline has already is replaced; after a `with` block, it is back.

    Args:
        pipe: The pipeline, with a diffusers scheduler.
        speedup: A run of N steps makes at most ⌈N / speedup⌉ model calls, unless something changes during it.
            With 1, nothing changes at all.
        calibration: What `calibrate_forecast` made of this model, or its path.
        real_steps: Further steps that call the model, as callbacks count them. A negative number counts from the end.
    """
    options = Options.read(speedup, calibration, real_steps)
    if not hasattr(part(pipe, "scheduler"), "config") or not networks_of(pipe):
        raise TypeError(f"this needs a diffusers pipeline with a scheduler and a network, not a {type(pipe).__name__}")
    traits_of(pipe).check_forecastable()
    _check_parts(pipe, options)
    if options.calibration:
        check_calibration(pipe, options.calibration)
    return Forecast(pipe, options)


def check_calibration(pipe: Any, calibration: Calibration) -> None:
    """Refuse a calibration of another model."""
    calibration.check_architecture(traits_of(pipe).architecture)
    if calibration.schedule:
        scheduler_for(pipe, calibration=calibration)


def _check_parts(pipe: Any, options: Options) -> None:
    check_readable(pipe.scheduler)
    if options.speedup > 1:
        check_no_cache(pipe, "which counts the model calls that a forecast skips")


class Forecast(Reporting):
    """What `forecast` returns. As a context manager, it removes itself at the end."""

    _NO_RUN = (
        "the pipeline has taken no step. A forecast serves only calls of the pipeline itself; "
        "in a loop of your own, use es.Forecaster"
    )

    def __init__(self, pipe: Any, options: Options) -> None:
        super().__init__()
        self.speedup, self._options, self._pipe = options.speedup, options, weakref.ref(pipe)
        self._is_in_block = False
        self._unused_timesteps = getattr(pipe.scheduler, "timesteps", None)
        *older, latest = wrappers_of(pipe) or [None]
        set_wrappers(pipe, [*(each for each in older if each._is_in_block), *filter(None, [latest]), self])

    def serve(self, plain_call: Callable[..., Any], pipe: Any, /, *args: Any, **keywords: Any) -> Any:
        """The pipeline's `__call__` comes here."""
        options = replace(self._options, speedup=check_speedup(self.speedup))
        _check_parts(pipe, options)
        call, session = inspect.signature(plain_call).bind(pipe, *args, **keywords), Session(pipe, options)
        for each in wrappers_of(pipe):
            each._unused_timesteps = None
        with _alone_with(pipe.scheduler):
            try:
                return session.run(plain_call, call)
            finally:
                self._report(*session.outcome())

    def remove(self) -> None:
        """Leave the pipeline without this forecast, and without any that it replaced outside a `with` block."""
        if (pipe := self._pipe()) is not None and self in (wrappers := wrappers_of(pipe)):
            index = wrappers.index(self)
            older = [each for each in wrappers[:index] if each._is_in_block or self._is_in_block]
            set_wrappers(pipe, older + wrappers[index + 1 :])

    def __enter__(self) -> Self:
        self._is_in_block = True
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.remove()
        timesteps = getattr(part(self._pipe(), "scheduler"), "timesteps", None)
        is_unused = self._unused_timesteps is not None and not error
        if is_unused and timesteps is not None and timesteps is not self._unused_timesteps:  # so a loop has set them
            warnings.warn(f"Nothing was skipped: {self._NO_RUN}.", stacklevel=2)


@contextmanager
def _alone_with(scheduler: Any) -> Iterator[None]:
    with _lock:
        if id(scheduler) in _busy:
            raise RuntimeError(
                "this scheduler is in another call. Give each concurrent request a pipeline with a scheduler of its own"
            )
        _busy.add(id(scheduler))
    try:
        yield
    finally:
        _busy.discard(id(scheduler))
