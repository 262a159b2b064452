// The passes over the pairs that compute no gradient: kernel matrices, quadratic forms, sums over bins, and a
// histogram of distances.
#include <cmath>
#include <vector>

#include "mmd_tile.h"

namespace PRECISION {
namespace {

// Calls visit(tile, totals) for each tile. In block XY, the rows are x and the columns are y.
template <class Visit>
void scan_tiles(const Problem& problem, Visit visit) {
  prepare_panels(problem);
  problem.for_each_tile([&](Panel& a, Panel& b, double* totals) {
    Tile tile(problem, a, b);
    visit(tile, totals);
  });
}

// Writes offset + source to the tile's entries of `matrix`, and to their mirror images.
template <class Number>
void write_tile(const Tile& tile, const TileArray& source, Number offset, Number* matrix) {
  const MatrixLayout layout(tile.problem, tile.a, tile.b);
  for (int i = 0; i < tile.a.row_count; ++i) {
    for (int j = 0; j < tile.b.row_count; ++j) {
      matrix[layout.get_offset(i, 0) + j] = offset + source[i][j];
    }
  }
  if (!layout.is_symmetric || tile.is_on_diagonal()) return;
  for (int j = 0; j < tile.b.row_count; ++j) {
    for (int i = 0; i < tile.a.row_count; ++i) {
      matrix[layout.get_mirror_offset(0, j) + i] = offset + source[i][j];
    }
  }
}

// Adds Σ wᵢ wⱼ k over the tile and its mirror image to the total of each weighting.
void add_quadratic_forms(const Tile& tile, const Weightings& weightings, double* totals) {
  constexpr int DOUBLE_LANES = Float64Sum::PART_LANES;
  // The register tile. Its eight accumulators hide the latency of a multiply-add.
  constexpr int VECTORS = 2;
  constexpr int WEIGHTINGS = 4;

  const bool is_on_diagonal = tile.is_on_diagonal();
  const int row_count = tile.a.row_count;
  const int column_count = tile.b.row_count;
  const int width = round_up(column_count, VECTORS * DOUBLE_LANES);
  alignas(CACHE_LINE_BYTES) double values[PANEL_ROWS][PANEL_ROWS];
  for (int i = 0; i < row_count; ++i) {
    for (int j = 0; j < column_count; ++j) {
      values[i][j] = double(tile.value_offset) + tile.values[i][j];
    }
    std::fill(values[i] + column_count, values[i] + width, 0);
    if (is_on_diagonal && !tile.problem.pairs.has_diagonal()) {
      values[i][i] = 0;
    }
  }
  for (int64_t first = 0; first < weightings.count; first += WEIGHTINGS) {
    const int count = std::min<int64_t>(WEIGHTINGS, weightings.count - first);
    const double* row_weights[WEIGHTINGS];
    UNROLL
    for (int w = 0; w < WEIGHTINGS; ++w) {
      row_weights[w] = weightings.get_panel_weights(tile.problem, first + std::min(w, count - 1), tile.a);
    }
    alignas(CACHE_LINE_BYTES) double column_sums[WEIGHTINGS][PANEL_ROWS];
    for (int j = 0; j < width; j += VECTORS * DOUBLE_LANES) {
      DoubleVector sums[WEIGHTINGS][VECTORS] = {};
      for (int i = 0; i < row_count; ++i) {
        UNROLL
        for (int w = 0; w < WEIGHTINGS; ++w) {
          UNROLL
          for (int v = 0; v < VECTORS; ++v) {
            sums[w][v] += row_weights[w][i] * load<DoubleVector>(&values[i][j + v * DOUBLE_LANES]);
          }
        }
      }
      UNROLL
      for (int w = 0; w < WEIGHTINGS; ++w) {
        UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          store(&column_sums[w][j + v * DOUBLE_LANES], sums[w][v]);
        }
      }
    }
    for (int w = 0; w < count; ++w) {
      const double* column_weights = weightings.get_panel_weights(tile.problem, first + w, tile.b);
      double sum = 0;
      for (int j = 0; j < column_count; ++j) {
        sum += column_sums[w][j] * column_weights[j];
      }
      totals[first + w] += is_on_diagonal ? sum : 2 * sum;
    }
  }
}

// The segments of a panel's consecutive rows that lie in the same bin.
struct BinSegments {
  int count = 0;
  int start[PANEL_ROWS + 1];
  int64_t bin[PANEL_ROWS];

