"""Exponential-integrator samplers for pretrained diffusion and flow models."""

import lazy_loader

__version__ = "0.3.0"

# Names load on first use, so that the command line's help and the planning layers need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
