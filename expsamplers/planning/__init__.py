"""From a request to a plan: names, calibrations and their file, and the one function that chooses."""
