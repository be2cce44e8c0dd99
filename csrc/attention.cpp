// Schedules sparse attention. A row's valid indices are cut into segments of kSegment, each attended alone
// and merged in order. One task may do all of a row's segments, or many tasks one each: the arithmetic
// is the same, so a row's bits do not depend on the batch or the thread count.
#include <cmath>
#include <limits>

#include "ops.h"

namespace ic {
namespace {

constexpr int64_t kMaxGroup = 64;  // heads in a task: one panel of the widest tile

// Some heads of one query.
struct Group {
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
        segments_(ceil_div(call.indices.size[2], kSegment)),
        group_heads_(choose_group()),
        groups_(rows_ * ceil_div(heads_, group_heads_)),
        // Whole groups are cheaper. They are split only where that would leave threads idle.
        split_(segments_ > 1 && groups_ < 2 * runtime.threads && groups_ % runtime.threads != 0),
        workers_(runtime.workers(split_ ? groups_ * segments_ : groups_)),
        panels_(runtime.reserve<char>(workers_, group_heads_ * q_.words * 4)),
        staged_(runtime.reserve<char>(workers_, std::max(q_.scratch_bytes(group_heads_), kv_.scratch_bytes(kSegment)))),
        scratch_(runtime.reserve<float>(workers_, kSegment * (group_heads_ + kValueTile))),
        selected_(runtime.reserve<Key>(workers_, call.indices.size[2])),
        partials_(runtime.reserve<float>(split_ ? groups_ * segments_ : 2 * workers_,
                                         group_heads_ * (2 + value_stride_))),
        loaded_(runtime.reserve<Loaded>(workers_, 1)) {}

  void run() const {
    for (int64_t worker = 0; worker < workers_; ++worker) *loaded_[worker] = {-1, 0};
    split_ ? run_segments() : run_groups();
  }

 private:
  // The group whose query and selected rows a worker holds.
  struct Loaded {
    int64_t group, count;
  };

  // Narrower groups repeat the packing of the values, so they are a last resort for filling the threads.
  int64_t choose_group() const {
    int64_t heads = kMaxGroup;
    while (heads > kMaxLanes && rows_ * ceil_div(heads_, heads) * segments_ < runtime_.threads) heads /= 2;
    return std::min(heads, round_up(heads_, kMaxLanes));
  }

  void run_groups() const {
    runtime_.run(groups_, [&](int64_t worker, int64_t index) {
      const Partial total = partial(2 * worker), part = partial(2 * worker + 1);
      const int64_t count = load(worker, index);
      for (int64_t segment = 0; segment * kSegment < count; ++segment) {
        attend(worker, segment, segment ? part : total);
        if (segment) runtime_.kernels.merge(total, part, group(index).heads, v_dim_);
      }
      finish(group(index), count > 0, total);
    });
  }

  void run_segments() const {
    runtime_.run(groups_ * segments_, [&](int64_t worker, int64_t task) {
      if (task % segments_ * kSegment < load(worker, task / segments_)) attend(worker, task % segments_, partial(task));
    });
    const int64_t slices = group_heads_ / kMaxLanes;
    runtime_.run(groups_ * slices, [&](int64_t, int64_t task) {
      const int64_t index = task / slices, skip = task % slices * kMaxLanes;
      Group slice = group(index);
      slice.first_head += skip;
      slice.heads = std::min(kMaxLanes, slice.heads - skip);
      if (slice.heads <= 0) return;
      int64_t count = 0;
      for_each_selected(slice, [&](Key) { ++count; });
      const Partial total = partial(index * segments_, skip);
      for (int64_t segment = 1; segment * kSegment < count; ++segment)
        runtime_.kernels.merge(total, partial(index * segments_ + segment, skip), slice.heads, v_dim_);
      finish(slice, count > 0, total);
    });
  }

  Group group(int64_t index) const {
    const int64_t per_row = groups_ / rows_, row = index / per_row, first = index % per_row * group_heads_;
    return {row / call_.q.size[1], row % call_.q.size[1], first, std::min(group_heads_, heads_ - first)};
  }

