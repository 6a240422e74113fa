"""What is known of diffusers' own schedulers: their levels, their outputs and their steps."""
