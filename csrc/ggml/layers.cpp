#include "layers.h"

#include <algorithm>
#include <cstdlib>

#include "graph.h"

namespace plug_in {
namespace {

constexpr const char* kUnknown = "its graph is not one that the plug-in knows";
constexpr const char* kElsewhere = "its attention is not on the CPU";
constexpr const char* kOtherCache = "its cache is not f16, bf16 or q8_0";

bool starts_with(const char* text, const char* prefix) { return !std::strncmp(text, prefix, std::strlen(prefix)); }

// Past the nodes that keep every element in its place.
Tensor* origin(Tensor* tensor) {
  while (is(tensor, "RESHAPE") || (is(tensor, "CONT") && !tensor->src[0]->view_src)) tensor = tensor->src[0];
  return tensor;
}

// A later ggml may give a node more sources or parameters, whose meaning is not known here.
bool is_plain(const Tensor* node, int sources, int parameters) {
  return std::none_of(node->src + sources, std::end(node->src), [](Tensor* source) { return source; }) &&
         std::none_of(node->op_params + parameters, std::end(node->op_params), [](int32_t value) { return value; });
}

bool is_f32(const Tensor* tensor) { return tensor->type == kF32 && tensor->nb[0] == 4; }

bool is_readable(const Tensor* keys) {
  if (keys->type == kQ8_0) return keys->nb[0] == 34;
  return is_f32(keys) || ((keys->type == kF16 || keys->type == kBf16) && keys->nb[0] == 2);
}

// Whether a mask is set before the graph runs, so that it can be read while the graph is rewritten.
bool is_input_mask(const Tensor* mask) {
  return mask->op == kNoOp && mask->type == kF16 && mask->nb[0] == 2 && mask->ne[2] == 1;
}

// Not so for a cache on a GPU, nor for the copy of one that the scheduler lends to another back end.
bool is_from_host_cache(const Tensor* keys) {
  while (keys->src[0]) keys = keys->src[0];
  return starts_with(keys->name, "cache_") && (!keys->buffer || ggml.backend_buffer_is_host(keys->buffer));
}

bool is_view_of_cache(const Tensor* keys) { return is_view(keys) ? is_view_of_cache(keys->src[0]) : keys->op == kNoOp; }

// The node's result will not be written, so nothing but its known readers may want it.
bool is_private(const ComputeGraph& graph, const Tensor* node, int readers) {
  return uses_of(graph, node) == readers && !(node->flags & kOutputFlag);
}

bool is_known_indexer(const ComputeGraph& graph, const Layer& layer) {
  using namespace indexer;
  if (!is(layer.top_k, "TOP_K") || !is(layer.scores, "LIGHTNING_INDEXER")) return false;
  Tensor* const* const in = layer.scores->src;
  const int readers = 1 + (layer.mask->src[masking::kScores] == layer.scores);
  return is_plain(layer.scores, kSources, 0) && is_plain(layer.top_k, 1, 0) &&
         is_private(graph, layer.scores, readers) && is_f32(in[kQ]) && is_f32(in[kWeights]) &&
         is_input_mask(in[kMask]);
}

bool is_known_mask(const ComputeGraph& graph, const Layer& layer) {
  using namespace masking;
  Tensor* const* const in = layer.mask->src;
  for (const Tensor* node = layer.attention->src[attention::kMask];;) {
    if (!is_private(graph, node, 1)) return false;
    if (node == layer.mask) break;
    node = is(node, "CONCAT") ? node->src[1] : node->src[0];
  }
  const bool hides_nothing = is(in[kMask], "FILL") && in[kMask]->type == kF16 && in[kMask]->op_params[0] == 0;
  return is_plain(layer.mask, kSources, 0) && layer.mask->ne[2] == 1 && (hides_nothing || is_input_mask(in[kMask])) &&
         (!in[kScores] || in[kScores] == layer.scores) && in[kPicks]->ne[0] == layer.top_k->ne[0] &&
         (!in[kBlocks] || (in[kBlocks]->nb[0] == 4 && in[kBlocks]->ne[1] == layer.scores->ne[0])) &&
         (in[kBlocks] || in[kMask]->ne[0] == layer.scores->ne[0]) && (!in[kExtra] || in[kExtra]->nb[0] == 4);
}

bool is_known_attention(const Tensor* node) {
  using namespace attention;
  Tensor* const* const in = node->src;
  // Its parameters are the scale, ALiBi's bias, a cap on the logits, and two hints.
  const bool has_only_scale = !node->op_params[1] && !node->op_params[2];
  const int64_t queries = in[kQ]->ne[1], streams = in[kQ]->ne[3], caches = in[kRows] ? 1 : streams;
  const int64_t columns = in[kRows] ? in[kRows]->ne[0] : in[kKeys]->ne[1];
  if (in[kRows] && (!ggml.flash_attn_ext_rows || in[kRows]->type != kI32 || in[kRows]->ne[1] != streams)) return false;
  return is_plain(node, kSources, 5) && has_only_scale && is_f32(in[kQ]) && is_f32(node) &&
         in[kKeys]->ne[3] == caches && in[kValues]->ne[3] == caches && in[kKeys]->ne[2] == in[kValues]->ne[2] &&
         in[kMask]->ne[0] == columns && in[kMask]->ne[1] == queries && in[kMask]->ne[2] == 1 &&
         in[kMask]->ne[3] == streams;
}

// Finds the two parts of the keys, which are also the values. They are read where they are, and never joined.
bool split_window(Layer& layer) {
  const Tensor *keys = layer.attention->src[attention::kKeys], *values = layer.attention->src[attention::kValues];
  const Tensor* const joined = keys->src[0];
  const auto is_joined = [&](const Tensor* x) {
    return is(x, "PERMUTE") && x->src[0] == joined && x->ne[0] == joined->ne[0] && x->nb[1] == joined->nb[2];
  };
  if (!is(joined, "CONCAT") || joined->op_params[0] != 2 || joined->ne[1] != 1) return false;
  if (!is_joined(keys) || !is_joined(values)) return false;
  layer.window_keys = joined->src[0], layer.picked_keys = joined->src[1];
  const auto is_cached = [](const Tensor* x) { return is_view_of_cache(x) && is_from_host_cache(x) && is_readable(x); };
  return is_cached(layer.window_keys) && is_cached(layer.picked_keys) && is_input_mask(layer.window_mask) &&
         layer.window_mask->ne[0] == layer.window_keys->ne[2];
}

const char* obstacle_of(const ComputeGraph& graph, Layer& layer) {
  const Tensor *keys = layer.attention->src[attention::kKeys], *values = layer.attention->src[attention::kValues];
  if (!is_from_host_cache(keys)) return kElsewhere;
  if (!ggml.top_k_mask) return kUnknown;  // the answers could not be checked
  if (!is_known_indexer(graph, layer) || !is_known_mask(graph, layer) || !is_known_attention(layer.attention) ||
      layer.attention->src[attention::kRows] || rows_of(layer.top_k) != rows_of(layer.attention->src[attention::kMask]))
    return kUnknown;
  if (!is_readable(keys) || !is_readable(values) || !is_readable(layer.scores->src[indexer::kKeys]))
    return kOtherCache;
  return layer.window_mask && !split_window(layer) ? kUnknown : nullptr;
}

Layer layer_of(Tensor* attention) {
  Layer layer = {};
  layer.attention = attention;
  std::memcpy(&layer.scale, attention->op_params, sizeof layer.scale);
  return layer;
}

const char* dense_obstacle_of(const Tensor* node) {
  using namespace attention;
  const Tensor *const keys = node->src[kKeys], *const values = node->src[kValues], *const mask = node->src[kMask];
  if (!is_from_host_cache(keys)) return kElsewhere;
  if (!is_view_of_cache(keys) || !is_view_of_cache(values) || !is_readable(keys) || !is_readable(values))
    return kOtherCache;
  if (node->op_params[1] || node->op_params[2]) return "its logits have a bias or a cap";
  // An older llama.cpp casts its mask. A row of the cache must hold one cell.
  const bool has_mask = mask && mask->type == kF16 && (is(mask, "CPY") ? mask->src[0] : mask)->op == kNoOp;
  const bool has_rows = values->view_src && values->view_src->nb[1] == values->nb[1];
  return has_mask && has_rows && is_known_attention(node) ? nullptr : kUnknown;
}

// Sliding layers have a mask of their own, which llama.cpp makes after the other.
void add_dense_layers(const ComputeGraph& graph, const std::vector<Tensor*>& attentions, Model& model) {
  for (const Tensor* node : attentions)
    if ((model.obstacle = dense_obstacle_of(node))) return;
  const auto mask_of = [](const Tensor* node) { return node->src[attention::kMask]; };
  const Tensor* mask = mask_of(attentions[0]);
  for (const Tensor* node : attentions) mask = std::min<const Tensor*>(mask, mask_of(node));
  for (Tensor* node : attentions)
    if (mask_of(node) == mask) model.layers.emplace_back(layer_of(node)).has_indexer = true;

  model.is_dense = true;
  const Tensor* const cache = model.layers[0].attention->src[attention::kKeys]->view_src;
  for_each_tensor(graph, [&](const Tensor* node) {
    if (node->view_src == cache && is(node, "SET_ROWS") && node->src[1]->type == kI64) model.written = node->src[1];
  });
}

}  // namespace

Model survey(const ComputeGraph& graph, bool wants_dense) {
  Model model = {};
  std::vector<Tensor*> attentions;
  int64_t depth = 0, largest = 0;
  for_each_tensor(graph, [&](Tensor* tensor) {
    if (tensor->op == kNoOp) {
      model.has_cache |= starts_with(tensor->name, "cache_");
      if (starts_with(tensor->name, "blk.")) {
        depth = std::max<int64_t>(depth, std::atoi(tensor->name + 4) + 1);
        largest = std::max(largest, tensor->ne[0] * tensor->ne[1]);
      }
      model.is_mtp |= starts_with(tensor->name, "blk.") && std::strstr(tensor->name, ".nextn.");
    } else if (tensor->flags & kComputeFlag) {
      model.has_indexer |= is(tensor, "LIGHTNING_INDEXER");
      if (is(tensor, "FLASH_ATTN_EXT")) attentions.push_back(tensor);
    }
  });
  model.has_weights = depth, model.signature = (largest << 12) + depth;
  model.has_flash_attention = !attentions.empty();
  std::sort(attentions.begin(), attentions.end());  // ggml lays out a graph's tensors in the order that it makes them

  for (Tensor* node : attentions) {
    Layer layer = layer_of(node);
    layer.mask = origin(node->src[attention::kMask]);
    if (is(layer.mask, "CONCAT") && layer.mask->op_params[0] == 0)
      layer.window_mask = layer.mask->src[0], layer.mask = layer.mask->src[1];
    if (!is(layer.mask, "TOP_K_MASK")) continue;
    layer.top_k = origin(layer.mask->src[masking::kPicks]);
    layer.scores = layer.top_k->src[0];
    const auto has_same_picks = [&](const Layer& earlier) { return earlier.top_k == layer.top_k; };
    // Picks that come from another device are a copy, which has no source.
    layer.has_indexer = layer.scores && std::none_of(model.layers.begin(), model.layers.end(), has_same_picks);
    layer.obstacle = obstacle_of(graph, layer);
    if (!layer.obstacle && !layer.has_indexer && !has_same_picks(model.layers.back())) layer.obstacle = kUnknown;
    model.layers.push_back(layer);
  }
  if (wants_dense && model.layers.empty() && !model.has_indexer && model.has_cache && !attentions.empty() &&
      !model.is_mtp)
    add_dense_layers(graph, attentions, model);
  return model;
}

}  // namespace plug_in
