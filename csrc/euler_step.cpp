// noise[r, i] = sum_j z[r, i, j] dw[r, j] and abs_sum[r, i] = sum_j |z[r, i, j]|, and the gradient of z.
#include "team.h"

EXPORT(step_forward)(TEAM_PARAMETERS, float* noise, float* abs_sum, const float* z, const float* dw, int64_t row_count,
                     int64_t d_y, int64_t d_w) {
  Team(thread_count, poll_signals).parallel_for_rows(row_count, d_y * d_w, [=](int64_t row) {
    for (int64_t output = row * d_y; output < (row + 1) * d_y; ++output) {
      FloatVector dot_lanes{};
      FloatVector abs_lanes{};
      for (int64_t j = 0; j < d_w; j += LANES) {
        const FloatVector z_values = load_partial(z + output * d_w + j, d_w - j);
        dot_lanes += z_values * load_partial(dw + row * d_w + j, d_w - j);
        abs_lanes += vector_abs(z_values);
      }
      noise[output] = sum_lanes(dot_lanes);
      abs_sum[output] = sum_lanes(abs_lanes);
    }
  });
}

EXPORT(step_backward)(TEAM_PARAMETERS, float* grad_z, const float* z, const float* dw, const float* grad_noise,
                      const float* grad_abs_sum, int64_t row_count, int64_t d_y, int64_t d_w) {
  Team(thread_count, poll_signals).parallel_for_rows(row_count, d_y * d_w, [=](int64_t row) {
    for (int64_t output = row * d_y; output < (row + 1) * d_y; ++output) {
      const FloatVector grad_abs = broadcast(grad_abs_sum[output]);
      for (int64_t j = 0; j < d_w; j += LANES) {
        const FloatVector z_values = load_partial(z + output * d_w + j, d_w - j);
        const FloatVector grad_if_not_positive = z_values < 0 ? -grad_abs : FloatVector{};
        const FloatVector signed_grad = z_values > 0 ? grad_abs : grad_if_not_positive;
        const FloatVector grad = grad_noise[output] * load_partial(dw + row * d_w + j, d_w - j) + signed_grad;
        store_partial(grad_z + output * d_w + j, grad, d_w - j);
      }
    }
  });
}
