// The exact median distance. A random sample brackets it, one pass over the pairs collects the r² in that bracket, and
// a selection among those finds it. If the bracket misses or holds too many, further passes correct it.
#pragma once

#include <cmath>
#include <mutex>

#include "mmd_tile.h"
#include "scratch.h"

namespace PRECISION {
namespace {

constexpr int64_t MAX_CANDIDATES = 1 << 22;  // bounds the memory; set by hand
constexpr int64_t MAX_SAMPLE_SIZE = 1 << 18;
constexpr int64_t MIN_SAMPLED_PAIRS = 8192;  // with fewer, collecting all is faster; set by hand
constexpr double BRACKET_DEVIATIONS = 3;     // standard deviations on each side, so 1 bracket in 370 misses
constexpr int BRACKET_BINS = 256;

using SignedBits = std::make_signed_t<RealBits>;  // AVX2 has only signed comparisons

// A closed interval of positive numbers, as their bit patterns, which sort as the numbers do.
struct Bracket {
  RealBits lower;
  RealBits upper;

  static Bracket make_unbounded() { return {get_bits(std::numeric_limits<Real>::denorm_min()), get_bits(INFINITY)}; }
  static RealBits get_bits(Real value) { return load<RealBits>(&value); }
  static Real get_value(RealBits bits) { return load<Real>(&bits); }

  // The smallest shift for which (bits − lower) >> shift is below BRACKET_BINS.
  int compute_bin_shift() const {
    int shift = 0;
    while ((upper - lower) >> shift >= BRACKET_BINS) {
      ++shift;
    }
    return shift;
  }

  Bracket get_bin(int bin) const {
    const int shift = compute_bin_shift();
    return {lower + (RealBits(bin) << shift), std::min(upper, lower + (RealBits(bin + 1) << shift) - 1)};
  }
};

// Returns the largest key that is at most `limit`.
inline RealBits find_max_key(const RealBits* keys, int64_t count, SignedBits limit) {
  SignedBits max_key = 0;
  for (int64_t i = 0; i < count; ++i) {
    const SignedBits key = keys[i];
    max_key = std::max(max_key, key & -SignedBits(key <= limit));
  }
  return max_key;
}

// Returns the key of 0-based `rank`, which must lie in `bracket`. Each step of the bisection is a vectorized count.
NOINLINE RealBits select_key(const RealBits* keys, int64_t count, int64_t rank, Bracket bracket) {
  SignedBits min_key = bracket.upper;
  SignedBits max_key = bracket.lower;
  for (int64_t i = 0; i < count; ++i) {
    min_key = std::min<SignedBits>(min_key, keys[i]);
    max_key = std::max<SignedBits>(max_key, keys[i]);
  }
  bracket = {std::max<RealBits>(bracket.lower, min_key), std::min<RealBits>(bracket.upper, max_key)};
  while (bracket.lower < bracket.upper) {
    const SignedBits middle = bracket.lower + (bracket.upper - bracket.lower) / 2;
    SignedBits above_count = 0;
    UNROLL_4
    for (int64_t i = 0; i < count; ++i) {
      above_count += SignedBits(keys[i]) > middle;
    }
    if (count - above_count == rank + 1) return find_max_key(keys, count, middle);
    const bool is_above = count - above_count <= rank;
    bracket.lower = is_above ? middle + 1 : bracket.lower;
    bracket.upper = is_above ? bracket.upper : middle;
  }
  return bracket.lower;
}

// Returns a bracket that very probably holds the median r². It affects only the speed.
Bracket estimate_bracket(const Problem& problem, int64_t pair_count) {
  const Bracket unbounded = Bracket::make_unbounded();
  if (pair_count < MIN_SAMPLED_PAIRS) return unbounded;
  std::vector<const Real*> rows;
  problem.pairs.append_weighted_rows(problem.index, rows);
  if (rows.empty()) return unbounded;

  // This size minimizes the cost of the sample plus that of the candidates, of which there are pair_count · 3/√size.
  const int64_t d = problem.pairs.d;
  const double relative_sample_cost = 3 + d / 64.;  // of one sampled pair, in candidates; set by hand
  const double optimal_size = std::pow(BRACKET_DEVIATIONS / 2 * pair_count / relative_sample_cost, 2. / 3);
  const int64_t sample_size = std::min<double>(optimal_size, MAX_SAMPLE_SIZE);
  Scratch<RealBits> keys(sample_size);
  int64_t count = 0;
  uint64_t random_state = 0;
  const auto draw_row = [&] {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;  // Knuth's MMIX generator
    return rows[(random_state >> 32) * rows.size() >> 32];
  };
  for (int64_t i = 0; i < sample_size; ++i) {
    const Real* first_row = draw_row();
    const Real squared_distance = compute_squared_distance(first_row, draw_row(), d);
    keys[count] = Bracket::get_bits(squared_distance);
    count += squared_distance > 0;
  }
  const int64_t margin = BRACKET_DEVIATIONS * std::sqrt(count) / 2 + 1;
  if (count / 2 + margin >= count) return unbounded;
  // The margin covers the rounding of the tiles' matmul, which spreads tied distances.
  constexpr RealBits ROUNDING_MARGIN = 64;
  const RealBits lower = select_key(keys, count, count / 2 - margin, unbounded);
  const RealBits upper = select_key(keys, count, count / 2 + margin, {lower, unbounded.upper});
  return {lower > ROUNDING_MARGIN ? lower - ROUNDING_MARGIN : lower,
          std::min(upper + ROUNDING_MARGIN, unbounded.upper)};
}

// One pass over the distinct pairs of rows with positive weights, which compares each positive r² with a bracket.
class BracketScan {
 public:
  int64_t positive_count = 0;
  int64_t below_count = 0;
  int64_t inside_count = 0;

