// The radial kernels k = Σ φ(u) over the bandwidths σ, and their derivatives. u is r/σ or r²/σ².
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "mmd_arithmetic.h"

namespace PRECISION {

constexpr bool IS_FLOAT32 = sizeof(Real) == 4;

// Whether u is r/σ, and not r²/σ².
constexpr bool takes_square_root(int64_t kernel) {
  return kernel == LAPLACE || kernel == ENERGY;
}

struct Bandwidth {
  Real scale;            // 1/σ or 1/σ²
  Real squared;          // σ²
  Real decay_rate;       // an exponential kernel is 2^(decay_rate · argument); see RadialProfile::compute_argument
  Real max_argument;     // at which that becomes 0
  bool is_fourth_power;  // whether φ is the fourth power of the next bandwidth's, as among the default RBF bandwidths
};

inline void prepare_bandwidths(int64_t kernel, const Real* sigmas, int64_t count, std::vector<Bandwidth>& bandwidths) {
  bandwidths.resize(count);
  for (int64_t s = count - 1; s >= 0; --s) {
    const double sigma = sigmas[s];
    const bool is_half_of_next = s + 1 < count && 2 * sigma == sigmas[s + 1];
    bandwidths[s].scale = 1 / (takes_square_root(kernel) ? sigma : sigma * sigma);
    bandwidths[s].squared = sigma * sigma;
    const double decay_rate = -1 / std::log(2.) / (kernel == RBF ? 2 * sigma * sigma : sigma);
    bandwidths[s].decay_rate = decay_rate;
    bandwidths[s].max_argument = (1 - std::numeric_limits<Real>::max_exponent) / decay_rate;
    // A power of a power would multiply the rounding error by 16.
    bandwidths[s].is_fourth_power = kernel == RBF && is_half_of_next && !bandwidths[s + 1].is_fourth_power;
  }
}

// The function φ of one kernel.
template <int KERNEL>
struct RadialProfile {
  // φ′(u) = DERIVATIVE_FACTOR · compute_slope(φ(u), 1)
  static constexpr Real DERIVATIVE_FACTOR = KERNEL == RBF || KERNEL == IMQ ? -0.5 : -1;

  // u is this times Bandwidth::scale.
  static INLINE RealVector compute_argument(RealVector squared_distance) {
    return takes_square_root(KERNEL) ? vector_sqrt(squared_distance) : squared_distance;
  }

  template <int COUNT>
  static INLINE void compute_values(const RealVector (&arguments)[COUNT], const Bandwidth& bandwidth,
                                    RealVector (&values)[COUNT]) {
    const Real scale = bandwidth.scale;
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      if (KERNEL == MULTISCALE) {
        values[i] = 1.f / (1.f + arguments[i] * scale);
      } else if (KERNEL == IMQ) {
        values[i] = vector_sqrt(1.f / (1.f + arguments[i] * scale));
      } else if (KERNEL == ENERGY) {
        values[i] = arguments[i] * -scale;
      } else {
        values[i] = vector_min(broadcast(bandwidth.max_argument), arguments[i]);
      }
    }
    if (KERNEL == RBF || KERNEL == LAPLACE) {
      apply_exp2(values, bandwidth.decay_rate);
    }
  }

  // φ(u) − 1 for u < 1, without cancellation.
  static INLINE RealVector compute_value_minus_one(RealVector argument, Real scale) {
    const RealVector u = argument * scale;
    if (KERNEL == MULTISCALE) return u / (-1.f - u);
    if (KERNEL == IMQ) return u / (-1.f - u - vector_sqrt(1.f + u));
    // The Taylor series of exp(t) − 1, to the precision of Real for |t| < 1/2 (RBF) or |t| < 1 (Laplace).
    constexpr int FLOAT32_TERM_COUNT = KERNEL == RBF ? 8 : 11;
    constexpr int TERM_COUNT = IS_FLOAT32 ? FLOAT32_TERM_COUNT : FLOAT32_TERM_COUNT + 7;
    RealVector series = broadcast(get_taylor_coefficient(TERM_COUNT));
    UNROLL
    for (int power = TERM_COUNT - 1; power > 0; --power) {
      series = series * u + get_taylor_coefficient(power);
    }
    return series * u;
  }