  BinSegments(const int64_t* bins, int row_count) {
    for (int i = 0; i < row_count; ++i) {
      if (i == 0 || bins[i] != bins[i - 1]) {
        start[count] = i;
        bin[count] = bins[i];
        ++count;
      }
    }
    start[count] = row_count;
  }
};

// Adds value + offset for each pair i < j of the tile to get_output_row(bin of i)[bin of j].
template <class GetOutputRow>
void add_to_bins(Tile& tile, double offset, const BinSegments& rows, const BinSegments& columns,
                 GetOutputRow get_output_row) {
  const bool is_on_diagonal = tile.is_on_diagonal();
  if (is_on_diagonal) {
    for (int i = 0; i < tile.a.row_count; ++i) {
      std::fill_n(tile.values[i], i + 1, 0);
    }
  }
  for (int g = 0; g < rows.count; ++g) {
    const int row_begin = rows.start[g];
    const int row_end = rows.start[g + 1];
    const int height = row_end - row_begin;
    alignas(CACHE_LINE_BYTES) double column_sums[PANEL_ROWS];
    for (int j = 0; j < tile.padded_columns; j += LANES) {
      Float64Sum sum;
      int i = row_begin;
      for (; i + 4 <= row_end; i += 4) {
        sum.add(sum_four_rows(tile.values, i, j));
      }
      for (; i < row_end; ++i) {
        sum.add(load(&tile.values[i][j]));
      }
      store(column_sums + j, sum);
    }
    double* output_row = get_output_row(rows.bin[g]);
    for (int h = is_on_diagonal ? g : 0; h < columns.count; ++h) {
      const int column_begin = columns.start[h];
      const int column_end = columns.start[h + 1];
      const bool is_triangle = is_on_diagonal && g == h;
      const int pair_count = is_triangle ? height * (height - 1) / 2 : height * (column_end - column_begin);
      double sum = offset * pair_count;
      for (int j = column_begin; j < column_end; ++j) {
        sum += column_sums[j];
      }
      output_row[columns.bin[h]] += sum;
    }
  }
}

}  // namespace

// The size of the `workspace` that the other entry points need.
ENTRY_POINT(mmd_workspace_bytes)(TEAM_PARAMETERS, int64_t batch_size, int64_t n, int64_t m, int64_t d,
                                 int64_t total_count, int64_t* bytes) {
  Pairs pairs{};
  pairs.batch_size = batch_size;
  pairs.row_counts[0] = n;
  pairs.row_counts[1] = m;
  pairs.d = d;
  Team team(thread_count, poll_signals);
  BatchSchedule schedule(pairs, thread_count);
  *bytes = schedule.compute_workspace_bytes(team, total_count);
  schedule.prefer_shards(team, total_count);
  *bytes = std::max(*bytes, schedule.compute_workspace_bytes(team, total_count));
}

// matrix[problem][i][j] = k(xᵢ, yⱼ)
ENTRY_POINT(mmd_kernel_matrix)(PAIRS_PARAMETERS, int64_t total_count, Real* matrix) {
  for_each_problem(MAKE_PAIRS(), {thread_count, poll_signals}, total_count, workspace, [&](const Problem& problem) {
    scan_tiles(problem, [&](Tile& tile, double*) {
      tile.evaluate_kernel</*WITH_DERIVATIVES=*/false>(/*allow_offset=*/false);
      for (int i = 0; i < tile.a.row_count; ++i) {
        Real* target = matrix + (tile.a.first_row + i) * m + tile.b.first_row - problem.index * m;
        std::copy_n(tile.values[i], tile.b.row_count, target);
      }
    });
  });
}

