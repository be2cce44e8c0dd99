// ggml's threads, all of which enter a node, as the pool that the kernels expect. The first runs the step, and the
// others wait for its tasks. They spin, as they do in ggml's own barrier.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

namespace plug_in {

// Serves one node, once.
class Team {
 public:
  int threads() const { return threads_; }

  template <class Step>
  void join(int thread, int threads, const Step& step) {
    if (thread > 0) return follow(thread);
    threads_ = threads;
    step(*this);
    post({});
  }

  // An indexcache_parallel_for.
  static void parallel_for(void* pool, int64_t count, void (*task)(int64_t, void*), void* argument) {
    Team& team = *(Team*)pool;
    team.busy_.store(team.threads_ - 1, std::memory_order_relaxed);
    team.post({task, argument, count});
    if (count) task(0, argument);
    wait_until([&] { return team.busy_.load(std::memory_order_acquire) == 0; });
  }

  // Calls body(row) for each of some short rows.
  template <class Body>
  void for_each_row(int64_t rows, Body body) {
    const int64_t parts = std::min<int64_t>(threads_, rows / 4 + 1);
    auto part = [&](int64_t i) {
      for (int64_t row = rows * i / parts; row < rows * (i + 1) / parts; ++row) body(row);
    };
    if (parts == 1) return part(0);
    parallel_for(this, parts, [](int64_t i, void* task) { (*(decltype(part)*)task)(i); }, &part);
  }

 private:
  struct Job {
    void (*task)(int64_t, void*);  // none after the last job
    void* argument;
    int64_t count;
  };

  void post(Job job) {
    job_ = job;
    posted_.fetch_add(1, std::memory_order_release);
  }

  void follow(int thread) {
    for (int64_t done = 0;; ++done) {
      wait_until([&] { return posted_.load(std::memory_order_acquire) > done; });
      if (!job_.task) return;
      if (thread < job_.count) job_.task(thread, job_.argument);
      busy_.fetch_sub(1, std::memory_order_release);
    }
  }

  // A long wait yields, in case there are more threads than cores.
  template <class Condition>
  static void wait_until(Condition condition) {
    for (int64_t spins = 0; !condition(); ++spins) {
      if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("yield");
#endif
    }
  }

  int threads_ = 1;
  Job job_ = {};
  std::atomic<int64_t> posted_{0};
  alignas(64) std::atomic<int> busy_{0};
};

}  // namespace plug_in
