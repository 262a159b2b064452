// The path x[n + 1] = decay[n] x[n] + volatility dw[n] in time-major order, and the input rows (x[n], time[n]).
#include "team.h"

EXPORT(step_inputs)(TEAM_PARAMETERS, float* path, float* inputs, const float* x0, const float* dw, const float* times,
                    const float* decay, double volatility, int64_t batch_size, int64_t step_count, int64_t d_x,
                    int64_t d_w) {
  constexpr int64_t BLOCK_SAMPLES = CACHE_LINE_FLOATS;  // each step then writes at least a cache line
  const int64_t block_count = ceil_div(batch_size, BLOCK_SAMPLES);
  const int64_t shock_count = std::min(d_x, d_w);
  const float shock_scale = volatility;
  Team(thread_count, poll_signals).parallel_for_rows(block_count, BLOCK_SAMPLES * step_count * d_x, [=](int64_t block) {
    const int64_t begin = block * BLOCK_SAMPLES;
    const int64_t end = std::min(batch_size, begin + BLOCK_SAMPLES);
    std::copy(x0 + begin * d_x, x0 + end * d_x, path + begin * d_x);
    for (int64_t step = 0; step < step_count; ++step) {
      for (int64_t sample = begin; sample < end; ++sample) {
        const int64_t row = step * batch_size + sample;
        const float* increments = dw + (sample * step_count + step) * d_w;
        for (int64_t k = 0; k < d_x; k += LANES) {
          const FloatVector x = load_partial(path + row * d_x + k, d_x - k);
          // The shock is rounded before the sum, as for x_path.
          const FloatVector shock = keep_in_register(shock_scale * load_partial(increments + k, shock_count - k));
          store_partial(inputs + row * (d_x + 1) + k, x, d_x - k);
          store_partial(path + (row + batch_size) * d_x + k, decay[step] * x + shock, d_x - k);
        }
        inputs[row * (d_x + 1) + d_x] = times[step];
      }
    }
  });
}
