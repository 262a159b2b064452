// One MMD problem in its workspace, and the schedule on which threads visit its pairs of panels.
#pragma once

#include <memory>
#include <vector>

#include "mmd_radial.h"

namespace PRECISION {

// Flushes denormals to zero in its scope. A kernel's tail underflows, and x86 processors are slow on denormals.
struct FlushDenormals {
#if defined(__SSE__)
  static constexpr unsigned FLUSH_TO_ZERO = 0x8000;
  const unsigned saved_state = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved_state | FLUSH_TO_ZERO); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_state); }
#endif
};

// The result of a tile's matmul, which a later pass over the same problem reuses.
struct alignas(CACHE_LINE_BYTES) SavedDistances {
  TileArray squared_distances;
  uint64_t close_pairs[PANEL_ROWS];
  bool has_close_pairs;
  bool is_direct;
  bool is_valid;
};

// Holds one problem of the batch at a time. Its panels are divided into groups, and each group has `total_count`
// private float64 accumulators.
class Problem {
  // A poll for signals costs as much as a panel of few features. These are set by hand.
  static constexpr int64_t MIN_FEATURES_PER_PANEL_TASK = 64;
  static constexpr int64_t FEATURES_PER_POLL = 256;

 public:
  const Pairs& pairs;
  Team& team;
  const int64_t thread_count;
  const int64_t group_count;
  const int64_t total_count;
  int64_t index = 0;  // in the batch
  int64_t shard_index = 0;
  int64_t workspace_bytes = 0;
  const Real* parameters = nullptr;
  std::vector<Bandwidth> bandwidths;  // the parameters of a radial kernel
  mutable bool is_direct = false;     // whether every tile comes from differences; see prepare_panels
  mutable bool is_packed = false;     // whether prepare_panels has run since reset_panels
  Panel* panels;
  Real* center;
  Real polynomial_offset = 0;  // c·c/d + 1

  // With a null `workspace`, only `workspace_bytes` is valid.
  Problem(const Pairs& pairs, Team& team, int64_t thread_count, int64_t total_count, char* workspace)
      : pairs(pairs),
        team(team),
        thread_count(thread_count),
        group_count(choose_group_count(pairs, thread_count, total_count)),
        total_count(total_count) {
    const auto allocate_array = [&](auto*& array, int64_t count) {
      using Pointer = std::remove_reference_t<decltype(array)>;
      array = reinterpret_cast<Pointer>(round_up(intptr_t(workspace), CACHE_LINE_BYTES) + workspace_bytes);
      workspace_bytes += round_up(count * sizeof *array, CACHE_LINE_BYTES);
    };
    allocate_array(panels, pairs.panel_count());
    allocate_array(center, round_up(pairs.d, PADDING_MULTIPLE));
    allocate_array(finished_rounds_, group_count);
    allocate_array(totals_, group_count * totals_stride());
    const int64_t packed_size = pairs.get_side_size(0) + pairs.get_side_size(1);
    allocate_array(points_, packed_size);
    allocate_array(gradients_, packed_size);
    allocate_array(uncentered_points_, pairs.d <= MAX_UNCENTERED_FEATURES ? packed_size : 0);
  }

  void load_problem(int64_t problem_index) {
    index = problem_index;
    set_parameters(pairs.parameters + problem_index * pairs.parameter_stride);
    reset_panels();
  }

  void set_parameters(const Real* new_parameters) {
    parameters = new_parameters;
    if (pairs.kernel != POLYNOMIAL) {
      prepare_bandwidths(pairs.kernel, parameters, pairs.parameter_count, bandwidths);
    }
  }

  // Also zeroes the accumulators.
  void reset_panels() {
    is_packed = false;
    std::fill_n(totals_, group_count * totals_stride(), 0.);
    compute_center();
    // The panels of x and y are interleaved, so that their common part cancels as a row's gradient accumulates.
    int64_t next_row[2] = {0, 0};
    int64_t offset = 0;
    for (int64_t p = 0; p < pairs.panel_count(); ++p) {
      const int side = choose_next_side(next_row);
      Panel& panel = panels[p];
      panel.side = side;
      panel.has_close_pairs = false;
      panel.half = {};
      panel.row_count = std::min(pairs.panel_rows, pairs.row_counts[side] - next_row[side]);
      panel.first_row = index * pairs.row_counts[side] + next_row[side];
      panel.source = pairs.points[side] + panel.first_row * pairs.d;
      panel.stride = pairs.get_feature_stride(side);
      panel.points = points_ + offset;
      panel.uncentered_points = pairs.has_uncentered_points() ? uncentered_points_ + offset : nullptr;
      panel.gradient = gradients_ + offset;
      offset += pairs.get_panel_size(side);
      next_row[side] += pairs.panel_rows;
    }
  }

