"""What is known about diffusers' pipelines: one table of families, and one reader of a running call."""
