// The steps by which a dense model selects, as attention/dense.py does.
#include "arguments.h"
#include "steps.h"

namespace plug_in {
namespace {

constexpr int64_t kScoresPerThread = 2 << 20;  // that are held at a time

// Some neighbouring queries of a tensor that starts [1,T].
indexcache_tensor queries_of(indexcache_tensor tensor, int64_t first, int64_t count) {
  tensor.data = (char*)tensor.data + first * (tensor.shape[2] ? tensor.strides[1] : sizeof(int32_t));
  tensor.shape[1] = count;
  return tensor;
}

}  // namespace

void Steps::order_cells(const Layer& first, const Layer& last, std::vector<int64_t> written) {
  using namespace attention;
  const Tensor *const mask = first.attention->src[kMask], *const rows = first.attention->src[kRows];
  const Tensor* const values = last.attention->src[kValues];
  order_.start(values->view_src, std::move(written));
  streams_ = read_mask(mask);
  if (streams_.empty() && fault_.empty()) fault_ = "the model's mask does more than hide cells";
  is_ordered_.clear();
  for (size_t stream = 0; stream < streams_.size(); ++stream) {
    if (rows)
      for (int32_t& cell : streams_[stream].table) cell = cell < 0 ? cell : row_of<int32_t>(rows, stream)[cell];
    const int64_t first_row = (values->view_offs + stream % values->ne[3] * values->nb[3]) / values->nb[1];
    is_ordered_.push_back(order_.arrange(streams_[stream], first_row, stream * mask->ne[1]));
  }
}

void Steps::select_pooled(Team& team, const Layer& layer, int64_t k) {
  const int64_t queries = layer.attention->src[attention::kQ]->ne[1];
  const auto selects = [&](int64_t stream, int64_t query) {
    return is_ordered_[stream][query] && streams_[stream].ends[query] > k;
  };
  const int64_t rows = streams_.size() * queries;
  int64_t width = 1;
  for (int64_t row = 0; row < rows; ++row) {
    const auto [stream, query] = std::div(row, queries);
    width = std::max<int64_t>(width, selects(stream, query) ? k : streams_[stream].ends[query]);
    if (!is_ordered_[stream][query] && streams_[stream].ends[query] > k)
      settings_.say("warning: some tokens attend to all their keys, since they see later tokens, or since their "
                    "sequence was restored from another context and the order of its cells is unknown");
  }
  cells_.resize(layer.attention->ne[3] * queries, width);
  if (streams_.empty()) std::fill(cells_.values.begin(), cells_.values.end(), -1);

  for (size_t stream = 0; stream < streams_.size(); ++stream) {
    const int64_t most = std::max<int64_t>(team.threads() * kScoresPerThread / streams_[stream].width, 1);
    for (int64_t first = 0, end = 1; first < queries; first = end++) {
      if (!selects(stream, first)) {
        copy_seen(streams_[stream], first, cells_[stream * queries + first], width);
        continue;
      }
      while (end < std::min(first + most, queries) && selects(stream, end)) ++end;
      select_run(team, layer, stream, first, end - first, k);
    }
  }
}

void Steps::select_run(Team& team, const Layer& layer, int64_t stream, int64_t first, int64_t count, int64_t k) {
  const Tensor *const all_q = layer.attention->src[attention::kQ], *const keys = layer.attention->src[attention::kKeys];
  const Sight& sight = streams_[stream];
  const int32_t sinks = std::min<int64_t>(4, k / 8), latest = std::min<int64_t>(64, k / 4);  // as `checked_options`

  const indexcache_tensor q = queries_of(entry(describe(all_q, {3, 1, 2}), stream), first, count);
  indexcache_cache cache = paged(entry(describe(keys, {3, 1, 2}), stream % keys->ne[3]), sight);
  cache.requests = queries_of(cache.requests, first, count);
  const indexcache_range seen = {{}, queries_of(per_query(sight.ends), first, count)};
  scores_.resize(std::max<size_t>(scores_.size(), count * sight.width));
  const indexcache_tensor scores = indexcache_contiguous(scores_.data(), INDEXCACHE_F32, 1, count, sight.width, 0);
  check(indexcache_pooled_scores(on(team), &q, &cache, layer.scale, &seen, &scores));

  std::vector<int32_t> starts(count, sinks), ends(&sight.ends[first], &sight.ends[first] + count);
  for (int32_t& end : ends) end -= latest;
  const indexcache_range between = {per_query(starts), per_query(ends)};
  picks_.resize(count, k - sinks - latest);
  const indexcache_tensor places = indexcache_contiguous(picks_[0], INDEXCACHE_I32, 1, count, picks_.width, 0);
  check(indexcache_topk(on(team), &scores, &between, &places));
  ++settings_.calls[kSelect];
  if (!fault_.empty()) std::fill(picks_.values.begin(), picks_.values.end(), -1);

  // In the order of the positions, the sum does not depend on where the cells lie.
  team.for_each_row(count, [&](int64_t i) {
    const int32_t* const cells = sight.cells(first + i);
    int32_t *const list = cells_[stream * all_q->ne[1] + first + i], *out = std::copy_n(cells, sinks, list);
    for (const int32_t *pick = picks_[i], *end = pick + picks_.width; pick < end && *pick >= 0; ++pick)
      *out++ = cells[*pick];
    std::fill(std::copy_n(cells + ends[i], latest, out), list + cells_.width, -1);
  });
}

}  // namespace plug_in
