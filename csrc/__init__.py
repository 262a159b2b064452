"""C++ sources of the CPU backend.

Library NAME is built from the files NAME_* and the common headers, whose names have no underscore.
Its .cpp files form one translation unit, which is compiled for a few entry points at a time; see export.h.
A constant that is "set by hand" was chosen on AMD EPYC processors: Zen 5 for AVX-512, and Zen 3 for AVX2.
"""
