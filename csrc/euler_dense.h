// The passes of an MLP of moderate width. A block of rows goes through all layers while it is in cache. Each row of
// `saved` holds that row's input, activations and output.
#pragma once

#include <functional>
#include <numeric>
#include <vector>

#include "activations.h"
#include "euler_activation_kind.h"
#include "scratch.h"
#include "tile.h"

namespace dense {
namespace {

constexpr int64_t BLOCK_ROWS = 16 * TILE_ROWS;  // amortizes the update of a weight gradient's tile; set by hand

// The offsets are columns of `saved`. Each range of columns is padded to whole vectors.
struct LayerLayout {
  int64_t input_count;
  int64_t output_count;
  int64_t activation_kind;
  int64_t input_offset;
  int64_t output_offset;
  int64_t derivative_offset;  // of the activation. ReLU's derivative follows from its output, and is not saved
};

struct Matrix {
  float* data;
  int64_t stride;

  INLINE float* at(int64_t row, int64_t column) const { return data + row * stride + column; }
};

// A matrix of zeros that owns its memory. Its rows are an odd number of cache lines apart, to use every cache set.
struct PaddedMatrix : Matrix {
  Scratch<float> memory;

  static int64_t compute_stride(int64_t column_count) {
    return (ceil_div(column_count, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS;
  }

  PaddedMatrix(int64_t row_count, int64_t column_count)
      : Matrix{nullptr, compute_stride(column_count)}, memory(row_count * stride) {
    data = memory;
    std::fill_n(data, row_count * stride, 0.f);
  }
};

// Copies contiguous rows into `target`, padded with zeros to whole vectors.
inline void read_rows(Matrix target, const float* source, int64_t row_count, int64_t width) {
  for (int64_t r = 0; r < row_count; ++r) {
    for (int64_t c = 0; c < width; c += LANES) {
      store(target.at(r, c), load_partial(source + r * width + c, width - c));
    }
  }
}

// The inverse of read_rows.
inline void write_rows(float* target, Matrix source, int64_t row_count, int64_t width) {
  for (int64_t r = 0; r < row_count; ++r) {
    for (int64_t c = 0; c < width; c += LANES) {
      store_partial(target + r * width + c, load(source.at(r, c)), width - c);
    }
  }
}

// Calls write(row, column, vector) for each vector of a @ b from `column` on, where a is (height, depth) and b is
// (depth, width). `height` is rounded up to whole tiles, and `width` to whole vectors.
template <int VECTORS = TILE_VECTORS, class Write>
NOINLINE void multiply_block(const float* a, int64_t a_row_stride, int64_t a_depth_stride, Matrix b, int64_t height,
                             int64_t depth, int64_t width, Write write, int64_t column = 0) {
  for (; column + (VECTORS - 1) * LANES < width; column += VECTORS * LANES) {
    for (int64_t top = 0; top < height; top += TILE_ROWS) {
      FloatVector sums[TILE_ROWS][VECTORS] = {};
      multiply_tile(sums, a + top * a_row_stride, a_row_stride, a_depth_stride, b.at(0, column), b.stride, depth);
      UNROLL
      for (int r = 0; r < TILE_ROWS; ++r) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          write(top + r, column + v * LANES, sums[r][v]);
        }
      }
    }
  }
  if constexpr (VECTORS > 1) {
    multiply_block<VECTORS / 2>(a, a_row_stride, a_depth_stride, b, height, depth, width, write, column);
  }
}

template <Activation (*COMPUTE)(FloatVector)>
void activate_block(const LayerLayout& layer, Matrix rows, int64_t row_count) {
  for (int64_t r = 0; r < row_count; ++r) {
    for (int64_t c = 0; c < layer.output_count; c += LANES) {
      const Activation activation = COMPUTE(load(rows.at(r, layer.output_offset + c)));
      store(rows.at(r, layer.output_offset + c), activation.value);
      store(rows.at(r, layer.derivative_offset + c), activation.derivative);
    }
  }
}

// One thread's copy of a layer for the forward pass.
struct ForwardLayer : LayerLayout {
  PaddedMatrix weights;  // the transposed weight, and then the bias as one more row

  ForwardLayer(LayerLayout layout, const float* parameters)
      : LayerLayout(layout), weights(input_count + 1, output_count) {
    for (int64_t o = 0; o < output_count; ++o) {
      for (int64_t i = 0; i < input_count; ++i) {
        *weights.at(i, o) = parameters[o * input_count + i];
      }
    }
    std::copy_n(parameters + output_count * input_count, output_count, weights.at(input_count, 0));
  }