  // From now on, the packed panels' tiles are computed once. The memory for that is bounded, so it may hold only some.
  void enable_saved_distances() {
    // Reloading a tile from DRAM is slower than a matmul over few features. The limit is below the largest block that
    // glibc's malloc reuses, so that repeated calls cause no page faults.
    constexpr int64_t MAX_BYTES_PER_FEATURE = 256 << 10;
    constexpr int64_t MAX_BYTES = 30 << 20;
    const int64_t max_count = std::min(MAX_BYTES, MAX_BYTES_PER_FEATURE * pairs.d) / sizeof(SavedDistances);
    saved_count_ = std::min(max_count, pairs.panel_count() * (pairs.panel_count() + 1) / 2);
    saved_distances_.reset(new SavedDistances[saved_count_]);
    for (int64_t i = 0; i < saved_count_; ++i) {
      saved_distances_[i].is_valid = false;
    }
  }

  // Returns null if the tile's distances are not saved.
  SavedDistances* find_saved_distances(const Panel& a, const Panel& b) const {
    const int64_t first = std::min(&a, &b) - panels;
    const int64_t second = std::max(&a, &b) - panels;
    const int64_t tile_index = second * (second + 1) / 2 + first;
    return tile_index < saved_count_ ? &saved_distances_[tile_index] : nullptr;
  }

  template <class Visit>
  void for_each_panel(Visit visit) const {
    const int64_t panels_per_task = ceil_div(MIN_FEATURES_PER_PANEL_TASK, pairs.d);
    const int64_t panel_count = pairs.panel_count();
    team.parallel_for(thread_count, ceil_div(panel_count, panels_per_task), [&](int64_t task, int64_t) {
      for (int64_t p = task * panels_per_task; p < std::min(panel_count, (task + 1) * panels_per_task); ++p) {
        visit(panels[p]);
      }
    });
  }

  // Centers and transposes the panel's points, and fills in their norms and weights.
  NOINLINE void pack_panel(Panel& panel) const {
    const int64_t d = pairs.d;
    const int64_t stride = panel.stride;
    const bool is_polynomial = pairs.kernel == POLYNOMIAL;
    const Real* const center = this->center;
    Real* const points = panel.points;
    Real* const uncentered_points = panel.uncentered_points;
    std::fill_n(points + pairs.padded_d() * stride, TILE_COLUMNS, 0.f);
    // In reverse order, so that a vector which overlaps the next feature is later overwritten there.
    for (int i = pad_row_count(panel.row_count) - LANES; i >= 0; i -= LANES) {
      const Real* rows[LANES];
      UNROLL
      for (int r = 0; r < LANES; ++r) {
        rows[r] = panel.source + std::min(i + r, panel.row_count - 1) * d;
      }
      RealVector norm{};
      RealVector correction{};
      for_each_feature_vector(pairs.padded_d(), [&](int64_t k, auto count) INLINE_LAMBDA {
        RealVector block[LANES];
        if (k + LANES <= d) {
          UNROLL
          for (int r = 0; r < LANES; ++r) {
            block[r] = load(rows[r] + k);
          }
        } else {
          UNROLL
          for (int r = 0; r < LANES; ++r) {
            block[r] = load_partial(rows[r] + k, d - k);
          }
        }
        transpose_block(block);
        RealVector block_norm{};
        RealVector block_correction{};
        UNROLL
        for (int f = 0; f < LANES; ++f) {
          if (f >= count) break;
          if (uncentered_points) {
            store(uncentered_points + (k + f) * stride + i, block[f]);
          }
          block[f] -= center[k + f];
          if (i < stride) {
            store(points + (k + f) * stride + i, block[f]);
          }
          block_norm += block[f] * (is_polynomial ? broadcast(center[k + f]) : block[f]);
          if (USE_WINOGRAD && f % 4 == 1) {
            block_correction += block[f - 1] * block[f];
          }
        }
        norm += block_norm;
        correction += block_correction;
      });
      store(panel.norm + i, pairs.kernel == POLYNOMIAL ? norm / Real(d) : norm);
      store(panel.winograd_correction + i, correction);
      const Real* weights = pairs.weights[panel.side];
      const RealVector unit_weights = get_lane_indices() < panel.row_count - i ? broadcast(1) : RealVector{};
      store(panel.weight + i,
            weights ? load_partial(weights + panel.first_row + i, panel.row_count - i) : unit_weights);
    }
  }

