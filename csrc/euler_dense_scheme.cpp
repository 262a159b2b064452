// The closed form of the Euler scheme around an MLP of moderate width, in one kernel for each pass.
#include "euler_dense.h"

namespace {

struct StepCoefficients {
  float time;
  float decay;  // of X
  float noise_weight;
  float magnitude_weight;
};

// Calls task(sample, begin, end, top) for each sample in a block. Step n in [begin, end) is the block's row top + n.
template <class Task>
INLINE void for_each_sample(int64_t first_row, int64_t row_count, int64_t step_count, Task task) {
  for (int64_t sample = first_row / step_count; sample * step_count < first_row + row_count; ++sample) {
    const int64_t top = sample * step_count - first_row;
    task(sample, std::max<int64_t>(-top, 0), std::min(step_count, row_count - top), top);
  }
}

INLINE FloatVector compute_sign(FloatVector x) {
  return __builtin_convertvector((x < 0) - (x > 0), FloatVector);  // a true comparison is -1
}

// With d_y = 1, only padding follows a row of Z, so a store may write a whole vector, which is faster.
INLINE int64_t count_writable_lanes(int64_t d_y, int64_t remaining_columns) {
  return d_y == 1 ? LANES : remaining_columns;
}

}  // namespace

// With Z[n] = network(X[n], time[n]) and X[n + 1] = decay[n] X[n] + volatility dw[n], writes the last X and
// y = y0_discount y0 + the sum of S[n] Z[n] over steps and columns, where S = noise_weight dw + magnitude_weight
// sign(Z). S is also the derivative of y by Z, and replaces Z in `saved`.
EXPORT(dense_scheme_forward)(TEAM_PARAMETERS, float* x_final, float* y, const float* x0, const float* y0,
                             const float* dw, const StepCoefficients* coefficients, double volatility,
                             double y0_discount, int64_t d_w, NETWORK_PARAMETERS) {
  using namespace dense;
  const Network network{NETWORK_ARGUMENTS};
  const int64_t d_x = layouts[0].input_count - 1;
  const int64_t d_y = layouts[layer_count - 1].output_count / d_w;
  Team team(thread_count, poll_signals);
  team.parallel_for(thread_count, partition_count, [&](int64_t partition, int64_t) {
    const PaddedMatrix x_state(1, d_x + 1);
    const PaddedMatrix y_lanes(d_y, LANES);

    const auto write_input = [=, x = x_state.data](Matrix rows, int64_t first_row, int64_t row_count) {
      const int64_t shock_count = std::min(d_x, d_w);
      const FloatVector shock_scale = broadcast(volatility);
      for_each_sample(first_row, row_count, step_count, [&](int64_t sample, int64_t begin, int64_t end, int64_t top) {
        const float* start = begin == 0 ? x0 + sample * d_x : x;
        for (int64_t k = 0; k <= d_x; k += LANES) {
          const IntVector is_time = get_lane_indices() == int32_t(d_x - k);
          FloatVector state = load_partial(start + k, d_x - k);
          for (int64_t n = begin; n < end; ++n) {
            store(rows.at(top + n, k), is_time ? broadcast(coefficients[n].time) : state);
            const FloatVector increment = load_partial(dw + (sample * step_count + n) * d_w + k, shock_count - k);
            state = coefficients[n].decay * state + shock_scale * increment;
          }
          store(x + k, state);
        }
        if (end == step_count) {
          std::copy_n(x, d_x, x_final + sample * d_x);
        }
      });
    };

    const auto read_output = [=, sums = Matrix(y_lanes)](Matrix outputs, int64_t first_row, int64_t row_count) {
      for_each_sample(first_row, row_count, step_count, [&](int64_t sample, int64_t begin, int64_t end, int64_t top) {
        for (int64_t i = 0; i < d_y; ++i) {
          FloatVector sum{};
          for (int64_t k = 0; k < d_w; k += LANES) {
            for (int64_t n = begin; n < end; ++n) {
              float* z_address = outputs.at(top + n, i * d_w + k);
              const FloatVector z = load_partial(z_address, d_w - k);
              const FloatVector increment = load_partial(dw + (sample * step_count + n) * d_w + k, d_w - k);
              const StepCoefficients& step = coefficients[n];
              const FloatVector slope = step.noise_weight * increment + step.magnitude_weight * compute_sign(z);
              sum += slope * z;
              store_partial(z_address, slope, count_writable_lanes(d_y, d_w - k));
            }
          }
          if (begin > 0) {
            sum += load(sums.at(i, 0));
          }
          store(sums.at(i, 0), sum);
          if (end == step_count) {
            y[sample * d_y + i] = y0_discount * y0[sample * d_y + i] + sum_lanes(sum);
          }
        }
      });
    };

    network.run_forward(team, partition, write_input, read_output);
  });
}

// Adds to `grad_parameters`, given the gradient of y.
EXPORT(dense_scheme_backward)(TEAM_PARAMETERS, float* grad_parameters, const float* grad_y, int64_t d_y,
                              NETWORK_PARAMETERS) {
  using namespace dense;
  const int64_t d_w = layouts[layer_count - 1].output_count / d_y;
  const auto write_grad = [=](Matrix target, Matrix slopes, int64_t first_row, int64_t row_count) {
    for_each_sample(first_row, row_count, step_count, [&](int64_t sample, int64_t begin, int64_t end, int64_t top) {
      for (int64_t i = 0; i < d_y; ++i) {
        const float grad = grad_y[sample * d_y + i];
        for (int64_t n = begin; n < end; ++n) {
          for (int64_t k = 0; k < d_w; k += LANES) {
            const int64_t column = i * d_w + k;
            const FloatVector slope = load_partial(slopes.at(top + n, column), d_w - k);
            store_partial(target.at(top + n, column), grad * slope, count_writable_lanes(d_y, d_w - k));
          }
        }
      }
    });
  };
  Team team(thread_count, poll_signals);
  Network{NETWORK_ARGUMENTS}.run_backward(team, grad_parameters, nullptr, write_grad);
}