  // `factor` is multiplied first, so the result can be in range where φ′ underflows.
  static INLINE RealVector compute_slope(RealVector value, RealVector factor) {
    if (KERNEL == MULTISCALE) return factor * value * value;
    if (KERNEL == IMQ) return factor * value * value * value;
    return KERNEL == ENERGY ? factor : factor * value;
  }

 private:
  // Of u^power in exp(DERIVATIVE_FACTOR · u).
  static constexpr INLINE Real get_taylor_coefficient(int power) {
    double coefficient = 1;
    UNROLL
    for (int i = 1; i <= power; ++i) {
      coefficient *= double(DERIVATIVE_FACTOR) / i;
    }
    return coefficient;
  }
};

// The kernel for STRIP_ROWS vectors of pairs. Their independent instructions hide each other's latency.
struct KernelStrip {
  RealVector values[STRIP_ROWS];
  RealVector slopes[STRIP_ROWS];  // the derivatives, divided by `slope_factor`
  Real slope_factor;
};

// Sums over the bandwidths. One whose σ² exceeds `offset_threshold` adds φ − 1. At a cusp, the derivative is 0.
// IS_SINGLE requires one bandwidth, whose scale then moves to `slope_factor`.
template <int KERNEL, bool IS_SINGLE>
INLINE KernelStrip evaluate_radial_strip(const Real* squared_distances, const Bandwidth* bandwidths,
                                         int64_t bandwidth_count, Real offset_threshold) {
  using Profile = RadialProfile<KERNEL>;
  KernelStrip strip{};
  RealVector arguments[STRIP_ROWS];
  RealVector terms[STRIP_ROWS] = {};  // φ for the latest bandwidth
  UNROLL
  for (int r = 0; r < STRIP_ROWS; ++r) {
    arguments[r] = Profile::compute_argument(load(squared_distances + r * PANEL_ROWS));
  }
  const int64_t last = IS_SINGLE ? 0 : bandwidth_count - 1;
  for (int64_t s = last; s >= 0; --s) {
    const Bandwidth& bandwidth = bandwidths[s];
    RealVector summands[STRIP_ROWS];
    if (KERNEL != ENERGY && bandwidth.squared > offset_threshold) {
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        summands[r] = Profile::compute_value_minus_one(arguments[r], bandwidth.scale);
        terms[r] = 1.f + summands[r];
      }
    } else if (KERNEL == RBF && s != last && bandwidth.is_fourth_power) {
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        const RealVector square = terms[r] * terms[r];
        terms[r] = square * square;
        summands[r] = terms[r];
      }
    } else {
      Profile::compute_values(arguments, bandwidth, terms);
      UNROLL
      for (int r = 0; r < STRIP_ROWS; ++r) {
        summands[r] = terms[r];
      }
    }
    UNROLL
    for (int r = 0; r < STRIP_ROWS; ++r) {
      const RealVector slope = Profile::compute_slope(terms[r], broadcast(IS_SINGLE ? 1 : bandwidth.scale));
      strip.values[r] = IS_SINGLE ? summands[r] : strip.values[r] + summands[r];
      strip.slopes[r] = IS_SINGLE ? slope : strip.slopes[r] + slope;
    }
  }
  strip.slope_factor = Profile::DERIVATIVE_FACTOR * (IS_SINGLE ? bandwidths[0].scale : 1);
  if (takes_square_root(KERNEL)) {
    strip.slope_factor /= 2;
    UNROLL
    for (int r = 0; r < STRIP_ROWS; ++r) {
      strip.slopes[r] = arguments[r] == 0.f ? RealVector{} : strip.slopes[r] / arguments[r];
    }
  }
  return strip;
}

// Calls visit(kernel) with `kernel` as a compile-time constant.
template <class Visit>
INLINE void dispatch_radial_kernel(int64_t kernel, Visit visit) {
  switch (kernel) {
    case MULTISCALE:
      return visit(std::integral_constant<int, MULTISCALE>{});
    case RBF:
      return visit(std::integral_constant<int, RBF>{});
    case LAPLACE:
      return visit(std::integral_constant<int, LAPLACE>{});
    case IMQ:
      return visit(std::integral_constant<int, IMQ>{});
    default:
      return visit(std::integral_constant<int, ENERGY>{});
  }
}

}  // namespace PRECISION
