"""`calibrate` and `compare` as users call them, their reports, and the command line."""
