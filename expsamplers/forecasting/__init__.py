"""All of a forecast that knows no host: which steps call the model, the rows, `Forecaster` and the miss."""
