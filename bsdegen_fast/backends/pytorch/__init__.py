"""The PyTorch backend: tiled plain PyTorch, for any device and for float64."""
