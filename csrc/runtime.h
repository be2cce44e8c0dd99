// Threads and scratch memory. The caller lends both: this library starts no thread and allocates nothing.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels.h"

namespace ic {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The signature of torch_parallel_for. Using torch's threads avoids a second pool fighting the first.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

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

  Runtime(const Kernels& kernels, int64_t threads, ParallelFor parallel_for, char* scratch, int64_t capacity)
      : kernels(kernels),
        threads(parallel_for ? threads : 1),
        parallel_for_(parallel_for),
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

  // Runs body(worker, task) for every task. Workers take tasks from a counter, since causal rows differ
  // in length. None waits for another, so they may equally run one after the other.
  template <class Body>
  void run(int64_t tasks, Body body) {
    const int64_t count = workers(tasks);
    std::atomic<int64_t> next{count};
    auto work = [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker)
        for (int64_t task = worker; task < tasks; task = next.fetch_add(1, std::memory_order_relaxed))
          body(worker, task);
    };
    if (count <= 1) return work(0, count);
    const auto call = [](int64_t begin, int64_t end, void* context) { (*(decltype(work)*)context)(begin, end); };
    failed_ |= parallel_for_(0, count, 1, call, &work) != 0;
  }

 private:
  static constexpr int64_t kMaxScratch = int64_t{1} << 46;

  ParallelFor parallel_for_;
  char* scratch_;  // aligned to 64 bytes
  int64_t capacity_, reserved_ = 0;
  bool failed_ = false, too_large_ = false;
};

}  // namespace ic
