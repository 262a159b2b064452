"""The cases that the benchmarks measure."""
