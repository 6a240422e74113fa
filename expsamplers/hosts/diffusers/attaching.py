"""`attach`: the swap, in one line."""

from typing import Any

from expsamplers.hosts.diffusers.config import as_edited
from expsamplers.hosts.diffusers.protocol import ExpScheduler
from expsamplers.hosts.diffusers.stock import replaced_scheduler
from expsamplers.hosts.diffusers.traits import is_modular, traits_of
from expsamplers.hosts.diffusers.wrapping import wrappers_of


def attach(pipe: Any, **options: Any) -> ExpScheduler:
    """Give a diffusers pipeline, classic or modular, an `ExpScheduler` for its model, and return that.

    A pipeline that cannot work with it is refused and left as it was, and so is a calibration for another
    architecture. The scheduler does not keep the pipeline alive.

    Args:
        pipe: The pipeline.
        **options: Any option of `ExpScheduler`.
    """
    if wrappers_of(pipe):
        raise ValueError(
            "this pipeline has a forecast, which keeps your own scheduler; use one of the two, or remove() it"
        )
    scheduler = scheduler_for(pipe, **options)
    assign(pipe, scheduler)
    return scheduler


def scheduler_for(pipe: Any, **options: Any) -> ExpScheduler:
    """`attach`, short of the swap itself."""
    traits_of(pipe).check_swappable()
    old: Any = getattr(pipe, "scheduler", None)
    if not hasattr(old, "config"):
        raise TypeError(f"this needs a diffusers pipeline that has a scheduler, not a {type(pipe).__name__}")
    # A config that was never saved does not name its class.
    named = {"_class_name": type(old).__name__} if type(old).__module__.startswith("diffusers.") else {}
    scheduler = ExpScheduler.from_config(as_edited(old.config) | named, **options)
    scheduler.serve(pipe)
    return scheduler


def assign(pipe: Any, scheduler: Any) -> None:
    if is_modular(pipe):
        pipe.update_components(scheduler=scheduler)
    else:
        pipe.scheduler = scheduler


def can_swap(pipe: Any) -> bool:
    """False where only a forecast can be measured."""
    family = traits_of(pipe).family
    return bool(family.forecast_refusal) or not (family.refusal or family.steps_copies)


def own_scheduler(pipe: Any) -> Any:
    """The user's scheduler, also where ours has replaced it."""
    return replaced_scheduler(pipe.scheduler.config) if isinstance(pipe.scheduler, ExpScheduler) else pipe.scheduler
