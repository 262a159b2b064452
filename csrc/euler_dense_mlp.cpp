// An MLP of moderate width, in one kernel for each pass.
#include "euler_dense.h"

// out = network(x).
EXPORT(dense_mlp_forward)(TEAM_PARAMETERS, float* out, const float* x, NETWORK_PARAMETERS) {
  using namespace dense;
  const Network network{NETWORK_ARGUMENTS};
  const int64_t input_count = layouts[0].input_count;
  const int64_t output_count = layouts[layer_count - 1].output_count;
  const auto write_input = [=](Matrix rows, int64_t first_row, int64_t row_count) {
    read_rows(rows, x + first_row * input_count, row_count, input_count);
  };
  const auto read_output = [=](Matrix outputs, int64_t first_row, int64_t row_count) {
    write_rows(out + first_row * output_count, outputs, row_count, output_count);
  };
  Team team(thread_count, poll_signals);
  team.parallel_for(thread_count, partition_count, [&](int64_t partition, int64_t) {
    network.run_forward(team, partition, write_input, read_output);
  });
}

// Adds to `grad_parameters`, and writes `grad_x` unless it is null.
EXPORT(dense_mlp_backward)(TEAM_PARAMETERS, float* grad_parameters, float* grad_x, const float* grad,
                           NETWORK_PARAMETERS) {
  using namespace dense;
  const int64_t output_count = layouts[layer_count - 1].output_count;
  const auto write_grad = [=](Matrix target, Matrix, int64_t first_row, int64_t row_count) {
    read_rows(target, grad + first_row * output_count, row_count, output_count);
  };
  Team team(thread_count, poll_signals);
  Network{NETWORK_ARGUMENTS}.run_backward(team, grad_parameters, grad_x, write_grad);
}