  void run(Matrix rows, int64_t row_count) const {
    const Matrix output{rows.at(0, output_offset), rows.stride};
    const float* bias = weights.at(input_count, 0);
    const FloatVector lower_bound = broadcast(activation_kind == RELU ? 0 : -__builtin_inff());
    const auto write = [output, bias, lower_bound](int64_t r, int64_t c, FloatVector sum) {
      const FloatVector value = sum + load(bias + c);
      store(output.at(r, c), lower_bound > value ? lower_bound : value);
    };
    multiply_block(rows.at(0, input_offset), rows.stride, 1, weights, row_count, input_count, output_count, write);
    switch (activation_kind) {
      case GELU:
        return activate_block<compute_gelu>(*this, rows, row_count);
      case SILU:
        return activate_block<compute_silu>(*this, rows, row_count);
      case TANH:
        return activate_block<compute_tanh>(*this, rows, row_count);
    }
  }
};

// One thread's copy of a layer for the backward pass, with its partial gradients.
struct BackwardLayer : LayerLayout {
  PaddedMatrix weight;
  PaddedMatrix grad_weight;
  PaddedMatrix grad_bias;
  PaddedMatrix grad_pre;  // of a block's pre-activations. The extra row is for the reads of a partial tile

  BackwardLayer(LayerLayout layout, const float* parameters)
      : LayerLayout(layout),
        weight(output_count, input_count),
        grad_weight(round_up(output_count, TILE_ROWS), input_count),
        grad_bias(1, output_count),
        grad_pre(BLOCK_ROWS + 1, output_count) {
    for (int64_t o = 0; o < output_count; ++o) {
      std::copy_n(parameters + o * input_count, input_count, weight.at(o, 0));
    }
  }

  void add_parameter_gradients(Matrix rows, int64_t row_count) {
    const Matrix input{rows.at(0, input_offset), rows.stride};
    const Matrix total = grad_weight;
    const auto write = [total](int64_t o, int64_t i, FloatVector sum) {
      store(total.at(o, i), load(total.at(o, i)) + sum);
    };
    multiply_block(grad_pre.data, 1, grad_pre.stride, input, output_count, row_count, input_count, write);
    for (int64_t o = 0; o < output_count; o += LANES) {
      FloatVector sum{};
      for (int64_t r = 0; r < row_count; ++r) {
        sum += load(grad_pre.at(r, o));
      }
      store(grad_bias.at(0, o), load(grad_bias.at(0, o)) + sum);
    }
  }

  // Calls write(row, column, vector) with the gradient of this layer's input.
  template <class Write>
  void compute_input_gradient(int64_t row_count, Write write) const {
    multiply_block(grad_pre.data, grad_pre.stride, 1, weight, row_count, output_count, input_count, write);
  }

  void propagate_to(BackwardLayer& previous, Matrix rows, int64_t row_count) const {
    const Matrix target = previous.grad_pre;
    if (previous.activation_kind == IDENTITY) {
      return write_input_gradient(target, row_count);
    }
    if (previous.activation_kind == RELU) {
      const Matrix input{rows.at(0, input_offset), rows.stride};
      return compute_input_gradient(row_count, [target, input](int64_t r, int64_t c, FloatVector grad) {
        store(target.at(r, c), load(input.at(r, c)) > 0 ? grad : FloatVector{});
      });
    }
    write_input_gradient(target, row_count);
    for (int64_t r = 0; r < row_count; ++r) {
      for (int64_t c = 0; c < input_count; c += LANES) {
        const FloatVector derivative = load(rows.at(r, previous.derivative_offset + c));
        store(target.at(r, c), apply_chain_rule(load(target.at(r, c)), derivative));
      }
    }
  }

  void write_input_gradient(Matrix target, int64_t row_count) const {
    compute_input_gradient(row_count,
                           [target](int64_t r, int64_t c, FloatVector grad) { store(target.at(r, c), grad); });
  }

  // Adds the gradients of weight and bias to `target`, in the layout of the parameters. Returns the end of that range.
  float* add_gradients_to(float* target) const {
    for (int64_t o = 0; o < output_count; ++o) {
      target = std::transform(target, target + input_count, grad_weight.at(o, 0), target, std::plus());
    }
    return std::transform(target, target + output_count, grad_bias.data, target, std::plus());
  }
};

// The arguments that all entry points share. There are `step_count` consecutive rows for each sample. `parameters`
// holds each layer's weight and then its bias. `saved` has whole tiles of rows, or is null in a forward pass with no
// backward.
#define NETWORK_PARAMETERS                                                                                            \
  float *saved, const float *parameters, const dense::LayerLayout *layouts, int64_t layer_count, int64_t saved_width, \
      int64_t sample_count, int64_t step_count, int64_t partition_count
#define NETWORK_ARGUMENTS \
  saved, parameters, layouts, layer_count, saved_width, sample_count, step_count, partition_count

struct Network {
  float* saved;
  const float* parameters;
  const LayerLayout* layouts;
  int64_t layer_count;
  int64_t saved_width;
  int64_t sample_count;
  int64_t step_count;
  int64_t partition_count;