  // Calls visit(a, b, totals) once for each unordered pair of panels in a requested block. b is the columns.
  // Round r has one task for each pair of groups g and h with g + h = r (mod group_count). A task waits until both its
  // groups have finished the previous round. So no two threads hold the same panel, and every sum has a fixed order.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    for (int64_t g = 0; g < group_count; ++g) {
      new (finished_rounds_ + g) std::atomic<int64_t>(0);
    }
    std::atomic<int64_t> next_task{0};
    team.parallel_for(thread_count, thread_count, [&](int64_t, int64_t) {
      [[maybe_unused]] FlushDenormals flush_denormals;
      while (true) {
        const int64_t task = next_task++;
        if (task >= group_count * group_count) return;
        const int64_t round = task / group_count;
        const int64_t g = task % group_count;
        const int64_t h = (round + group_count - g) % group_count;
        if (g > h) continue;
        while (finished_rounds_[g] < round || finished_rounds_[h] < round) {
          if (team.is_interrupted()) return;
          std::this_thread::yield();
        }
        if (!visit_groups(g, h, visit)) return;
        ++finished_rounds_[g];
        if (h != g) {
          ++finished_rounds_[h];  // a task on the diagonal advances its group only once
        }
      }
    });
  }

  // Sums one accumulator over the groups.
  double reduce_total(int64_t total_index) const {
    double sum = 0;
    for (int64_t g = 0; g < group_count; ++g) {
      sum += totals_[g * totals_stride() + total_index];
    }
    return sum;
  }

  // Returns NaN if some r² may be infinite, and 0 otherwise. A kernel would silently map an infinite r² to 0.
  Real compute_overflow_flag() const {
    RealVector flag{};
    for (int64_t p = 0; p < pairs.panel_count(); ++p) {
      for (int i = 0; i < panels[p].row_count; i += LANES) {
        flag += 0.f * (4.f * load(panels[p].norm + i));
      }
    }
    return sum_lanes(flag);
  }

  // The index of the panel's first row in this problem's x or y.
  int64_t get_sample_row(const Panel& panel) const { return panel.first_row - index * pairs.row_counts[panel.side]; }

  // The index of the panel's first row in the concatenation of this problem's x and y.
  int64_t get_pooled_row(const Panel& panel) const { return get_sample_row(panel) + panel.side * pairs.row_counts[0]; }

  // The rows that will replace the panel's in the next problem, if they are worth prefetching, and otherwise null.
  const Real* get_next_source(const Panel& panel) const {
    const bool is_small = pairs.row_counts[panel.side] <= PANEL_ROWS && thread_count == 1;
    return is_small && index + 1 < pairs.batch_size ? panel.source + panel.row_count * pairs.d : nullptr;
  }

  // Whether this shard computes the panel's gradient. The shards take the panels of x in turn.
  bool owns_panel(const Panel& panel) const {
    return pairs.shard_count == 1 || (panel.side == 0 && get_panel_index(panel) % pairs.shard_count == shard_index);
  }

  static int get_block(const Panel& a, const Panel& b) { return a.side == b.side ? a.side : XY; }

 private:
  double* totals_;
  Real* points_;
  Real* uncentered_points_;
  Real* gradients_;
  std::atomic<int64_t>* finished_rounds_;  // for each group
  std::unique_ptr<SavedDistances[]> saved_distances_;
  int64_t saved_count_ = 0;

  // Each group's accumulators take whole cache lines.
  int64_t totals_stride() const { return round_up(total_count, CACHE_LINE_BYTES / sizeof(double)); }

  int64_t get_first_panel(int64_t group) const { return group * pairs.panel_count() / group_count; }

  // Among the panels of its side.
  int64_t get_panel_index(const Panel& panel) const { return get_sample_row(panel) / pairs.panel_rows; }

  // Orders a tile's panels as rows and columns, and returns whether this shard visits it. Both owners visit a tile of
  // block XX, each with its own panel as the columns.
  bool select_tile(Panel*& rows, Panel*& columns) const {
    if (!pairs.has_block(get_block(*rows, *columns))) return false;
    const auto is_preferred = [&](const Panel* panel) {
      return panel->side == pairs.column_side && owns_panel(*panel);
    };
    if (is_preferred(rows) && !is_preferred(columns)) {
      std::swap(rows, columns);
    }
    if (pairs.shard_count == 1 || get_block(*rows, *columns) != YY) return owns_panel(*columns);
    return (get_panel_index(*rows) + get_panel_index(*columns) + 1) % pairs.shard_count == shard_index;
  }

  // The side that has the smaller fraction of its rows in panels so far.
  INLINE int choose_next_side(const int64_t (&next_row)[2]) const {
    if (next_row[0] >= pairs.row_counts[0]) return 1;
    return next_row[1] < pairs.row_counts[1] && next_row[1] * pairs.row_counts[0] < next_row[0] * pairs.row_counts[1];
  }

  // Enough groups that each thread finds a task that is ready, each with enough work to amortize its tasks.
  static int64_t choose_group_count(const Pairs& pairs, int64_t thread_count, int64_t total_count) {
    // These are set by hand. Work is measured in features.
    constexpr int64_t MIN_GROUP_WORK = 128;
    constexpr int64_t PANEL_OVERHEAD = 32;
    constexpr int64_t MIN_GROUPS_PER_THREAD = 2;
    constexpr int64_t MAX_GROUPS_PER_THREAD = 12;
    constexpr int64_t MAX_LARGE_GROUPS_PER_THREAD = 4;  // limits the memory of the accumulators
    constexpr int64_t MAX_SMALL_GROUP_TOTALS = 4096;

    if (thread_count == 1) return 1;
    const bool is_large = total_count > MAX_SMALL_GROUP_TOTALS;
    const int64_t max_count = (is_large ? MAX_LARGE_GROUPS_PER_THREAD : MAX_GROUPS_PER_THREAD) * thread_count;
    const int64_t panels_per_group = ceil_div(MIN_GROUP_WORK, pairs.d + PANEL_OVERHEAD);
    return std::clamp<int64_t>(pairs.panel_count() / panels_per_group, MIN_GROUPS_PER_THREAD * thread_count, max_count);
  }

  // Returns false if it was interrupted.
  template <class Visit>
  bool visit_groups(int64_t g, int64_t h, Visit& visit) const {
    int64_t features_since_poll = 0;
    for (int64_t p = get_first_panel(g); p < get_first_panel(g + 1); ++p) {
      for (int64_t q = std::max(p, get_first_panel(h)); q < get_first_panel(h + 1); ++q) {
        Panel* rows = panels + p;
        Panel* columns = panels + q;
        if (!select_tile(rows, columns)) continue;
        features_since_poll += pairs.d;
        if (features_since_poll > FEATURES_PER_POLL) {
          features_since_poll = 0;
          if (team.is_interrupted()) return false;
        }
        visit(*rows, *columns, totals_ + g * totals_stride());
      }
    }
    return true;
  }

  // For a radial kernel, the center is the mean of up to PANEL_ROWS evenly spaced rows of x. The samples of a collapsed
  // generator then have small norms, and their pairs do not count as close.
  void compute_center() {
    const int64_t d = pairs.d;
    const int64_t side = pairs.row_counts[0] == 0 ? 1 : 0;
    const int64_t row_count = pairs.row_counts[side];
    std::fill_n(center, round_up(d, PADDING_MULTIPLE), 0.f);
    if (pairs.kernel == POLYNOMIAL) {
      double squared_norm = 0;
      for (int64_t k = 0; k < d; ++k) {
        center[k] = parameters[k];
        squared_norm += double(center[k]) * center[k];
      }
      polynomial_offset = squared_norm / d + 1;
      return;
    }
    if (pairs.is_direct() || row_count == 0) return;

    const Real* weights = pairs.weights[side];
    const int64_t candidate_count = std::min<int64_t>(row_count, PANEL_ROWS);
    const Real* origin = nullptr;
    int64_t used_count = 0;
    for (int64_t i = 0; i < candidate_count; ++i) {
      const int64_t row = index * row_count + i * row_count / candidate_count;
      if (weights && weights[row] == 0) continue;
      const Real* point = pairs.points[side] + row * d;
      if (used_count == 0) {
        origin = point;
      }
      ++used_count;
      for (int64_t k = 0; k < d; ++k) {
        center[k] += point[k] - origin[k];
      }
    }
    if (used_count == 0) return;
    for (int64_t k = 0; k < d; ++k) {
      center[k] = origin[k] + center[k] / used_count;
    }
  }
};

