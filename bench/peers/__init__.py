"""The baselines and other libraries that the benchmarks compare with."""
