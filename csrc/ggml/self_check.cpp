// ggml's structs have changed before with no new version number. So the plug-in first has ggml make tensors and a graph
// through its public functions, reads them back, and compares its own answers on them with ggml's.
#include <cmath>
#include <random>

#include "graph.h"
#include "server.h"

namespace plug_in {
namespace {

// A ggml context in memory of our own, so that a pointer can be tested before it is followed.
class Builder {
 public:
  Builder() : memory_(1 << 15), context_(ggml.init({memory_.size() * sizeof(memory_[0]), memory_.data(), false})) {}
  Builder(const Builder&) = delete;
  ~Builder() { ggml.free(context_); }

  operator void*() const { return context_; }

  bool owns(const void* pointer) const {
    return std::uintptr_t(pointer) - std::uintptr_t(memory_.data()) < memory_.size() * sizeof(memory_[0]);
  }

  // value(column, row) gives each element.
  template <class Value>
  Tensor* tensor(Type type, int64_t columns, int64_t ne1, int64_t ne2, Value value) const {
    Tensor* const made = ggml.set_name(ggml.new_tensor_4d(context_, type, columns, ne1, ne2, 1), "cache_");
    for (int64_t i = 0; i < columns * ne1 * ne2; ++i) {
      const float x = value(i % columns, i / columns);
      if (type == kF32) ((float*)made->data)[i] = x;
      if (type == kF16) ((uint16_t*)made->data)[i] = ggml.fp32_to_fp16(x);
      if (type == kI32) ((int32_t*)made->data)[i] = x;
    }
    return made;
  }

  Tensor* random(Type type, int64_t columns, int64_t ne1, int64_t ne2) {
    return tensor(type, columns, ne1, ne2, [&](int64_t, int64_t) { return random_() % 2001 / 1000.f - 1; });
  }