// How the threads divide a batch: each takes whole problems, or all work on one problem at a time, or each takes a
// shard of a problem. A shard packs all rows in a private workspace, and computes the gradient of some panels of x.
// For few rows, that repeated work takes less time than moving the panels and their gradients between the caches.
struct BatchSchedule {
  // These are set by hand. Work is measured in pairs times features.
  static constexpr int64_t PAIR_OVERHEAD = 16;
  static constexpr double MIN_PROBLEM_WORK = 1e5;
  static constexpr double MIN_WORK_PER_THREAD = 1e6;
  static constexpr int64_t MIN_PROBLEMS_PER_THREAD = 4;  // for a balanced load

  // For shards. Measured on 2 Zen 3 cores. backends/cpp/mmd.py reuses a workspace of this size.
  static constexpr int64_t MAX_SHARDED_ROWS = 512;
  static constexpr int64_t MAX_NARROW_SHARDED_ROWS = 1024;
  static constexpr int64_t MAX_NARROW_FEATURES = 32;
  static constexpr int64_t MAX_SHARDED_BYTES = 8 << 20;

  // Panels shrink until each thread has two, but not below one strip or this.
  static constexpr int64_t MIN_PANEL_ROWS = std::max(16, TILE_COLUMNS);

  Pairs pairs;  // with the chosen `panel_rows` and `shard_count`
  int64_t concurrent_problems;
  int64_t threads_per_problem;

