"""Running a plan on tensors: the engine, noise, thresholding, guidance, `sample`, `invert` and `capture`."""