 private:
  std::vector<std::max_align_t> memory_;
  void* const context_;
  std::minstd_rand random_;
};

constexpr int kCells = 64, kQueries = 3, kHeads = 4, kWidth = 32, kPicks = 6;

Tensor* causal_mask(Builder& in, int64_t columns) {
  return in.tensor(kF16, columns, kQueries, 1, [=](int64_t cell, int64_t query) {
    return cell % 3 && cell < columns - 4 + query ? 0 : -INFINITY;
  });
}

// One layer in each of the three forms in layers.h.
std::vector<Tensor*> sparse_layers(Builder& in) {
  const auto mask_of = [&](int64_t columns) { return causal_mask(in, columns); };
  const auto scores_of = [&](Tensor* mask) {
    Tensor *const q = in.random(kF32, kWidth, 16, kQueries), *const keys = in.random(kF16, kWidth, 1, mask->ne[0]);
    return ggml.lightning_indexer(in, q, keys, in.random(kF32, 16, kQueries, 1), mask);
  };
  const auto picked = [&](Tensor* mask) {
    return ggml.top_k_mask(in, mask, ggml.cont(in, ggml.top_k(in, scores_of(mask), kPicks)), nullptr, nullptr, nullptr);
  };
  const auto attend = [&](Tensor* keys, Tensor* values, Tensor* mask) {
    const auto by_head = [&](Tensor* x) { return ggml.permute(in, x, 0, 2, 1, 3); };
    Tensor* const q = by_head(in.random(kF32, kWidth, kHeads, kQueries));
    Tensor* const out = ggml.flash_attn_ext(in, q, by_head(keys), by_head(values), mask, 0.5f, 0, 0);
    ggml.flash_attn_ext_add_sinks(out, in.random(kF32, kHeads, 1, 1));
    return out;
  };
  const auto cache = [&](int64_t groups, int64_t cells) { return in.random(kF16, kWidth, groups, cells); };

  Tensor* const latent = cache(1, kCells);
  Tensor* const plain = attend(latent, latent, picked(mask_of(kCells)));

  Tensor* const joined = ggml.concat(in, cache(1, 8), latent, 2);
  Tensor* const windowed = attend(joined, joined, ggml.concat(in, mask_of(8), picked(mask_of(kCells)), 0));

  Tensor* const scores = scores_of(mask_of(kCells / 4));
  Tensor* const blocks = in.tensor(kI32, 2, kCells / 4, 1, [](int64_t i, int64_t block) { return 3 * block + i; });
  Tensor* const extra = in.tensor(kI32, 2, kQueries, 1, [](int64_t i, int64_t query) { return kCells - i - query; });
  Tensor* const all = ggml.fill(in, in.random(kF16, kCells, 1, 1), 0);
  Tensor* const mask = ggml.top_k_mask(in, all, ggml.top_k(in, scores, kPicks), scores, blocks, extra);
  Tensor* const grouped = cache(2, kCells);
  return {plain, windowed, attend(grouped, cache(2, kCells), mask)};
}

// Two layers of a dense model, whose k takes every cell. They read the cache through a list of cells, if ggml can.
std::vector<Tensor*> dense_layers(Builder& in) {
  const auto by_head = [&](Tensor* x) { return ggml.permute(in, x, 0, 2, 1, 3); };
  const auto cache = [&] {
    return by_head(ggml.reshape_4d(in, in.random(kF16, 2 * kWidth, kCells, 1), kWidth, 2, kCells, 1));
  };
  Tensor* const mask = causal_mask(in, kCells);
  Tensor* const rows = in.tensor(kI32, kCells, 1, 1, [](int64_t column, int64_t) { return column * 5 % kCells; });
  std::vector<Tensor*> outputs;
  for (const float scale : {0.5f, 0.25f}) {
    Tensor* const q = by_head(in.random(kF32, kWidth, kHeads, kQueries));
    Tensor *const keys = cache(), *const values = cache();
    outputs.push_back(ggml.flash_attn_ext_rows ? ggml.flash_attn_ext_rows(in, q, keys, values, mask, rows, scale, 0, 0)
                                               : ggml.flash_attn_ext(in, q, keys, values, mask, scale, 0, 0));
  }
  ggml.flash_attn_ext_add_sinks(outputs[0], in.random(kF32, kHeads, 1, 1));
  return outputs;
}

// `top_k` is 0 for a sparse model.
std::string compare(void* cpu_backend, std::vector<Tensor*> (*make_layers)(Builder&), int64_t top_k) {
  Builder in;
  const std::vector<Tensor*> outputs = make_layers(in);
  ComputeGraph* const graph = ggml.new_graph(in);
  for (Tensor* out : outputs) ggml.build_forward_expand(graph, out);
  const auto stock = [&] { return ggml.backend_graph_compute_async(cpu_backend, graph); };
  const auto answers = [&] {
    std::vector<float> all;
    for (const Tensor* out : outputs)
      all.insert(all.end(), (float*)out->data, (float*)out->data + kWidth * rows_of(out));
    return all;
  };

  // The plug-in goes first, or it could lean on what ggml had left in the nodes.
  Settings settings;
  settings.is_silent = true, settings.top_k = top_k;
  const int64_t layers = outputs.size();
  if (Server(settings).compute(*graph, stock) != kSuccess || settings.calls[kSelect] != (top_k ? 0 : layers) ||
      settings.calls[kAttention] != layers)
    return "its attention has other nodes";
  const std::vector<float> ours = answers();
  if (stock() != kSuccess) return "it cannot compute a test graph";
  // ggml rounds its queries and its sums to fp16.
  const auto is_close = [](float a, float b) { return std::fabs(a - b) < 0.01f; };
  const bool agrees = std::equal(ours.begin(), ours.end(), answers().begin(), is_close);
  return agrees ? "" : "its attention gives other answers";
}

}  // namespace

std::string check_layouts() {
  using Named = std::pair<Type, const char*>;
  for (const auto& [type, name] : {Named{kF32, "f32"}, {kF16, "f16"}, {kQ8_0, "q8_0"}, {kI32, "i32"}, {kI64, "i64"},
                                   {kBf16, "bf16"}})
    if (std::strcmp(ggml.type_name(type), name)) return "its types have other numbers";

  const Builder in;
  Tensor* const leaf = ggml.set_name(ggml.new_tensor_4d(in, kF16, 2, 3, 5, 7), "leaf");
  Tensor* const view = ggml.permute(in, leaf, 0, 1, 2, 3);
  Tensor* const node = ggml.concat(in, leaf, view, 2);
  ComputeGraph* const graph = ggml.new_graph(in);
  ggml.set_output(node);
  ggml.build_forward_expand(graph, node);
  const bool knows_tensors = leaf->type == kF16 && !leaf->buffer && leaf->ne[3] == 7 && leaf->nb[3] == 60 &&
                             leaf->op == kNoOp && node->op_params[0] == 2 && node->src[1] == view &&
                             node->flags == (kOutputFlag | kComputeFlag) && view->view_src == leaf &&
                             in.owns(leaf->data) && !std::strncmp(leaf->name, "leaf", 5) && is(node, "CONCAT");
  if (!knows_tensors || leaf > view || view > node) return "its tensors have another layout";

  constexpr const char* kOtherGraphs = "its graphs have another layout";
  if (graph->n_nodes != ggml.graph_n_nodes(graph) || graph->nodes != ggml.graph_nodes(graph) ||
      graph->slots > 1 << 16 || !in.owns(graph->use_counts) || !in.owns(graph->used) || !in.owns(graph->keys))
    return kOtherGraphs;
  int tensors = 0;
  for_each_tensor(*graph, [&](const Tensor*) { ++tensors; });
  const bool knows_uses = uses_of(*graph, leaf) == 2 && uses_of(*graph, view) == 1 && uses_of(*graph, node) == 0;
  return tensors == 3 && knows_uses ? "" : kOtherGraphs;
}

std::string check_answers(void* cpu_backend) {
  const std::string fault = ggml.top_k_mask ? compare(cpu_backend, sparse_layers, 0) : "";
  return fault.empty() ? compare(cpu_backend, dense_layers, kCells) : fault;
}

}  // namespace plug_in