  BatchSchedule(const Pairs& requested_pairs, int64_t thread_count) : pairs(requested_pairs) {
    const double row_count = pairs.row_counts[0] + pairs.row_counts[1];
    const double work = row_count * row_count * (pairs.d + PAIR_OVERHEAD);
    const int64_t useful_threads = std::clamp<double>(work / MIN_WORK_PER_THREAD, 1, thread_count);
    const bool is_large_batch = pairs.batch_size >= MIN_PROBLEMS_PER_THREAD * thread_count;
    if (is_large_batch || (pairs.batch_size > 1 && useful_threads == 1)) {
      const double batch_work = pairs.batch_size * std::max(work, MIN_PROBLEM_WORK);
      concurrent_problems = std::clamp<double>(batch_work / MIN_WORK_PER_THREAD, 1, thread_count);
      threads_per_problem = 1;
    } else {
      concurrent_problems = 1;
      // mmd_bin_sums, whose y is empty, requires panels of PANEL_ROWS.
      const bool can_shrink_panels = useful_threads > 1 && pairs.row_counts[1] > 0;
      while (can_shrink_panels && pairs.panel_count() < 2 * useful_threads && pairs.panel_rows > MIN_PANEL_ROWS) {
        pairs.panel_rows /= 2;
      }
      threads_per_problem = std::min(useful_threads, std::max<int64_t>(pairs.panel_count() / 2, 1));
    }
  }

  // Switches to shards if they are faster. They compute no gradient other than that of x, and no half precision.
  void prefer_shards(Team& team, int64_t total_count) {
    const int64_t shard_count = threads_per_problem;
    const int64_t n = pairs.row_counts[0];
    const int64_t max_rows = pairs.d <= MAX_NARROW_FEATURES ? MAX_NARROW_SHARDED_ROWS : MAX_SHARDED_ROWS;
    if (shard_count == 1 || n < shard_count * MIN_PANEL_ROWS || n + pairs.row_counts[1] > max_rows) return;
    BatchSchedule sharded = *this;
    sharded.pairs.panel_rows = choose_shard_panel_rows(n, shard_count);
    sharded.pairs.shard_count = shard_count;
    sharded.concurrent_problems = shard_count;
    sharded.threads_per_problem = 1;
    if (sharded.compute_workspace_bytes(team, total_count) <= MAX_SHARDED_BYTES) {
      *this = sharded;
    }
  }

