// Schedules attention over latent rows, which all heads share and which hold their own values.
// A row's valid indices are cut into segments of kSegment, each attended alone and merged in order. One task may do
// all of a row's segments, or many tasks one each: the arithmetic is the same, so a row's bits do not depend on the
// batch or the thread count.
#include "attention_output.h"
#include "ops.h"

namespace ic {
namespace {

constexpr int64_t kMaxBundle = 64;  // heads in a task: one panel of the widest tile
constexpr int64_t kMaxTile = 32;    // queries of few heads in a task

// Some heads of one query.
struct Bundle {
  int64_t batch, query, first_head, heads;
};

class Attention {
 public:
  Attention(Runtime& runtime, const AttentionCall& call)
      : runtime_(runtime),
        call_(call),
        engine_(engine_for(runtime.kernels, call.q, call.kv)),
        q_{engine_, call.q, 3, call.q.size[3]},
        kv_{engine_, call.kv.rows, 2, call.kv.size},
        rows_(call.q.size[0] * call.q.size[1]),
        heads_(call.q.size[2]),
        v_dim_(call.out.size[3]),
        value_stride_(round_up(v_dim_, kMaxLanes)),
        has_few_heads_(heads_ <= engine_.few_heads && call.kv.size % (2 * kMaxLanes) == 0),
        segments_(ceil_div(call.indices.size[2], kSegment)),
        bundle_heads_(choose_bundle()),
        bundles_(rows_ * ceil_div(heads_, bundle_heads_)),
        // Whole bundles are cheaper. They are split only where that would leave threads idle.
        split_(segments_ > 1 && bundles_ < 2 * runtime.threads && bundles_ % runtime.threads != 0),
        // Few heads wait for memory at the start of each run, so those are as long as the threads allow.
        run_segments_(has_few_heads_ ? std::max<int64_t>(1, bundles_ * segments_ / runtime.threads) : 1),
        runs_(ceil_div(segments_, run_segments_)),
        workers_(runtime.workers(split_ ? bundles_ * runs_ : bundles_)),
        tile_(choose_tile()),
        panels_(runtime.reserve<char>(workers_ * tile_, bundle_heads_ * q_.words * 4)),
        staged_(runtime.reserve<char>(workers_,
                                      std::max(q_.scratch_bytes(bundle_heads_), kv_.scratch_bytes(kSegment)))),
        scratch_(runtime.reserve<float>(workers_, kSegment * (bundle_heads_ + kValueTile))),
        selected_(runtime.reserve<Key>(workers_ * tile_, call.indices.size[2])),
        partials_(runtime.reserve<float>(split_ ? bundles_ * segments_ : workers_ * (tile_ + 1),
                                         2 * bundle_heads_ + std::min(heads_, bundle_heads_) * value_stride_)),
        counts_(runtime.reserve<int64_t>(split_ ? bundles_ : 0, 1)),
        loaded_(runtime.reserve<Loaded>(workers_ * tile_, 1)) {}

  void run() const {
    for (int64_t slot = 0; slot < workers_ * tile_; ++slot) *loaded_[slot] = {-1, 0};
    split_ ? run_segments() : run_bundles();
  }

 private:
  // The bundle whose query and selected rows a slot holds. A worker has a slot for each bundle of a tile.
  struct Loaded {
    int64_t bundle, count;
  };

  // Narrower bundles repeat the packing of the values, so they are a last resort for filling the threads.
  int64_t choose_bundle() const {
    int64_t heads = kMaxBundle;
    while (heads > kMaxLanes && rows_ * ceil_div(heads_, heads) * segments_ < runtime_.threads) heads /= 2;
    return std::min(heads, round_up(heads_, kMaxLanes));
  }

