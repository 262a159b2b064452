// The threads that run one call from Python, with parallel loops that Ctrl-C can interrupt.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "export.h"
#include "simd.h"
#include "threads.h"

// The first parameters of every entry point. `poll_signals` runs Python's signal handlers and returns whether one
// raised. It is null on a thread that receives no signals.
#define TEAM_PARAMETERS int64_t thread_count, int (*poll_signals)()

class Team {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds POLL_INTERVAL{100};  // bounds the latency of Ctrl-C
  static constexpr int64_t MIN_TASK_ELEMENTS = 8192;              // amortizes the scheduling of a task; set by hand

 public:
  const int64_t thread_count;

  Team(TEAM_PARAMETERS) : thread_count(thread_count), poll_signals_(poll_signals) {}

  // Whether to return early, leaving the outputs incomplete. Any thread may call it, and every long task must.
  bool is_interrupted() {
    if (poll_signals_ && std::this_thread::get_id() == caller_id_ && !interrupted_ && Clock::now() >= next_poll_time_) {
      interrupted_ = poll_signals_();
      next_poll_time_ = Clock::now() + POLL_INTERVAL;
    }
    return interrupted_;
  }

  // Calls task(index, worker) for each index below `task_count`, with worker < `worker_count`.
  template <class Task>
  void parallel_for(int64_t worker_count, int64_t task_count, Task task) {
    worker_count = std::min(worker_count, task_count);
    if (worker_count <= 1) {
      for (int64_t index = 0; index < task_count && !is_interrupted(); ++index) {
        task(index, 0);
      }
      return;
    }
    std::atomic<int64_t> next_index{0};
    std::atomic<int64_t> finished_count{0};
    run_on_threads(worker_count, [&](int64_t worker) {
      for (int64_t begin = next_index; begin < task_count; begin = next_index) {
        // Guided scheduling: the chunks shrink, so that the workers finish together.
        const int64_t end = begin + ceil_div(task_count - begin, 2 * worker_count);
        if (!next_index.compare_exchange_weak(begin, end)) continue;
        for (int64_t index = begin; index < end && !is_interrupted(); ++index) {
          task(index, worker);
        }
        finished_count += end - begin;
      }
      // The calling thread waits here, because it could not poll for signals at the barrier of run_on_threads.
      while (worker == 0 && finished_count < task_count && !is_interrupted()) {
        std::this_thread::yield();
      }
    });
  }

  // Calls task(row) for each row below `row_count`. `width` is the number of elements in a row.
  template <class Task>
  void parallel_for_rows(int64_t row_count, int64_t width, Task task) {
    const int64_t block_rows = ceil_div(MIN_TASK_ELEMENTS, std::max<int64_t>(width, LANES));
    parallel_for(thread_count, ceil_div(row_count, block_rows), [&](int64_t block, int64_t) {
      const Task local_task = task;  // no store can alias a copy, so its captures stay in registers
      const int64_t begin = block * block_rows;
      const int64_t end = std::min(row_count, begin + block_rows);
      for (int64_t row = begin; row < end; ++row) {
        local_task(row);
      }
    });
  }

 private:
  int (*const poll_signals_)();
  const std::thread::id caller_id_ = std::this_thread::get_id();
  Clock::time_point next_poll_time_ = Clock::now() + POLL_INTERVAL;
  std::atomic<bool> interrupted_{false};
};
