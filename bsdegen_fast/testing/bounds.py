"""The maximum relative errors that the tests and the benchmarks accept."""

# The bounds on (Y_T, gradients) for each precision, from docs/precision.md.
EULER_BOUNDS = {
    "full": (1e-5, 1e-3),
    "half": (1e-3, 1e-2),
    "int8": (3e-3, 2e-2),
}

# The bound on the MMD's value and on each gradient, from docs/mmd.md.
MMD_TOLERANCE = 1e-4
# The same with precision="half". The value's error is relative to the biased estimate, for either estimator.
MMD_HALF_TOLERANCE = 1e-2

# The bound on one primitive's difference from the PyTorch backend.
PRIMITIVE_TOLERANCES = {
    "x_path": 1e-5,
    "step": 1e-5,
    "linear_step": 1e-5,
    "activation": 1e-5,
    "layer": 1e-5,
    "mmd": 1e-4,
}

# The same for the head, by operand format. They cover the rounding of both factors of a gradient.
HEAD_TOLERANCES = {
    "torch.float32": 1e-4,
    "torch.float16": 3e-3,
    "torch.bfloat16": 2 * 2**-8,
    "int": 3e-2,
}
