// What the user asked for, and what the plug-in has done and said about it. Several contexts may share one.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>

#include "layers.h"

namespace plug_in {

// Mirrored by _KERNELS in engines/llama_cpp.py.
enum Kernel { kSelect, kAttention, kKernels };

class Settings {
 public:
  std::string pattern;          // a letter for each sparse layer, or none
  int64_t freq = 0, top_k = 0;  // 0 for the model's own
  bool owns_process = false;    // whether a refusal ends the program, which may not look at a graph's status
  bool is_silent = false;
  std::atomic<bool> is_removed{false};
  std::atomic<int64_t> calls[kKernels] = {};

  // Reads INDEXCACHE_LLAMA_PATTERN, _FREQ and _TOP_K.
  void read_environment();

  // Only then is a dense model served.
  bool is_asked() const { return !pattern.empty() || freq || top_k; }

  // Writes a line to standard error, unless it has already.
  void say(const std::string& line);

  // Says why a graph is not computed.
  Status refuse(const std::string& reason);

  // How a model is run. It has no letters if it is refused, and a dense one with no top-k stays stock.
  struct Choice {
    std::string letters;
    int64_t top_k;
  };

  // For a model with sparse layers. Says what is served, or refuses.
  Choice choose(const Model& model);

  // For any other graph. Says why a language model's is not served.
  void decline(const Model& model);

 private:
  std::string misfit(const Model& model, const std::string& letters) const;
  void announce(const Model& model, const Choice& choice);

  std::mutex mutex_;
  std::set<std::string> said_;
  // The signature of the first model that has run, served or not. Another is its draft model.
  std::atomic<int64_t> first_{0};
};

}  // namespace plug_in
