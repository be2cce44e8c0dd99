// Finds a model's sparse layers in its graph, by what they compute. Each is this chain of nodes:
//
//   LIGHTNING_INDEXER -> TOP_K -> TOP_K_MASK -> FLASH_ATTN_EXT
//
// A layer with no indexer starts from an earlier layer's TOP_K. Qwen's indexer picks blocks of cells, and its mask adds
// the unfinished block. DeepSeek-V4 joins a sliding window to the keys and to the mask.
//
// A dense model's layer is a FLASH_ATTN_EXT alone.
#pragma once

#include <vector>

#include "abi.h"

namespace plug_in {

// The sources of each of those nodes, in order.
namespace indexer {
enum { kQ, kKeys, kWeights, kMask, kSources };
}
namespace masking {
enum { kMask, kPicks, kScores, kBlocks, kExtra, kSources };
}
namespace attention {
enum { kQ, kKeys, kValues, kMask, kSinks, kRows, kSources };  // kRows lists the cell of each of the mask's columns
}

struct Layer {
  Tensor *scores, *top_k, *mask, *attention;
  Tensor *window_mask, *window_keys, *picked_keys;  // only if there is a window
  float scale;  // of the logits. While a step runs, its node has the parameters of a custom op.
  bool has_indexer;  // or, in a dense model, true
  const char* obstacle;  // why the layer stays with ggml, or null
};

struct Model {
  std::vector<Layer> layers;  // those with a top-k mask, in order, on any device; or a dense model's
  bool is_dense;
  const char* obstacle;    // why a dense model has no layers here, or null
  const Tensor* written;  // I64: the row of a dense model's cache that each token fills; or null
  bool has_cache, has_weights, has_indexer, has_flash_attention;
  int64_t signature;  // of its weights' sizes, which tells a draft model from its target
  bool is_mtp;  // whether this is the graph of its multi-token-prediction layers
};

Model survey(const ComputeGraph& graph, bool wants_dense);

}  // namespace plug_in
