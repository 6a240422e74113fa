"""What the benchmarks run: trained networks, the pipelines that present them, and the stock schedulers' errors."""
