"""The radial kernels, as device functions of r² = distances + offsets, with an offset for each row.

A pair's *slope* is −∂k/∂r² divided by `compute_slope_scale`, and is never negative.
"""

import triton
import triton.language as tl

RUN_LENGTH = tl.constexpr(8)  # the number of kernel values that are summed in float32, before conversion to float64


@triton.jit
def sum_runs(values):
    """(tile, tile / RUN_LENGTH): partial sums of each row. A run lies in one thread's registers."""
    runs = tl.reshape(values, (values.shape[0], RUN_LENGTH, values.shape[1] // RUN_LENGTH))
    return tl.sum(runs, axis=1)


@triton.jit
def load_inverse_variance(problem, index):
    sigma = tl.load(problem.parameters_ptr + index)
    return 1 / (sigma * sigma)


@triton.jit
def evaluate_profile(distances, offsets, inverse_variance, CONFIG):
    """φ(u) for u = r²/σ², and a ratio such that φ′(u) is proportional to φ(u) · ratio, or for energy to ratio alone."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    MAX_FINITE: tl.constexpr = 3.4e38  # just below the largest float32
    MIN_NORMAL: tl.constexpr = 2e-38  # just above the smallest normal float32
    if CONFIG.kernel == "rbf":
        rate = inverse_variance * (-0.5 * LOG2_E)
        value = tl.exp2(distances * rate + offsets * rate)
        ratio = 1.0
    elif CONFIG.kernel == "multiscale" or CONFIG.kernel == "imq":  # a division would take five instructions
        root = tl.rsqrt(distances * inverse_variance + (offsets * inverse_variance + 1))
        ratio = root * root
        value = root if CONFIG.kernel == "imq" else ratio
    else:
        u = distances * inverse_variance + offsets * inverse_variance
        u = tl.minimum(u, MAX_FINITE, tl.PropagateNan.ALL)
        ratio = tl.rsqrt(u + MIN_NORMAL)
        value = -u * ratio if CONFIG.kernel == "energy" else tl.exp2(u * ratio * -LOG2_E)
    return value, ratio


@triton.jit
def _evaluate_profile_minus_one(u, CONFIG):
    """φ(u) − 1 for u < 2, with no cancellation."""
    EXPM1_DEGREE: tl.constexpr = 12  # of the Taylor series, which for those u is exact to float32's precision
    if CONFIG.kernel == "multiscale":
        difference = -u / (1 + u)
    elif CONFIG.kernel == "imq":
        difference = -u / (1 + u + tl.sqrt(1 + u))
    else:
        exponent = -0.5 * u if CONFIG.kernel == "rbf" else -tl.sqrt(tl.abs(u))
        difference = 1.0
        coefficient = 1.0
        for power in tl.static_range(EXPM1_DEGREE, 1, -1):  # Horner's rule for 12! · expm1(exponent) / exponent
            coefficient *= power
            difference = difference * exponent + coefficient
        difference *= exponent * (1 / coefficient)
    return difference


@triton.jit
def evaluate_radial(problem, distances, offsets, weights, max_squared, CONFIG):
    """The weighted sums of runs of kernel values, in float64, and each pair's weighted slope.

    A bandwidth that is large relative to `max_squared`, a bound on r², gives values near 1, whose differences
    float32 would lose. For those bandwidths the sums are of φ − 1, and the third result is their count.
    """
    MAX_UNROLLED_BANDWIDTHS: tl.constexpr = 8  # heuristic
    MAX_NEAR_ONE_U: tl.constexpr = 2  # φ(u) − 1 is evaluated directly for u below this
    UNROLL: tl.constexpr = min(CONFIG.bandwidth_count, MAX_UNROLLED_BANDWIDTHS)
    large_count = 0
    if CONFIG.kernel != "energy":
        for index in tl.range(CONFIG.bandwidth_count, loop_unroll_factor=UNROLL):
            max_u = max_squared * load_inverse_variance(problem, index)
            large_count += (max_u < MAX_NEAR_ONE_U).to(tl.int32)
    sums = tl.zeros((CONFIG.tile, CONFIG.tile // RUN_LENGTH), tl.float32)
    if large_count > 0:
        for index in range(CONFIG.bandwidth_count):
            inverse_variance = load_inverse_variance(problem, index)
            if max_squared * inverse_variance < MAX_NEAR_ONE_U:
                u = (distances + offsets) * inverse_variance
                sums += sum_runs(_evaluate_profile_minus_one(u, CONFIG) * weights)
    slopes = tl.full((CONFIG.tile, CONFIG.tile), -0.0, tl.float32)  # unlike 0 + a, −0 + a compiles to no instruction
    for index in tl.range(CONFIG.bandwidth_count, loop_unroll_factor=UNROLL):
        inverse_variance = load_inverse_variance(problem, index)
        value, ratio = evaluate_profile(distances, offsets, inverse_variance, CONFIG)
        is_large = (large_count > 0) & (max_squared * inverse_variance < MAX_NEAR_ONE_U)
        sums += tl.where(is_large, 0.0, sum_runs(value * weights))
        slope = ratio if CONFIG.kernel == "energy" else value * ratio
        slopes += slope * inverse_variance if CONFIG.bandwidth_count > 1 else slope
    return sums.to(tl.float64), slopes * weights, large_count


@triton.jit
def compute_slope_scale(problem, CONFIG):
    scale = 1.0 if CONFIG.kernel == "multiscale" else 0.5
    if CONFIG.bandwidth_count == 1:
        scale *= load_inverse_variance(problem, 0)
    return scale


@triton.jit
def differentiate_bandwidth(problem, squared, index, CONFIG):
    """∂φ/∂σ = −2u φ′(u)/σ. The order of the factors matters: φ′(u) underflows long before u φ′(u) does."""
    inverse_variance = load_inverse_variance(problem, index)
    value, ratio = evaluate_profile(squared, 0.0, inverse_variance, CONFIG)
    factor = (2 if CONFIG.kernel == "multiscale" else 1) / tl.load(problem.parameters_ptr + index)
    return value * (squared * inverse_variance * ratio) * factor