// Writes the matrices of r² and of the kernel's values. Either may be null.
ENTRY_POINT(mmd_gram)(PAIRS_PARAMETERS, int64_t total_count, Real* squared_distances, double* values) {
  for_each_problem(MAKE_PAIRS(), {thread_count, poll_signals}, total_count, workspace, [&](const Problem& problem) {
    scan_tiles(problem, [&](Tile& tile, double*) {
      if (squared_distances) {
        write_tile(tile, tile.squared_distances, Real(0), squared_distances);
      }
      if (!values) return;
      tile.evaluate_kernel</*WITH_DERIVATIVES=*/false>(/*allow_offset=*/IS_FLOAT32);
      write_tile(tile, tile.values, double(tile.value_offset), values);
    });
    const int64_t matrix_size = problem.pairs.has_block(XX) ? (n + m) * (n + m) : n * m;
    if (problem.compute_overflow_flag() == 0) return;
    if (squared_distances) {
      std::fill_n(squared_distances + problem.index * matrix_size, matrix_size, NAN);
    }
    if (values) {
      std::fill_n(values + problem.index * matrix_size, matrix_size, NAN);
    }
  });
}

// Σ wᵢ wⱼ k(zᵢ, zⱼ) over the pooled rows, for each weighting. Also writes `squared_distances` unless it is null.
ENTRY_POINT(mmd_quadratic_forms)(PAIRS_PARAMETERS, int64_t weighting_count, const double* weights,
                                 Real* squared_distances, double* forms) {
  for_each_problem(MAKE_PAIRS(), {thread_count, poll_signals}, weighting_count, workspace, [&](const Problem& problem) {
    scan_tiles(problem, [&](Tile& tile, double* totals) {
      if (squared_distances) {
        write_tile(tile, tile.squared_distances, Real(0), squared_distances);
      }
      tile.evaluate_kernel</*WITH_DERIVATIVES=*/false>(/*allow_offset=*/IS_FLOAT32);
      add_quadratic_forms(tile, {weights, weighting_count}, totals);
    });
    const Real overflow_flag = problem.compute_overflow_flag();
    for (int64_t w = 0; w < weighting_count; ++w) {
      forms[problem.index * weighting_count + w] = problem.reduce_total(w) + overflow_flag;
    }
  });
}

// For each weighting, writes x's weights and then y's negated weights, with each side normalized to a sum of 1. If
// either side sums to 0, all are 0. `is_regular` receives whether all weights are finite and non-negative, and every
// row has a positive weight in some weighting.
ENTRY_POINT(mmd_signed_weights)(TEAM_PARAMETERS, const Real* x_weights, const Real* y_weights, int64_t batch_size,
                                int64_t weighting_count, int64_t n, int64_t m, double* signed_weights,
                                int64_t* is_regular) {
  *is_regular = true;
  for (int64_t problem = 0; problem < batch_size; ++problem) {
    std::vector<char> is_row_used(n + m);
    for (int64_t w = problem * weighting_count; w < (problem + 1) * weighting_count; ++w) {
      double* weights = signed_weights + w * (n + m);
      std::copy_n(x_weights + w * n, n, weights);
      std::copy_n(y_weights + w * m, m, weights + n);
      double x_total = 0;
      for (int64_t i = 0; i < n; ++i) {
        x_total += weights[i];
      }
      double y_total = 0;
      for (int64_t i = n; i < n + m; ++i) {
        y_total += weights[i];
      }
      const bool has_both_sides = x_total > 0 && y_total > 0;
      const double x_scale = has_both_sides ? 1 / x_total : 0;
      const double y_scale = has_both_sides ? -1 / y_total : 0;
      bool is_valid = std::isfinite(x_total + y_total + x_scale - y_scale);
      for (int64_t i = 0; i < n + m; ++i) {
        is_valid &= weights[i] >= 0;
        is_row_used[i] |= weights[i] > 0;
        weights[i] *= i < n ? x_scale : y_scale;
      }
      *is_regular &= is_valid;
    }
    *is_regular &= std::find(is_row_used.begin(), is_row_used.end(), 0) == is_row_used.end();
  }
}

