// The activation functions, each with its derivative.
#pragma once

#include "simd.h"

struct Activation {
  FloatVector value;
  FloatVector derivative;
};

// Where the derivative is 0, as for an inactive ReLU, even an infinite `grad` gives 0, as in PyTorch.
INLINE FloatVector apply_chain_rule(FloatVector grad, FloatVector derivative) {
  return derivative == 0 ? FloatVector{} : grad * derivative;
}

// x Phi(x). The normal tail is Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8.
INLINE Activation compute_gelu(FloatVector x) {
  constexpr float INVERSE_SQRT_2_PI = 0.39894228f;
  const FloatVector density = INVERSE_SQRT_2_PI * vector_exp2(-0.5f * LOG2_E * x * x);
  const FloatVector t = 1 / (1 + 0.2316419f * vector_abs(x));
  FloatVector series = broadcast(1.330274429f);
  for (float coefficient : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = series * t + coefficient;
  }
  const FloatVector tail = density * series * t;
  const FloatVector cdf = x > 0 ? 1 - tail : tail;
  return {x * cdf, cdf + x * density};
}

INLINE Activation compute_relu(FloatVector x) {
  const FloatVector value = x < 0 ? FloatVector{} : x;
  const FloatVector derivative = x > 0 ? broadcast(1) : FloatVector{};
  return {value, derivative};
}

INLINE Activation compute_silu(FloatVector x) {
  const FloatVector decay = vector_exp2(-LOG2_E * vector_abs(x));
  const FloatVector sigmoid = (x > 0 ? broadcast(1) : decay) / (1 + decay);
  return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
}

INLINE Activation compute_tanh(FloatVector x) {
  // Below this, 1 - decay cancels, and the relative error of the Taylor series, 17 x^6 / 315, is below 2.1e-7.
  constexpr float MAX_SERIES_INPUT = 0.125f;
  const FloatVector decay = vector_exp2(-2 * LOG2_E * vector_abs(x));
  const FloatVector abs_value = (1 - decay) / (1 + decay);
  const FloatVector series = x * (1 + x * x * (-1.f / 3 + x * x * (2.f / 15)));
  const FloatVector signed_value = x > 0 ? abs_value : -abs_value;
  const FloatVector value = vector_abs(x) < MAX_SERIES_INPUT ? series : signed_value;
  return {value, 1 - value * value};
}
