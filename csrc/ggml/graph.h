// The slice of a graph that the CPU is about to compute, and the changes that the plug-in makes to it for that call.
#pragma once

#include <algorithm>
#include <climits>
#include <functional>
#include <unordered_map>

#include "abi.h"
#include "team.h"

namespace plug_in {

// Every tensor of the whole graph, whichever back end computes it, in no order.
template <class Visit>
void for_each_tensor(const ComputeGraph& graph, Visit visit) {
  for (size_t word = 0; word < (graph.slots + 31) / 32; ++word)
    for (uint32_t bits = graph.used[word]; bits; bits &= bits - 1) visit(graph.keys[32 * word + __builtin_ctz(bits)]);
}

// How often the whole graph reads a tensor. The search starts where ggml's hash does, but does not rely on that.
inline int uses_of(const ComputeGraph& graph, const Tensor* tensor) {
  for (size_t i = 0; i < graph.slots; ++i) {
    const size_t slot = ((std::uintptr_t(tensor) >> 4) + i) % graph.slots;
    if ((graph.used[slot / 32] >> slot % 32 & 1) && graph.keys[slot] == tensor) return graph.use_counts[slot];
  }
  return INT_MAX;
}

// What runs in place of a node. ggml's allocator reuses memory, so a step may read only that node's own sources, and
// caches and weights.
using Step = std::function<void(Team&)>;

class Rewrite {
 public:
  explicit Rewrite(ComputeGraph& graph) : graph_(graph) {
    for (int i = 0; i < graph.n_nodes; ++i) places_[graph.nodes[i]] = i;
  }

  bool holds(const Tensor* node) const { return places_.count(node); }
  int place(const Tensor* node) const { return places_.at(node); }

  void replace(Tensor* node, Step step) { edits_[node].step = std::move(step); }
  void skip(Tensor* node) { replace(node, nullptr); }

  // Says that one reader no longer needs a tensor. Once none does it is not computed, and releases its own sources.
  void release(Tensor* tensor) {
    if (!tensor || ++releases_[tensor] < uses_of(graph_, tensor) || !holds(tensor)) return;
    const bool writes_elsewhere = tensor->view_src && !is_view(tensor);
    if (writes_elsewhere || (tensor->flags & kOutputFlag)) return;
    const bool was_replaced = edits_.count(tensor);
    skip(tensor);
    if (!was_replaced) std::for_each(std::begin(tensor->src), std::end(tensor->src), [&](Tensor* x) { release(x); });
  }

  // Calls `compute` with the changes in place, and then undoes them, since llama.cpp uses a graph again.
  template <class Compute>
  Status apply(Compute compute) {
    const Tensor custom = custom_node();
    for (auto& [node, edit] : edits_) {
      edit.original = *node;
      set_op(*node, custom);
      if (!edit.step) node->op = kNoOp;
    }
    const Status status = compute();
    for (auto& [node, edit] : edits_) set_op(*node, edit.original);
    return status;
  }

 private:
  struct Edit {
    Step step;  // or none, to skip the node
    Team team;
    Tensor original;
  };

  static void set_op(Tensor& node, const Tensor& from) {
    node.op = from.op;
    std::memcpy(node.op_params, from.op_params, sizeof node.op_params);
  }

  // ggml itself fills in the parameters, so their layout is never needed.
  Tensor custom_node() {
    const CustomOp run = [](Tensor* node, int thread, int threads, void* self) {
      Edit& edit = ((Rewrite*)self)->edits_.find(node)->second;
      edit.team.join(thread, threads, edit.step);
    };
    alignas(64) char memory[4096];
    void* const context = ggml.init({sizeof memory, memory, true});
    const Tensor node = *ggml.custom_4d(context, kF32, 1, 1, 1, 1, nullptr, 0, run, kAllThreads, this);
    ggml.free(context);
    return node;
  }

  ComputeGraph& graph_;
  std::unordered_map<const Tensor*, int> places_, releases_;
  std::unordered_map<Tensor*, Edit> edits_;
};

}  // namespace plug_in
