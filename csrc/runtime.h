// Threads and scratch memory. The caller lends both: this library starts no thread and allocates nothing.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

#include "host.h"
#include "kernels.h"

namespace ic {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A part of the scratch memory, repeated for each of several users.
template <class T>
struct Slots {
  std::uintptr_t first;
  int64_t bytes;

  T* operator[](int64_t user) const { return reinterpret_cast<T*>(first + user * bytes); }
};

// One call's resources. An op reserves its scratch, and then runs only if the caller lent enough.
class Runtime {
 public:
  const Kernels& kernels;
  const int64_t threads;

  Runtime(const Kernels& kernels, int64_t threads, const Host& host, char* scratch, int64_t capacity)
      : kernels(kernels),
        threads(host.parallel_for ? threads : 1),
        host_(host),
        signals_(host),
        scratch_(scratch),
        capacity_(capacity) {}

  template <class T>
  Slots<T> reserve(int64_t users, int64_t count) {
    const Slots<T> slots = {reinterpret_cast<std::uintptr_t>(scratch_) + reserved_, round_up(count * sizeof(T), 64)};
    int64_t bytes;
    too_large_ |= __builtin_mul_overflow(users, slots.bytes, &bytes) || bytes > kMaxScratch - reserved_;
    reserved_ += too_large_ ? 0 : bytes;
    return slots;
  }

  bool fits() const { return !too_large_ && reserved_ <= capacity_; }
  int64_t workers(int64_t tasks) const { return std::min(threads, tasks); }

  // What an entry point returns: the scratch size, -1 if the threads could not be run, or -2 if it is too large.
  int64_t result() const { return too_large_ ? -2 : failed_ ? -1 : reserved_; }

  // Whether the op has been interrupted. No task starts after that, so outputs and scratch may hold anything.
  // A task that can last a good part of a second should ask, and return.
  bool is_interrupted() { return signals_.poll(); }

  // Runs body(worker, task) for every task. Workers take tasks from a counter, since causal rows differ
  // in length. None needs another to have started, so they may equally run one after the other.
  template <class Body>
  void run(int64_t tasks, Body body) {
    const int64_t count = workers(tasks);
    const Clock::time_point started = Clock::now();
    std::atomic<int64_t> next{count}, busy{0};
    auto work = [&](int64_t begin, int64_t end) {
      ++busy;
      for (int64_t worker = begin; worker < end; ++worker)
        for (int64_t task = worker; task < tasks && !is_interrupted();
             task = next.fetch_add(1, std::memory_order_relaxed))
          body(worker, task);
      --busy;
      // In the pool's own barrier, the calling thread would be deaf until the last long task had ended.
      if (signals_.reach_this_thread() && Clock::now() - started > kSignalPeriod)
        while (busy && !is_interrupted()) std::this_thread::sleep_for(std::chrono::microseconds(100));
    };
    if (count <= 1) return work(0, count);
    const auto call = [](int64_t begin, int64_t end, void* context) { (*(decltype(work)*)context)(begin, end); };
    failed_ |= host_.parallel_for(0, count, 1, call, &work) != 0;
  }

 private:
  static constexpr int64_t kMaxScratch = int64_t{1} << 46;

  const Host& host_;
  Signals signals_;
  char* scratch_;  // aligned to 64 bytes
  int64_t capacity_, reserved_ = 0;
  bool failed_ = false, too_large_ = false;
};

}  // namespace ic
