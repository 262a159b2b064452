"""Seeded problems, error measures and error bounds, shared by the tests and the benchmarks."""
