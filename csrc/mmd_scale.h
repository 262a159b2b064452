// The RMS distance among the pooled rows, in one pass over the rows.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "mmd_arithmetic.h"

namespace PRECISION {
namespace {

constexpr int64_t FEATURE_BLOCK = 128;        // the features of one task; set by hand
constexpr double MIN_EXACT_SQUARES = 1e-280;  // below this, the squares of float64 differences may have underflowed

// Σ (value − mean)² over the rows and `width` features from `first_feature`.
// Subtracting row 0 avoids cancellation.
double sum_squared_deviations(const std::vector<const Real*>& rows, int64_t first_feature, int64_t width) {
  constexpr int CHUNK_ROWS = 8;  // that are summed in registers
  Float64Sum sums[FEATURE_BLOCK / LANES];
  Float64Sum squares[FEATURE_BLOCK / LANES];
  const int64_t row_count = rows.size();
  const Real* origin = rows[0] + first_feature;
  for (int64_t i = 0; i < row_count; i += CHUNK_ROWS) {
    const Real* chunk[CHUNK_ROWS];
    UNROLL
    for (int r = 0; r < CHUNK_ROWS; ++r) {
      chunk[r] = i + r < row_count ? rows[i + r] + first_feature : origin;  // row 0 adds nothing
    }
    for_each_feature_vector(width, [&](int64_t k, auto count) INLINE_LAMBDA {
      const auto load_part = [&](const Real* row, int part) INLINE_LAMBDA {
        if (count == LANES) return Float64Sum::load_part(row + k, part);
        return Float64Sum::widen_part(load_partial(row + k, count), part);
      };
      UNROLL
      for (int part = 0; part < Float64Sum::PART_COUNT; ++part) {
        const DoubleVector origin_part = load_part(origin, part);
        DoubleVector sum = sums[k / LANES].parts[part];
        DoubleVector square_sum = squares[k / LANES].parts[part];
        UNROLL
        for (int r = 0; r < CHUNK_ROWS; ++r) {
          const DoubleVector difference = load_part(chunk[r], part) - origin_part;
          sum += difference;
          square_sum += difference * difference;
        }
        sums[k / LANES].parts[part] = sum;
        squares[k / LANES].parts[part] = square_sum;
      }
    });
  }
  Float64Sum total;
  for (int v = 0; v < ceil_div(width, LANES); ++v) {
    UNROLL
    for (int part = 0; part < Float64Sum::PART_COUNT; ++part) {
      const DoubleVector sum = sums[v].parts[part];
      total.parts[part] += squares[v].parts[part] - sum * (sum / double(row_count));
    }
  }
  return total.reduce_lanes();
}

// The mean of r² over distinct rows is twice the summed variances.
inline double compute_rms_distance(const Pairs& pairs, int64_t problem_index, Team& team, int64_t worker_count) {
  const int64_t d = pairs.d;
  std::vector<const Real*> rows;
  pairs.append_weighted_rows(problem_index, rows);
  if (rows.empty()) return 1;
  std::vector<double> partial_sums(ceil_div(d, FEATURE_BLOCK));
  team.parallel_for(worker_count, partial_sums.size(), [&](int64_t block, int64_t) {
    const int64_t first_feature = block * FEATURE_BLOCK;
    partial_sums[block] = sum_squared_deviations(rows, first_feature, std::min(FEATURE_BLOCK, d - first_feature));
  });
  double total = 0;
  for (double partial_sum : partial_sums) {
    total += partial_sum;
  }
  if (!(total < MIN_EXACT_SQUARES)) {
    return std::sqrt(2 * total / (rows.size() - 1));
  }
  const auto equals_first = [&](const Real* row) { return std::equal(row, row + d, rows[0]); };
  return std::all_of(rows.begin(), rows.end(), equals_first) ? 1 : NAN;
}

// bandwidths[k] = distance · factors[k], or NaN if the distance is outside [min_distance, max_distance].
inline void scale_bandwidths(double distance, double min_distance, double max_distance, const Real* factors,
                             int64_t factor_count, Real* bandwidths) {
  const bool is_in_range = distance >= min_distance && distance <= max_distance;
  for (int64_t k = 0; k < factor_count; ++k) {
    bandwidths[k] = is_in_range ? distance * factors[k] : NAN;
  }
}

}  // namespace
}  // namespace PRECISION