  BracketScan(const Problem& problem, Bracket bracket, RealBits* candidates, int64_t capacity)
      : bracket_(bracket), bin_shift_(bracket.compute_bin_shift()), candidates_(candidates), capacity_(capacity) {
    problem.for_each_tile([&](Panel& a, Panel& b, double*) { add_tile(Tile(problem, a, b)); });
  }

  // Returns the narrowest known bracket of the r² that has `rank` among those inside.
  Bracket narrow_bracket(int64_t rank) {
    if (inside_count <= capacity_) {
      const RealBits key = select_key(candidates_, inside_count, rank, bracket_);
      return {key, key};
    }
    add_to_histogram(candidates_, stored_count_, histogram_);
    int bin = 0;
    for (; rank >= histogram_[bin]; ++bin) {
      rank -= histogram_[bin];
    }
    return bracket_.get_bin(bin);
  }

 private:
  const Bracket bracket_;
  const int bin_shift_;
  RealBits* const candidates_;
  const int64_t capacity_;
  int64_t stored_count_ = 0;
  int64_t histogram_[BRACKET_BINS] = {};  // of the candidates that did not fit
  std::mutex mutex_;

  void add_to_histogram(const RealBits* keys, int64_t count, int64_t* histogram) const {
    for (int64_t i = 0; i < count; ++i) {
      ++histogram[(keys[i] - bracket_.lower) >> bin_shift_];
    }
  }

  NOINLINE void add_tile(const Tile& tile) {
    const SignedBits lower = bracket_.lower;
    const SignedBits upper = bracket_.upper;
    RealBits keys[PANEL_ROWS * PANEL_ROWS];
    int key_count = 0;
    IntVector positive_counts{};
    IntVector at_least_lower_counts{};
    for (int i = 0; i < tile.a.row_count; ++i) {
      if (!(tile.a.weight[i] > 0)) continue;
      const int column_count = tile.is_on_diagonal() ? i : tile.b.row_count;
      uint64_t inside_bits = 0;
      const auto add_vector = [&](int j, IntVector is_in_row) INLINE_LAMBDA {
        const IntVector is_used = is_in_row & (load(tile.b.weight + j) > 0.f);
        const IntVector bits = load<IntVector>(&tile.squared_distances[i][j]) & is_used;
        const IntVector is_at_least_lower = bits > lower - 1;
        positive_counts -= bits > 0;  // a true comparison is −1
        at_least_lower_counts -= is_at_least_lower;
        inside_bits |= pack_mask_bits(is_at_least_lower & ~(bits > upper)) << j;
      };
      if (column_count == PANEL_ROWS) {
        UNROLL
        for (int j = 0; j < PANEL_ROWS; j += LANES) {
          add_vector(j, ~IntVector{});
        }
      } else {
        for (int j = 0; j < column_count; j += LANES) {
          add_vector(j, get_lane_indices() < column_count - j);
        }
      }
      const bool is_prefix = (inside_bits & (inside_bits + 1)) == 0;  // as with an unbounded bracket
      if (is_prefix && inside_bits > 1) {
        std::memcpy(keys + key_count, tile.squared_distances[i], sizeof tile.squared_distances[i]);
        key_count += __builtin_popcountll(inside_bits);
        continue;
      }
      for (; inside_bits; inside_bits &= inside_bits - 1) {
        keys[key_count++] = Bracket::get_bits(tile.squared_distances[i][__builtin_ctzll(inside_bits)]);
      }
    }

    const std::lock_guard lock(mutex_);
    for (int lane = 0; lane < LANES; ++lane) {
      positive_count += positive_counts[lane];
      below_count += positive_counts[lane] - at_least_lower_counts[lane];
    }
    inside_count += key_count;
    if (inside_count > capacity_) return add_to_histogram(keys, key_count, histogram_);
    std::copy_n(keys, key_count, candidates_ + stored_count_);
    stored_count_ += key_count;
  }
};

// Returns 0 if no distance is positive, and NaN if some r² may not be finite. It needs all blocks and packed panels.
inline Real compute_median_distance(const Problem& problem) {
  if (problem.team.is_interrupted() || problem.compute_overflow_flag() != 0) return NAN;

  const int64_t row_count = problem.pairs.row_counts[0] + problem.pairs.row_counts[1];
  const int64_t pair_count = row_count * (row_count - 1) / 2;
  const int64_t capacity = std::min(pair_count, MAX_CANDIDATES);
  Scratch<RealBits> candidates(capacity);
  Bracket bracket = estimate_bracket(problem, pair_count);
  while (true) {
    BracketScan scan(problem, bracket, candidates, capacity);
    if (scan.positive_count == 0 || problem.team.is_interrupted()) return 0;
    const int64_t rank = (scan.positive_count - 1) / 2 - scan.below_count;
    if (rank < 0) {
      bracket = {Bracket::make_unbounded().lower, bracket.lower - 1};
    } else if (rank >= scan.inside_count) {
      bracket = {bracket.upper + 1, Bracket::make_unbounded().upper};
    } else {
      bracket = scan.narrow_bracket(rank);
    }
    if (bracket.lower == bracket.upper) return std::sqrt(Bracket::get_value(bracket.lower));
  }
}

}  // namespace
}  // namespace PRECISION