// The rows of x must be sorted by `bins`. Adds k − constants[kernel] to sums[kernel][g][h] for each pair i < j with i
// in bin g and j in bin h. Each kernel is a sum over parameter_count / kernel_count consecutive bandwidths. A task
// processes one panel of rows. If the panel begins inside a bin, which another task then also writes, that bin's sums
// go to carry_sums[panel][kernel][h] first.
ENTRY_POINT(mmd_bin_sums)(PAIRS_PARAMETERS, int64_t total_count, const int64_t* bins, int64_t bin_count,
                          int64_t kernel_count, const double* constants, double* sums, double* carry_sums) {
  constexpr int64_t TILES_PER_POLL = 16;  // between checks for signals; set by hand
  for_each_problem(MAKE_PAIRS(), {thread_count, poll_signals}, total_count, workspace, [&](const Problem& problem) {
    const int64_t panel_count = problem.pairs.panel_count();
    const int64_t bandwidth_count = parameter_count / kernel_count;
    prepare_panels(problem);
    problem.team.parallel_for(problem.thread_count, panel_count, [&](int64_t task, int64_t) {
      [[maybe_unused]] FlushDenormals flush_denormals;
      const int64_t p = task % 2 ? panel_count - 1 - task / 2 : task / 2;  // long and short tasks alternate
      const int64_t previous_bin = p ? bins[p * PANEL_ROWS - 1] : -1;
      for (int64_t q = p; q < panel_count; ++q) {
        if (q % TILES_PER_POLL == TILES_PER_POLL - 1 && problem.team.is_interrupted()) break;
        Tile tile(problem, problem.panels[p], problem.panels[q]);
        const BinSegments rows(bins + p * PANEL_ROWS, tile.a.row_count);
        const BinSegments columns(bins + q * PANEL_ROWS, tile.b.row_count);
        for (int64_t s = 0; s < kernel_count; ++s) {
          const Bandwidth* bandwidths = problem.bandwidths.data() + s * bandwidth_count;
          tile.evaluate_radial(bandwidths, bandwidth_count, /*allow_offset=*/constants[s] != 0);
          add_to_bins(tile, tile.value_offset - constants[s], rows, columns, [&](int64_t bin) {
            if (bin == previous_bin) {
              return carry_sums + (p * kernel_count + s) * bin_count;
            }
            return sums + (s * bin_count + bin) * bin_count;
          });
        }
      }
    });
    for (int64_t p = 1; p < panel_count; ++p) {
      for (int64_t s = 0; s < kernel_count; ++s) {
        for (int64_t h = 0; h < bin_count; ++h) {
          sums[(s * bin_count + bins[p * PANEL_ROWS]) * bin_count + h] +=
              carry_sums[(p * kernel_count + s) * bin_count + h];
        }
      }
    }
    sums[0] += problem.compute_overflow_flag();
  });
}

// One pass of a radix selection. counts[problem][bin] is the number of distinct pairs with r² > 0 for which
// (the bits of r²) >> shift equals prefixes[problem] * bin_count + bin.
ENTRY_POINT(mmd_distance_histogram)(PAIRS_PARAMETERS, int64_t bin_count, const int64_t* prefixes, int64_t shift,
                                    int64_t* counts) {
  for_each_problem(MAKE_PAIRS(), {thread_count, poll_signals}, bin_count, workspace, [&](const Problem& problem) {
    const RealBits first_key = prefixes[problem.index] * bin_count;
    scan_tiles(problem, [&](Tile& tile, double* totals) {
      for (int i = 0; i < tile.a.row_count; ++i) {
        uint64_t selected = 0;
        for (int j = 0; j < tile.padded_columns; j += LANES) {
          const RealVector squared_distances = load(&tile.squared_distances[i][j]);
          const RealBitsVector bins = ((RealBitsVector)squared_distances >> shift) - first_key;
          selected |= pack_mask_bits((squared_distances > 0.f) & (bins < RealBits(bin_count))) << j;
        }
        selected &= ~uint64_t{} >> (PANEL_ROWS - tile.b.row_count);
        if (tile.is_on_diagonal()) {
          selected &= (uint64_t{1} << i) - 1;
        }
        for (; selected; selected &= selected - 1) {
          const int j = __builtin_ctzll(selected);
          const RealBits key = load<RealBits>(&tile.squared_distances[i][j]) >> shift;
          ++totals[key - first_key];
        }
      }
    });
    for (int64_t bin = 0; bin < bin_count; ++bin) {
      counts[problem.index * bin_count + bin] = problem.reduce_total(bin);
    }
  });
}

}  // namespace PRECISION
