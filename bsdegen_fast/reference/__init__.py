"""Literal implementations of the equations: the oracles of the tests and the baselines of the benchmarks."""