  Partial partial(int64_t slot, int64_t first_head = 0) const {
    float* data = partials_[slot];
    return {data + first_head, data + group_heads_ + first_head, data + 2 * group_heads_ + first_head * value_stride_,
            value_stride_};
  }

  template <class Visit>
  void for_each_selected(Group group, Visit visit) const {
    const Tensor indices = call_.indices;
    const Keys kv = call_.kv;
    const int64_t keys = kv.count(), request = kv.request(group.batch, group.query);
    for (int64_t i = 0; request >= 0 && i < indices.size[2]; ++i) {
      const int64_t position = indices.integer(group.batch, group.query, i);
      Key key = {};
      if (position >= 0 && position < keys) kv.locate(request, {position, position + 1}, &key);
      if (key.data) visit(key);
    }
  }

  // Packs a group's query and lists its rows, unless the worker has them. Returns the number of rows.
  int64_t load(int64_t worker, int64_t index) const {
    Loaded& loaded = *loaded_[worker];
    if (loaded.group != index) {
      const Group g = group(index);
      Key* end = selected_[worker];
      for_each_selected(g, [&](Key key) { *end++ = key; });
      engine_.pack(q_.read(call_.q.at(g.batch, g.query, g.first_head), g.heads, staged_[worker]), q_.stride,
                   {panels_[worker], g.heads, q_.words});
      loaded = {index, end - selected_[worker]};
    }
    return loaded.count;
  }

  void attend(int64_t worker, int64_t segment, Partial out) const {
    const Loaded loaded = *loaded_[worker];
    const int64_t count = std::min(kSegment, loaded.count - segment * kSegment);
    const char* rows[kSegment];
    const Key* keys = selected_[worker] + segment * kSegment;
    const int64_t bytes = call_.kv.bytes();
    for (int64_t i = 0; i < count; ++i) {
      rows[i] = kv_.in_place ? keys[i].data : staged_[worker] + kv_.scratch_bytes(i);
      if (kv_.in_place) continue;
      const Key later = keys[std::min(i + 8, count - 1)];
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(later.data + at);
      __builtin_prefetch(later.scales);
      engine_.decode(call_.kv.coding(), keys[i], (char*)rows[i]);
    }
    engine_.attend({panels_[worker], group(loaded.group).heads, q_.words}, rows, count, v_dim_, float(call_.scale),
                   scratch_[worker], out);
  }

  void finish(Group group, bool has_keys, Partial total) const {
    for (int64_t h = 0; h < group.heads; ++h) {
      const int64_t head = group.first_head + h;
      char* out = call_.out.at(group.batch, group.query, head);
      float& lse = *(float*)call_.lse.at(group.batch, group.query, head);
      if (!has_keys) {
        std::fill_n(out, v_dim_ * byte_size(call_.out.dtype), 0);
        lse = -std::numeric_limits<float>::infinity();
        continue;
      }
      const float sink = call_.sink.data ? std::exp(*(const float*)call_.sink.at(head) - total.max[h]) : 0.f;
      const float factor = total.sum[h] == 0 ? 0 : 1 / (total.sum[h] + sink);
      runtime_.kernels.store_scaled(total.values + h * total.stride, v_dim_, factor, call_.out.dtype, out);
      lse = total.max[h] + std::log(total.sum[h]);
    }
  }

  Runtime& runtime_;
  const AttentionCall& call_;
  const Engine& engine_;
  const Operands q_, kv_;
  const int64_t rows_, heads_, v_dim_, value_stride_, segments_, group_heads_, groups_;
  const bool split_;
  const int64_t workers_;
  const Slots<char> panels_, staged_;
  const Slots<float> scratch_;
  const Slots<Key> selected_;
  const Slots<float> partials_;
  const Slots<Loaded> loaded_;
};

}  // namespace

void sparse_attention(Runtime& runtime, const AttentionCall& call) {
  const Attention attention(runtime, call);
  if (runtime.fits()) attention.run();
}

}  // namespace ic
