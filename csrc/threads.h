// run_on_threads(worker_count, job) calls job(0) on this thread, and job(1), job(2), ... on up to worker_count - 1
// other threads. It returns when every call that started has returned. Only job(0) is guaranteed to start, so `job`
// must distribute its work dynamically.
#pragma once

#include <cstdint>

#if defined(_OPENMP)
#include <omp.h>

// Uses torch's OpenMP threads, which would otherwise spin and compete with a second pool.
template <class Job>
void run_on_threads(int64_t worker_count, Job job) {
#pragma omp parallel num_threads(worker_count)
  job(omp_get_thread_num());
}

#else
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

class ThreadPool;

// The entry points are in several shared objects. The loader gives them all one slot, so that they use one pool.
static std::atomic<ThreadPool*> default_thread_pool_slot{nullptr};
static std::atomic<ThreadPool*>* thread_pool_slot = &default_thread_pool_slot;

extern "C" void set_thread_pool_slot(std::atomic<ThreadPool*>* slot) {
  thread_pool_slot = slot;
}

class ThreadPool {
 public:
  // The pool is never freed, because its threads outlive main. A forked child inherits no threads and gets a new pool.
  static ThreadPool& get_instance() {
    ThreadPool* pool = *thread_pool_slot;
    if (!pool || pool->process_id_ != getpid()) {
      pool = new ThreadPool;
      *thread_pool_slot = pool;
    }
    return *pool;
  }

  void run_job(int64_t worker_count, const std::function<void(int64_t)>& job) {
    // Another Python thread may hold the pool, or the kernel that a signal handler has interrupted.
    if (in_use_.exchange(true)) return job(0);
    std::unique_lock lock(mutex_);
    for (; thread_count_ < worker_count - 1; ++thread_count_) {
      std::thread([this] { run_worker_loop(); }).detach();
    }
    job_ = &job;
    open_slots_ = worker_count - 1;
    lock.unlock();
    job_available_.notify_all();
    job(0);
    lock.lock();
    open_slots_ = 0;
    job_finished_.wait(lock, [this] { return active_workers_ == 0; });
    in_use_ = false;
  }

 private:
  // Jobs arrive in bursts, and waking a thread takes longer than a short job. Set by hand.
  static constexpr std::chrono::microseconds SPIN_TIMEOUT{100};

  void run_worker_loop() {
    for (;;) {
      const auto spin_deadline = std::chrono::steady_clock::now() + SPIN_TIMEOUT;
      while (open_slots_ == 0 && std::chrono::steady_clock::now() < spin_deadline) {
        std::this_thread::yield();
      }
      std::unique_lock lock(mutex_);
      job_available_.wait(lock, [this] { return open_slots_ > 0; });
      const int64_t worker = open_slots_--;
      ++active_workers_;
      lock.unlock();
      (*job_)(worker);
      lock.lock();
      --active_workers_;
      if (active_workers_ == 0) {
        job_finished_.notify_one();
      }
    }
  }

  const pid_t process_id_ = getpid();
  std::atomic<bool> in_use_{false};
  std::atomic<int64_t> open_slots_{0};  // workers that may still join the job; written only under the mutex
  std::mutex mutex_;
  std::condition_variable job_available_;
  std::condition_variable job_finished_;
  const std::function<void(int64_t)>* job_ = nullptr;
  int64_t thread_count_ = 0;
  int64_t active_workers_ = 0;
};

template <class Job>
void run_on_threads(int64_t worker_count, Job job) {
  ThreadPool::get_instance().run_job(worker_count, std::ref(job));
}
#endif
