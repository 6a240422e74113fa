"""`forecast`: the user's own scheduler takes all its steps, and most model outputs are forecast."""
