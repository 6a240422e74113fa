"""Fitting plans to a model: reference runs, the grid, the rows, and the check on other runs."""
