// What the calling process lends to an op: torch's threads, and Python's interpreter, through which Ctrl-C arrives.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ic {

// Mirrored by _Host in backends/native.py. Any of these may be null.
struct Host {
  // torch_parallel_for. Using torch's threads avoids a second pool fighting the first.
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                          void* context);
  void* (*release_gil)();            // PyEval_SaveThread
  void (*acquire_gil)(void* state);  // PyEval_RestoreThread
  int (*check_signals)();            // PyErr_CheckSignals, on the one thread that Python gives signals to
};

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kSignalPeriod{100};

// Releases the GIL for as long as it lives. The calling thread takes it back now and then to run Python's signal
// handlers. If one raises, the op stops, and ctypes finds the exception when the op returns.
class Signals {
 public:
  explicit Signals(const Host& host) : host_(host), state_(host.release_gil ? host.release_gil() : nullptr) {}
  Signals(const Signals&) = delete;
  ~Signals() {
    if (state_) host_.acquire_gil(state_);
  }

  bool reach_this_thread() const { return host_.check_signals && pthread_equal(caller_, pthread_self()); }

  // Whether a handler has raised. Any thread may ask.
  bool poll() {
    if (raised_.load(std::memory_order_relaxed)) return true;
    if (!reach_this_thread() || Clock::now() < next_check_) return false;
    host_.acquire_gil(state_);
    raised_ = host_.check_signals() != 0;
    state_ = host_.release_gil();
    next_check_ = Clock::now() + kSignalPeriod;
    return raised_;
  }

 private:
  const Host& host_;
  void* state_;
  const pthread_t caller_ = pthread_self();
  Clock::time_point next_check_ = Clock::now() + kSignalPeriod;
  std::atomic<bool> raised_{false};
};

}  // namespace ic