  template <class Layer>
  std::vector<Layer> copy_layers() const {
    std::vector<Layer> layers;
    layers.reserve(layer_count);
    const float* layer_parameters = parameters;
    for (int64_t n = 0; n < layer_count; ++n) {
      layers.emplace_back(layouts[n], layer_parameters);
      layer_parameters += (layouts[n].input_count + 1) * layouts[n].output_count;
    }
    return layers;
  }

  // Calls task(first_row, row_count) for each block of a partition, which is a fixed range of whole samples and tiles.
  template <class Task>
  void for_each_block(Team& team, int64_t partition, Task task) const {
    const int64_t sample_multiple = TILE_ROWS / std::gcd<int64_t>(TILE_ROWS, step_count);
    const int64_t partition_rows = round_up(ceil_div(sample_count, partition_count), sample_multiple) * step_count;
    const int64_t row_end = std::min(sample_count * step_count, (partition + 1) * partition_rows);
    for (int64_t row = partition * partition_rows; row < row_end && !team.is_interrupted(); row += BLOCK_ROWS) {
      task(row, std::min(BLOCK_ROWS, row_end - row));
    }
  }

  // For each block, calls write_input(rows, first_row, row_count), the layers, and read_output with the same arguments.
  template <class WriteInput, class ReadOutput>
  void run_forward(Team& team, int64_t partition, WriteInput write_input, ReadOutput read_output) const {
    const std::vector<ForwardLayer> layers = copy_layers<ForwardLayer>();
    Scratch<float> scratch(saved ? 0 : BLOCK_ROWS * saved_width);
    for_each_block(team, partition, [&](int64_t first_row, int64_t row_count) {
      const Matrix rows{saved ? saved + first_row * saved_width : scratch, saved_width};
      std::fill(rows.at(row_count, 0), rows.at(round_up(row_count, TILE_ROWS), 0), 0.f);
      write_input(rows, first_row, row_count);
      for (const ForwardLayer& layer : layers) {
        layer.run(rows, row_count);
      }
      read_output(Matrix{rows.at(0, layers.back().output_offset), rows.stride}, first_row, row_count);
    });
  }

  // For each block, write_grad(target, outputs, first_row, row_count) supplies the gradient of the last layer's output.
  // `grad_x` may be null. The partitions' gradients are added in a fixed order, so the result is deterministic.
  template <class WriteGrad>
  void run_backward(Team& team, float* grad_parameters, float* grad_x, WriteGrad write_grad) const {
    const int64_t input_count = layouts[0].input_count;
    std::vector<std::vector<BackwardLayer>> partition_layers(partition_count);
    team.parallel_for(team.thread_count, partition_count, [&](int64_t partition, int64_t) {
      std::vector<BackwardLayer>& layers = partition_layers[partition];
      layers = copy_layers<BackwardLayer>();
      const PaddedMatrix grad_input(grad_x ? BLOCK_ROWS : 0, input_count);
      for_each_block(team, partition, [&](int64_t first_row, int64_t row_count) {
        const Matrix rows{saved + first_row * saved_width, saved_width};
        const Matrix outputs{rows.at(0, layers.back().output_offset), rows.stride};
        write_grad(layers.back().grad_pre, outputs, first_row, row_count);
        for (int64_t n = layer_count - 1; n > 0; --n) {
          layers[n].add_parameter_gradients(rows, row_count);
          layers[n].propagate_to(layers[n - 1], rows, row_count);
        }
        layers[0].add_parameter_gradients(rows, row_count);
        if (!grad_x) return;
        layers[0].write_input_gradient(grad_input, row_count);
        write_rows(grad_x + first_row * input_count, grad_input, row_count, input_count);
      });
    });
    for (const std::vector<BackwardLayer>& layers : partition_layers) {
      float* target = grad_parameters;
      for (const BackwardLayer& layer : layers) {
        target = layer.add_gradients_to(target);
      }
    }
  }
};

}  // namespace
}  // namespace dense