  // Few heads wait mostly for their rows. So a tile of queries takes its segments in turn: with ascending indices,
  // those lie in the same part of the keys, whose pages and rows one query leaves in cache for the next.
  int64_t choose_tile() const {
    if (!has_few_heads_ || split_) return 1;
    const int64_t most = std::clamp<int64_t>((1 << 16) / call_.indices.size[2], 1, kMaxTile);
    return ceil_div(bundles_, round_up(ceil_div(bundles_, most), runtime_.threads));
  }

  void run_bundles() const {
    runtime_.run(ceil_div(bundles_, tile_), [&](int64_t worker, int64_t task) {
      const int64_t first = task * tile_, members = std::min(tile_, bundles_ - first), slots = worker * tile_;
      const Partial part = partial(workers_ * tile_ + worker);
      for (int64_t i = 0; i < members; ++i) load(worker, slots + i, first + i);
      for (int64_t segment = 0; segment < segments_; ++segment)
        for (int64_t i = 0; i < members; ++i) {
          if (segment * kSegment >= loaded_[slots + i]->count) continue;
          const Ahead next = i + 1 < members ? rows_of(slots + i + 1, segment) : rows_of(slots, segment + 1);
          attend(worker, slots + i, segment, next, segment ? part : partial(slots + i));
          if (segment) runtime_.kernels.merge(partial(slots + i), part, bundle(first + i).heads, v_dim_);
        }
      for (int64_t i = 0; i < members; ++i)
        finish(bundle(first + i), loaded_[slots + i]->count > 0, partial(slots + i));
    });
  }

  void run_segments() const {
    runtime_.run(bundles_ * runs_, [&](int64_t worker, int64_t task) {
      const int64_t index = task / runs_, first = task % runs_ * run_segments_;
      const int64_t count = load(worker, worker, index);
      if (first == 0) *counts_[index] = count;
      for (int64_t segment = first; segment < first + run_segments_ && segment * kSegment < count; ++segment)
        attend(worker, worker, segment, rows_of(worker, segment + 1), partial(index * segments_ + segment));
    });
    const int64_t slices = bundle_heads_ / kMaxLanes;
    runtime_.run(bundles_ * slices, [&](int64_t, int64_t task) {
      const int64_t index = task / slices, skip = task % slices * kMaxLanes;
      Bundle slice = bundle(index);
      slice.first_head += skip;
      slice.heads = std::min(kMaxLanes, slice.heads - skip);
      if (slice.heads <= 0) return;
      const int64_t count = *counts_[index];
      const Partial total = partial(index * segments_, skip);
      for (int64_t segment = 1; segment * kSegment < count; ++segment)
        runtime_.kernels.merge(total, partial(index * segments_ + segment, skip), slice.heads, v_dim_);
      finish(slice, count > 0, total);
    });
  }

  Bundle bundle(int64_t index) const {
    const int64_t per_row = bundles_ / rows_, row = index / per_row, first = index % per_row * bundle_heads_;
    return {row / call_.q.size[1], row % call_.q.size[1], first, std::min(bundle_heads_, heads_ - first)};
  }

  Partial partial(int64_t slot, int64_t first_head = 0) const {
    float* data = partials_[slot];
    return {data + first_head, data + bundle_heads_ + first_head, data + 2 * bundle_heads_ + first_head * value_stride_,
            value_stride_};
  }

  // Lists the selected rows that exist, and returns how many.
  int64_t list_rows(Bundle bundle, Key* out) const {
    const Keys kv = call_.kv;
    const int64_t request = kv.request(bundle.batch, bundle.query), listed = call_.indices.size[2];
    if (request < 0) return 0;
    const bool is_wide = call_.indices.dtype == Dtype::i64, is_one_page = !kv.table.data && !kv.scale_bytes;
    const char* index = call_.indices.at(bundle.batch, bundle.query);
    const char* const first_row = is_one_page ? kv.rows.at(request) : nullptr;
    const std::uint64_t length = kv.count();
    const int64_t index_step = call_.indices.step(2), row_step = kv.rows.step(1);
    int64_t count = 0;
    for (int64_t i = 0; i < listed; ++i, index += index_step) {
      const std::uint64_t position = is_wide ? *(const int64_t*)index : *(const int32_t*)index;
      if (position >= length) continue;
      const char* row = is_one_page ? first_row + int64_t(position) * row_step : nullptr;
      out[count] = is_one_page ? Key{row, row} : kv.find(request, position, 0);
      count += out[count].data != nullptr;
    }
    return count;
  }

