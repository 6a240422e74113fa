"""Schedules, grids and plans: the numbers that all else is written in. NumPy and SciPy only."""
