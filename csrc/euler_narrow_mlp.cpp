// An MLP of narrow layers in one kernel. A layer's outputs would not fill a vector, so each lane holds one row. A block
// of rows passes through all layers while it is in cache, and the backward pass recomputes the activations.
#include <vector>

#include "activations.h"
#include "euler_activation_kind.h"
#include "scratch.h"
#include "tile.h"

namespace {

constexpr int64_t BLOCK_ROWS = 64;  // a multiple of TILE_COLUMNS. Blocks are stored as (features, BLOCK_ROWS)
constexpr int TILE_FEATURES = 4;    // the accumulators take half of the registers, and the activation needs the rest
constexpr int64_t ROWS_PER_POLL = 64 * BLOCK_ROWS;  // between checks for signals; set by hand

struct LayerShape {
  int64_t input_count;
  int64_t output_count;
  int64_t activation_kind;
};

INLINE Activation compute_activation(int64_t kind, FloatVector x) {
  switch (kind) {
    case GELU:
      return compute_gelu(x);
    case RELU:
      return compute_relu(x);
    case SILU:
      return compute_silu(x);
    case TANH:
      return compute_tanh(x);
    default:
      return {x, broadcast(1)};
  }
}

// Calls write(offset, vector) for each vector of a @ b, where a is (height, depth) and b is (depth, BLOCK_ROWS).
template <class Write>
INLINE void multiply_block(const float* a, int64_t a_row_stride, int64_t a_depth_stride, const float* b, int64_t height,
                           int64_t depth, Write write) {
  for (int64_t top = 0; top < height; top += TILE_FEATURES) {
    for (int64_t left = 0; left < BLOCK_ROWS; left += TILE_COLUMNS) {
      FloatVector sums[TILE_FEATURES][TILE_VECTORS] = {};
      multiply_tile(sums, a + top * a_row_stride, a_row_stride, a_depth_stride, b + left, BLOCK_ROWS, depth);
      UNROLL
      for (int r = 0; r < TILE_FEATURES; ++r) {
        UNROLL
        for (int v = 0; v < TILE_VECTORS; ++v) {
          if (top + r < height) {
            write((top + r) * BLOCK_ROWS + left + v * LANES, sums[r][v]);
          }
        }
      }
    }
  }
}

// One thread's copy of a layer, padded with zeros to whole tiles. The bias is the weight of an extra input, which is 1.
struct Layer : LayerShape {
  const int64_t padded_inputs = round_up(input_count + 1, TILE_FEATURES);
  const int64_t padded_outputs = round_up(output_count, TILE_FEATURES);
  std::vector<float> weights;
  std::vector<float> input;
  std::vector<float> grad;  // the activation's derivative after `forward`, and later the pre-activation's gradient
  std::vector<float> weight_grad_lanes;  // one vector of partial sums for each weight

  Layer(LayerShape shape, const float* parameters, bool needs_weight_grad)
      : LayerShape(shape),
        weights(padded_outputs * padded_inputs),
        input(padded_inputs * BLOCK_ROWS),
        grad(padded_outputs * BLOCK_ROWS),
        weight_grad_lanes(needs_weight_grad ? padded_outputs * padded_inputs * LANES : 0) {
    for (int64_t o = 0; o < output_count; ++o) {
      std::copy_n(parameters + o * input_count, input_count, &weights[o * padded_inputs]);
      weights[o * padded_inputs + input_count] = parameters[output_count * input_count + o];
    }
    std::fill_n(&input[input_count * BLOCK_ROWS], BLOCK_ROWS, 1.f);
  }

  void forward(float* output) {
    float* derivatives = grad.data();
    const int64_t kind = activation_kind;
    const auto write_activation = [output, derivatives, kind](int64_t offset, FloatVector sum)
                                      __attribute__((always_inline)) {
                                        const Activation activation = compute_activation(kind, sum);
                                        store(output + offset, activation.value);
                                        store(derivatives + offset, activation.derivative);
                                      };
    multiply_block(weights.data(), padded_inputs, 1, input.data(), output_count, input_count + 1, write_activation);
  }

  // Multiplies `derivatives`, those of the previous layer's activation, by the gradient of this layer's input.
  void backward(float* derivatives) const {
    const auto write_gradient = [=](int64_t offset, FloatVector sum) {
      store(derivatives + offset, apply_chain_rule(sum, load(derivatives + offset)));
    };
    multiply_block(weights.data(), 1, padded_inputs, grad.data(), input_count, output_count, write_gradient);
  }

  void add_weight_gradient() {
    for (int64_t o = 0; o < padded_outputs; o += TILE_FEATURES) {
      for (int64_t i = 0; i < padded_inputs; i += TILE_VECTORS) {
        FloatVector sums[TILE_FEATURES][TILE_VECTORS] = {};
        for (int64_t row = 0; row < BLOCK_ROWS; row += LANES) {
          UNROLL
          for (int r = 0; r < TILE_FEATURES; ++r) {
            UNROLL
            for (int v = 0; v < TILE_VECTORS; ++v) {
              sums[r][v] += load(&grad[(o + r) * BLOCK_ROWS + row]) * load(&input[(i + v) * BLOCK_ROWS + row]);
            }
          }
        }
        float* const tile_start = &weight_grad_lanes[(o * padded_inputs + i) * LANES];
        UNROLL
        for (int r = 0; r < TILE_FEATURES; ++r) {
          UNROLL
          for (int v = 0; v < TILE_VECTORS; ++v) {
            float* target = tile_start + (r * padded_inputs + v) * LANES;
            store(target, load(target) + sums[r][v]);
          }
        }
      }
    }
  }