  // Minimizes the time of shard 0, which owns the most rows.
  static int64_t choose_shard_panel_rows(int64_t n, int64_t shard_count) {
    constexpr double PANEL_OVERHEAD_ROWS = 8;  // the fixed cost of a panel; set by hand
    const auto estimate_cost = [&](int64_t panel_rows) {
      const int64_t round_rows = shard_count * panel_rows;
      const int64_t owned_rows = n / round_rows * panel_rows + std::min(panel_rows, n % round_rows);
      return owned_rows * (1 + PANEL_OVERHEAD_ROWS / panel_rows);
    };
    int64_t best_rows = PANEL_ROWS;
    for (int64_t rows = PANEL_ROWS; rows > 0; rows -= MIN_PANEL_ROWS) {
      if (estimate_cost(rows) < estimate_cost(best_rows)) {
        best_rows = rows;
      }
    }
    return best_rows;
  }

  int64_t compute_problem_bytes(Team& team, int64_t total_count) const {
    return Problem(pairs, team, threads_per_problem, total_count, nullptr).workspace_bytes;
  }

  // With a margin for the alignment.
  int64_t compute_workspace_bytes(Team& team, int64_t total_count) const {
    return concurrent_problems * compute_problem_bytes(team, total_count) + CACHE_LINE_BYTES;
  }
};

// Calls solve(problem) for each shard of each problem.
template <class Solve>
inline void for_each_shard(const BatchSchedule& schedule, Team& team, int64_t total_count, char* workspace,
                           Solve solve) {
  const int64_t problem_bytes = schedule.compute_problem_bytes(team, total_count);
  const int64_t shard_count = schedule.pairs.shard_count;
  const int64_t task_count = schedule.pairs.batch_size * shard_count;
  team.parallel_for(schedule.concurrent_problems, task_count, [&](int64_t task, int64_t worker) {
    char* problem_workspace = workspace + worker * problem_bytes;
    Problem problem(schedule.pairs, team, schedule.threads_per_problem, total_count, problem_workspace);
    problem.shard_index = task % shard_count;
    problem.load_problem(task / shard_count);
    solve(problem);
  });
}

template <class Solve>
inline void for_each_problem(const Pairs& pairs, Team team, int64_t total_count, char* workspace, Solve solve) {
  for_each_shard(BatchSchedule(pairs, team.thread_count), team, total_count, workspace, solve);
}

// The offsets of two panels' pairs in a stored matrix, which is (n + m, n + m) if block XX is requested, else (n, m).
struct MatrixLayout {
  int64_t start;
  int64_t mirror_start;
  int64_t row_stride;
  int64_t column_stride;
  bool is_symmetric;  // whether each pair has a second entry, mirrored across the diagonal

  MatrixLayout(const Problem& problem, const Panel& a, const Panel& b) : is_symmetric(problem.pairs.has_block(XX)) {
    const int64_t* row_counts = problem.pairs.row_counts;
    const int64_t width = (is_symmetric ? row_counts[0] : 0) + row_counts[1];
    const int64_t height = is_symmetric ? width : row_counts[0];
    const int64_t base = problem.index * height * width;
    const auto get_first_index = [&](const Panel& panel) {
      return is_symmetric ? problem.get_pooled_row(panel) : problem.get_sample_row(panel);
    };
    row_stride = a.side <= b.side ? width : 1;
    column_stride = a.side <= b.side ? 1 : width;
    start = base + get_first_index(a) * row_stride + get_first_index(b) * column_stride;
    mirror_start = base + get_first_index(a) * column_stride + get_first_index(b) * row_stride;
  }

  int64_t get_offset(int i, int j) const { return start + i * row_stride + j * column_stride; }
  int64_t get_mirror_offset(int i, int j) const { return mirror_start + i * column_stride + j * row_stride; }
};

// Several weight vectors over the pooled rows of each problem.
struct Weightings {
  const double* weights;  // [batch_size][count][n + m]
  int64_t count;

  const double* get_panel_weights(const Problem& problem, int64_t weighting, const Panel& panel) const {
    const int64_t row_count = problem.pairs.row_counts[0] + problem.pairs.row_counts[1];
    return weights + (problem.index * count + weighting) * row_count + problem.get_pooled_row(panel);
  }
};

}  // namespace PRECISION
