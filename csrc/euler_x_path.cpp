// path[b, 0] = start[b] and path[b, n + 1] = decay[n] * path[b, n] + increments[b, n], elementwise.
#include "team.h"

EXPORT(x_path)(TEAM_PARAMETERS, float* path, const float* start, const float* increments, const float* decay,
               int64_t batch_size, int64_t step_count, int64_t width) {
  Team(thread_count, poll_signals).parallel_for_rows(batch_size, step_count * width, [=](int64_t sample) {
    for (int64_t k = 0; k < width; k += LANES) {
      float* out = path + sample * (step_count + 1) * width + k;
      FloatVector x = load_partial(start + sample * width + k, width - k);
      store_partial(out, x, width - k);
      for (int64_t step = 0; step < step_count; ++step) {
        const FloatVector increment = load_partial(increments + (sample * step_count + step) * width + k, width - k);
        x = load_partial(decay + step * width + k, width - k) * x + increment;
        store_partial(out + (step + 1) * width, x, width - k);
      }
    }
  });
}
