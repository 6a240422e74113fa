"""Methods as data, the default, and the way from a request to a plan. NumPy and SciPy only."""
