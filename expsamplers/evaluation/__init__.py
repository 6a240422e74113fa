"""Error against model calls, for any scheduler. Serves `expsamplers compare` and the benchmarks."""
