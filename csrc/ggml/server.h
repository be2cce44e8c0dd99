// Serves the graphs of one CPU back end, and so of one llama.cpp context.
#pragma once

#include <functional>

#include "steps.h"

namespace plug_in {

// Whose picks `Steps` holds. The scheduler may cut a graph into slices, so they outlast a call.
struct Held {
  int64_t source = -1;   // the Full layer, counted among the sparse ones
  int64_t reached = -1;  // the last layer that used them. It or an earlier one comes again only in the next batch.
};

class Server {
 public:
  explicit Server(Settings& settings) : settings_(settings), steps_(settings) {}

  // `stock` has ggml compute the graph as it then stands.
  Status compute(ComputeGraph& graph, const std::function<Status()>& stock);

 private:
  Settings& settings_;
  Steps steps_;
  Held held_;
  bool has_seen_model_ = false;
};

}  // namespace plug_in
