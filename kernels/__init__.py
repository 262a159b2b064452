"""The Triton backend: kernels and their launchers, with one module for each operation.

A constant marked "heuristic" was chosen by hand from hardware limits and compiler output, and is not timed on a GPU.
Triton compares every global constexpr of a kernel at each launch, so a constant that one function uses is local to it.
"""