  // Packs a bundle's query and lists its rows, unless the slot has them. Returns the number of rows.
  int64_t load(int64_t worker, int64_t slot, int64_t index) const {
    Loaded& loaded = *loaded_[slot];
    if (loaded.bundle != index) {
      const Bundle b = bundle(index);
      const char* heads = q_.read(call_.q.at(b.batch, b.query, b.first_head), b.heads, staged_[worker]);
      if (!has_few_heads_) engine_.pack(heads, q_.stride, {panels_[slot], b.heads, q_.words});
      for (int64_t h = 0; has_few_heads_ && h < b.heads; ++h)
        std::copy_n(heads + h * q_.stride, q_.words * 4, panels_[slot] + h * q_.words * 4);
      loaded = {index, list_rows(b, selected_[slot])};
    }
    return loaded.count;
  }

  // None past the last segment.
  Ahead rows_of(int64_t slot, int64_t segment) const {
    const int64_t count = loaded_[slot]->count, first = std::min(segment * kSegment, count);
    return {selected_[slot] + first, selected_[slot] + std::min(first + kSegment, count), call_.kv.bytes()};
  }

  void attend(int64_t worker, int64_t slot, int64_t segment, Ahead next, Partial out) const {
    const auto [keys, end, bytes] = rows_of(slot, segment);
    const int64_t count = end - keys;
    const float scale = call_.scale;
    if (has_few_heads_) {
      const FewHeads task = {(const float*)panels_[slot], heads_, scale, call_.kv.coding(), keys, count, next};
      return engine_.attend_few_heads(task, (float*)staged_[worker], out);
    }
    const char* rows[kSegment];
    for (int64_t i = 0; i < count; ++i) {
      rows[i] = kv_.in_place ? keys[i].data : staged_[worker] + kv_.scratch_bytes(i);
      if (kv_.in_place) continue;
      const Key later = keys[std::min(i + 8, count - 1)];
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(later.data + at);
      __builtin_prefetch(later.scales);
      engine_.decode(call_.kv.coding(), keys[i], (char*)rows[i]);
    }
    engine_.attend({panels_[slot], bundle(loaded_[slot]->bundle).heads, q_.words}, rows, count, v_dim_, scale,
                   scratch_[worker], out);
  }

  void finish(Bundle bundle, bool has_keys, Partial total) const {
    for (int64_t h = 0; h < bundle.heads; ++h)
      write_head(runtime_.kernels, call_, bundle.batch, bundle.query, bundle.first_head + h,
                 {total.max[h], total.sum[h]}, has_keys ? total.values + h * total.stride : nullptr);
  }

  Runtime& runtime_;
  const AttentionCall& call_;
  const Engine& engine_;
  const Operands q_, kv_;
  const int64_t rows_, heads_, v_dim_, value_stride_;
  const bool has_few_heads_;
  const int64_t segments_, bundle_heads_, bundles_;
  const bool split_;
  const int64_t run_segments_, runs_;  // if split: the segments in a task, and the tasks of a bundle
  const int64_t workers_, tile_;
  const Slots<char> panels_, staged_;
  const Slots<float> scratch_;
  const Slots<Key> selected_;
  const Slots<float> partials_;
  const Slots<int64_t> counts_;  // of each split bundle's rows
  const Slots<Loaded> loaded_;
};

}  // namespace

void sparse_attention(Runtime& runtime, const AttentionCall& call) {
  if (call.v.data || call.kv.groups() > 1) return grouped_attention(runtime, call);
  const Attention attention(runtime, call);
  if (runtime.fits()) attention.run();
}

}  // namespace ic
