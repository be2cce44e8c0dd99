#include "steps.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "arguments.h"

namespace plug_in {

Steps::Steps(Settings& settings) : settings_(settings), kernels_(indexcache_create(), indexcache_destroy) {
  std::string name;
  for (const char* at = std::getenv("INDEXCACHE_CPU_ISA"); at && *at; ++at)
    if (!std::isspace((unsigned char)*at)) name += *at == '-' ? '_' : std::tolower((unsigned char)*at);
  if (!name.empty() && indexcache_set_instruction_set(kernels_.get(), name.c_str()))
    settings.say(std::string("warning: INDEXCACHE_CPU_ISA is ignored: ") + indexcache_error(kernels_.get()));
}

indexcache_context* Steps::on(Team& team) {
  check(indexcache_set_threads(kernels_.get(), team.threads(), Team::parallel_for, &team));
  return kernels_.get();
}

void Steps::check(indexcache_status status) {
  if (status != INDEXCACHE_OK && fault_.empty()) fault_ = indexcache_error(kernels_.get());
}

void Steps::select(Team& team, const Layer& layer, const std::vector<Sight>& streams, int64_t k) {
  using namespace indexer;
  Tensor* const* const in = layer.scores->src;
  const int64_t queries = layer.scores->ne[1];
  picks_.resize(rows_of(layer.scores), k);
  for (int64_t stream = 0; stream < layer.scores->ne[3]; ++stream) {
    const Sight& sight = streams[stream % streams.size()];
    const auto picks_of = [&](int64_t query) { return picks_[stream * queries + query]; };
    if (sight.width <= k) {
      team.for_each_row(queries, [&](int64_t query) { copy_seen(sight, query, picks_of(query), k); });
      continue;
    }
    const indexcache_tensor q = entry(describe(in[kQ], {3, 2, 1}), stream);
    const indexcache_tensor weights = entry(describe(in[kWeights], {3, 1}), stream);
    const indexcache_cache cache = paged(entry(describe(in[kKeys], {3, 2, 1}), stream), sight);
    const indexcache_range seen = {{}, per_query(sight.ends)};
    const indexcache_tensor places = indexcache_contiguous(picks_of(0), INDEXCACHE_I32, 1, queries, k, 0);
    check(indexcache_select(on(team), &q, &cache, &weights, &seen, &places));
    ++settings_.calls[kSelect];
    if (!fault_.empty()) return std::fill(picks_.values.begin(), picks_.values.end(), -1);
    team.for_each_row(queries, [&](int64_t query) {
      for (int32_t *pick = picks_of(query), *end = pick + k; pick < end && *pick >= 0; ++pick)
        *pick = sight.cells(query)[*pick];
    });
  }
}

// ggml's top-k always has k different columns. Where a query sees fewer, the rest are hidden ones.
void Steps::write_picks(Team& team, const Layer& layer) {
  const int64_t k = layer.top_k->ne[0];
  team.for_each_row(picks_.rows, [&](int64_t row) {
    int32_t* const out = row_of<int32_t>(layer.top_k, row);
    int32_t* next = std::copy(picks_[row], std::find(picks_[row], picks_[row] + std::min(k, picks_.width), -1), out);
    std::vector<bool> is_picked(k);
    for (const int32_t* pick = out; pick < next; ++pick)
      if (*pick < k) is_picked[*pick] = true;
    for (int32_t column = 0; next < out + k; ++column)
      if (!is_picked[column]) *next++ = column;
  });
}

void Steps::list_cells(Team& team, const Layer& layer) {
  using namespace masking;
  const Tensor *mask = layer.mask->src[kMask], *blocks = layer.mask->src[kBlocks], *extra = layer.mask->src[kExtra];
  const int64_t queries = layer.mask->ne[1], block = blocks ? blocks->ne[0] : 1, extras = extra ? extra->ne[0] : 0;
  cells_.resize(picks_.rows, picks_.width * block + extras);
  team.for_each_row(cells_.rows, [&](int64_t row) {
    const int64_t mask_row = row / queries % mask->ne[3] * mask->ne[1] + row % queries % mask->ne[1];
    const uint16_t* const hidden = row_of<uint16_t>(mask, mask_row);
    int32_t *const first = cells_[row], *last = first;
    const auto keep = [&](const int32_t* cells, int64_t count) {
      last = std::copy_if(cells, cells + count, last,
                          [&](int32_t cell) { return cell >= 0 && cell < mask->ne[0] && !hidden[cell]; });
    };
    for (const int32_t *pick = picks_[row], *end = pick + picks_.width; pick < end && *pick >= 0; ++pick)
      keep(blocks ? row_of<int32_t>(blocks, *pick) : pick, block);
    if (extra) keep(row_of<int32_t>(extra, row), extras);
    // As in a mask, a cell counts once. In the order of the cells, the sum does not depend on the batch.
    if (!std::is_sorted(first, last)) std::sort(first, last);
    std::fill(std::unique(first, last), first + cells_.width, -1);
  });
}

void Steps::attend(Team& team, const Layer& layer, const std::vector<Sight>* window) {
  using namespace attention;
  Tensor* const* const in = layer.attention->src;
  indexcache_attention call = {};
  call.q = describe(in[kQ], {3, 1, 2});
  call.indices = indexcache_contiguous(cells_[0], INDEXCACHE_I32, in[kQ]->ne[3], in[kQ]->ne[1], cells_.width, 0);
  call.scale = layer.scale;
  call.out = describe(layer.attention, {3, 2, 1});
  ++settings_.calls[kAttention];
  if (window) return attend_with_window(team, layer, *window, call);

  const Tensor *keys = in[kKeys], *values = in[kValues];
  const auto by_stream = [&](const Tensor* rows) {
    indexcache_tensor described = describe(rows, {3, 1, 2});
    if (rows->ne[3] == 1) described.shape[0] = in[kQ]->ne[3], described.strides[0] = 0;  // all share one cache
    return described;
  };
  call.cache.keys = by_stream(keys);
  const bool is_latent = values->data == keys->data && std::equal(keys->nb, keys->nb + 4, values->nb);
  if (!is_latent) call.values = by_stream(values);
  if (in[kSinks]) call.sinks = describe(in[kSinks], {});
  check(indexcache_sparse_attention(on(team), &call));
}

// The two parts are attended to apart, and then weighed by their shares of the softmax.
void Steps::attend_with_window(Team& team, const Layer& layer, const std::vector<Sight>& window,
                               indexcache_attention call) {
  const auto [streams, queries, heads, width] = call.out.shape;
  const auto attend_to = [&](const Tensor* keys, std::vector<float>& lse) {
    lse.resize(cells_.rows * call.out.shape[2]);
    call.cache.keys = describe(keys, {3, 2, 1});
    call.lse = indexcache_contiguous(lse.data(), INDEXCACHE_F32, call.q.shape[0], call.q.shape[1], call.q.shape[2], 0);
    check(indexcache_sparse_attention(on(team), &call));
  };
  attend_to(layer.picked_keys, picked_lse_);

  const auto is_narrower = [](const Sight& a, const Sight& b) { return a.width < b.width; };
  cells_.resize(cells_.rows, std::max_element(window.begin(), window.end(), is_narrower)->width);
  team.for_each_row(cells_.rows, [&, queries = queries](int64_t row) {
    copy_seen(window[row / queries], row % queries, cells_[row], cells_.width);
    std::sort(cells_[row], std::find(cells_[row], cells_[row] + cells_.width, -1));
  });
  window_out_.resize(cells_.rows * heads * width);
  call.indices = indexcache_contiguous(cells_[0], INDEXCACHE_I32, streams, queries, cells_.width, 0);
  call.out = indexcache_contiguous(window_out_.data(), INDEXCACHE_F32, streams, queries, heads, width);
  attend_to(layer.window_keys, window_lse_);

  const Tensor* const sinks = layer.attention->src[attention::kSinks];
  team.for_each_row(cells_.rows * heads, [&, heads = heads, width = width](int64_t i) {
    constexpr float kNone = -std::numeric_limits<float>::infinity();
    const float sink = sinks ? ((const float*)sinks->data)[i % heads] : kNone;
    const float peak = std::max({picked_lse_[i], window_lse_[i], sink});
    if (peak == kNone) return;
    const float picked = std::exp(picked_lse_[i] - peak), recent = std::exp(window_lse_[i] - peak);
    const float factor = 1 / (picked + recent + std::exp(sink - peak));
    float* const out = (float*)layer.attention->data + i * width;
    for (int64_t j = 0; j < width; ++j) out[j] = (picked * out[j] + recent * window_out_[i * width + j]) * factor;
  });
}

}  // namespace plug_in
