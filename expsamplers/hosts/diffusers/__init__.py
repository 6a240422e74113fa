"""Reading a diffusers pipeline, and connecting it to our scheduler or to a forecast."""
