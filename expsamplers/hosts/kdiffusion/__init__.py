"""The sampler functions that k-diffusion, ComfyUI, A1111 and Forge call, in their space of sigmas."""