  // Writes the gradients of weight and bias in the layout of the parameters. Returns the end of what it wrote.
  float* write_weight_gradient(float* target) const {
    const auto reduce_lanes = [&](int64_t o, int64_t i) {
      return sum_lanes(load(&weight_grad_lanes[(o * padded_inputs + i) * LANES]));
    };
    for (int64_t o = 0; o < output_count; ++o) {
      for (int64_t i = 0; i < input_count; ++i) {
        *target++ = reduce_lanes(o, i);
      }
    }
    for (int64_t o = 0; o < output_count; ++o) {
      *target++ = reduce_lanes(o, input_count);
    }
    return target;
  }
};

// Transposes (row_count, width) to (width, BLOCK_ROWS), padded with zeros.
void read_block(float* block, const float* source, int64_t row_count, int64_t width) {
  if (row_count < BLOCK_ROWS) {
    std::fill_n(block, width * BLOCK_ROWS, 0.f);
  }
  for (int64_t k = 0; k < width; ++k) {
    for (int64_t r = 0; r < row_count; ++r) {
      block[k * BLOCK_ROWS + r] = source[r * width + k];
    }
  }
}

// The inverse of read_block.
void write_block(float* target, const float* block, int64_t row_count, int64_t width) {
  for (int64_t k = 0; k < width; ++k) {
    for (int64_t r = 0; r < row_count; ++r) {
      target[r * width + k] = block[k * BLOCK_ROWS + r];
    }
  }
}

}  // namespace

// `parameters` has `parameter_count` floats: each layer's weight and then its bias.
// If `grad` is null, `out` receives the output. Otherwise `out` is null or receives the gradient of x, and
// `partial_grads`, of shape (partition_count, parameter_count), sums to the gradient of the parameters. Each partition
// has a fixed range of rows, so the result is deterministic.
EXPORT(narrow_mlp)(TEAM_PARAMETERS, float* out, float* partial_grads, const float* x, const float* grad,
                   const float* parameters, const LayerShape* shapes, int64_t layer_count, int64_t parameter_count,
                   int64_t row_count, int64_t partition_count) {
  const int64_t input_count = shapes[0].input_count;
  const int64_t output_count = shapes[layer_count - 1].output_count;
  const int64_t partition_rows = compute_block_size(row_count, row_count, BLOCK_ROWS, partition_count);
  Team team(thread_count, poll_signals);
  team.parallel_for(thread_count, partition_count, [&](int64_t partition, int64_t) {
    std::vector<Layer> layers;
    int64_t parameter_offset = 0;
    for (int64_t n = 0; n < layer_count; ++n) {
      layers.emplace_back(shapes[n], parameters + parameter_offset, grad != nullptr);
      parameter_offset += (shapes[n].input_count + 1) * shapes[n].output_count;
    }
    Scratch<float> block(std::max(input_count, output_count) * BLOCK_ROWS);
    const int64_t row_end = std::min(row_count, (partition + 1) * partition_rows);
    for (int64_t row = partition * partition_rows; row < row_end; row += BLOCK_ROWS) {
      if (row % ROWS_PER_POLL == 0 && team.is_interrupted()) return;
      const int64_t block_rows = std::min(BLOCK_ROWS, row_count - row);
      read_block(layers[0].input.data(), x + row * input_count, block_rows, input_count);
      for (int64_t n = 0; n < layer_count; ++n) {
        layers[n].forward(n + 1 < layer_count ? layers[n + 1].input.data() : block);
      }
      if (!grad) {
        write_block(out + row * output_count, block, block_rows, output_count);
        continue;
      }

      read_block(block, grad + row * output_count, block_rows, output_count);
      float* const derivatives = layers.back().grad.data();
      for (int64_t offset = 0; offset < output_count * BLOCK_ROWS; offset += LANES) {
        store(derivatives + offset, apply_chain_rule(load(block + offset), load(derivatives + offset)));
      }
      for (int64_t n = layer_count - 1; n >= 0; --n) {
        layers[n].add_weight_gradient();
        if (n) {
          layers[n].backward(layers[n - 1].grad.data());
        }
      }
      if (!out) continue;
      std::fill_n(&block[0], input_count * BLOCK_ROWS, 1.f);  // x has no activation, so its derivative is 1
      layers[0].backward(block);
      write_block(out + row * input_count, block, block_rows, input_count);
    }
    if (!grad) return;
    float* target = partial_grads + partition * parameter_count;
    for (const Layer& layer : layers) {
      target = layer.write_weight_gradient(target);
    }
  });
}
