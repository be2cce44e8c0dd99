// Schedules attention over latent rows, which all heads share and which hold their own values.
// A row's valid indices are cut into segments of kSegment, each attended alone and merged in order. One task may do
// all of a row's segments, or many tasks one each: the arithmetic is the same, so a row's bits do not depend on the
// batch or the thread count.
#include "attention_output.h"
#include "ops.h"

namespace ic {
namespace {

constexpr int64_t kMaxBundle = 64;  // heads in a task: one panel of the widest tile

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
        segments_(ceil_div(call.indices.size[2], kSegment)),
        bundle_heads_(choose_bundle()),
        bundles_(rows_ * ceil_div(heads_, bundle_heads_)),
        // Whole bundles are cheaper. They are split only where that would leave threads idle.
        split_(segments_ > 1 && bundles_ < 2 * runtime.threads && bundles_ % runtime.threads != 0),
        workers_(runtime.workers(split_ ? bundles_ * segments_ : bundles_)),
        panels_(runtime.reserve<char>(workers_, bundle_heads_ * q_.words * 4)),
        staged_(runtime.reserve<char>(workers_,
                                      std::max(q_.scratch_bytes(bundle_heads_), kv_.scratch_bytes(kSegment)))),
        scratch_(runtime.reserve<float>(workers_, kSegment * (bundle_heads_ + kValueTile))),
        selected_(runtime.reserve<Key>(workers_, call.indices.size[2])),
        partials_(runtime.reserve<float>(split_ ? bundles_ * segments_ : 2 * workers_,
                                         bundle_heads_ * (2 + value_stride_))),
        loaded_(runtime.reserve<Loaded>(workers_, 1)) {}

  void run() const {
    for (int64_t worker = 0; worker < workers_; ++worker) *loaded_[worker] = {-1, 0};
    split_ ? run_segments() : run_bundles();
  }

 private:
  // The bundle whose query and selected rows a worker holds.
  struct Loaded {
    int64_t bundle, count;
  };

  // Narrower bundles repeat the packing of the values, so they are a last resort for filling the threads.
  int64_t choose_bundle() const {
    int64_t heads = kMaxBundle;
    while (heads > kMaxLanes && rows_ * ceil_div(heads_, heads) * segments_ < runtime_.threads) heads /= 2;
    return std::min(heads, round_up(heads_, kMaxLanes));
  }

  void run_bundles() const {
    runtime_.run(bundles_, [&](int64_t worker, int64_t index) {
      const Partial total = partial(2 * worker), part = partial(2 * worker + 1);
      const int64_t count = load(worker, index);
      for (int64_t segment = 0; segment * kSegment < count; ++segment) {
        attend(worker, segment, segment ? part : total);
        if (segment) runtime_.kernels.merge(total, part, bundle(index).heads, v_dim_);
      }
      finish(bundle(index), count > 0, total);
    });
  }

  void run_segments() const {
    runtime_.run(bundles_ * segments_, [&](int64_t worker, int64_t task) {
      if (task % segments_ * kSegment < load(worker, task / segments_)) attend(worker, task % segments_, partial(task));
    });
    const int64_t slices = bundle_heads_ / kMaxLanes;
    runtime_.run(bundles_ * slices, [&](int64_t, int64_t task) {
      const int64_t index = task / slices, skip = task % slices * kMaxLanes;
      Bundle slice = bundle(index);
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

  Bundle bundle(int64_t index) const {
    const int64_t per_row = bundles_ / rows_, row = index / per_row, first = index % per_row * bundle_heads_;
    return {row / call_.q.size[1], row % call_.q.size[1], first, std::min(bundle_heads_, heads_ - first)};
  }

  Partial partial(int64_t slot, int64_t first_head = 0) const {
    float* data = partials_[slot];
    return {data + first_head, data + bundle_heads_ + first_head, data + 2 * bundle_heads_ + first_head * value_stride_,
            value_stride_};
  }

  template <class Visit>
  void for_each_selected(Bundle bundle, Visit visit) const {
    const Tensor indices = call_.indices;
    const Keys kv = call_.kv;
    const int64_t keys = kv.count(), request = kv.request(bundle.batch, bundle.query);
    for (int64_t i = 0; request >= 0 && i < indices.size[2]; ++i) {
      const int64_t position = indices.integer(bundle.batch, bundle.query, i);
      const Key key = position >= 0 && position < keys ? kv.find(request, position, 0) : Key{};
      if (key.data) visit(key);
    }
  }

  // Packs a bundle's query and lists its rows, unless the worker has them. Returns the number of rows.
  int64_t load(int64_t worker, int64_t index) const {
    Loaded& loaded = *loaded_[worker];
    if (loaded.bundle != index) {
      const Bundle b = bundle(index);
      Key* end = selected_[worker];
      for_each_selected(b, [&](Key key) { *end++ = key; });
      engine_.pack(q_.read(call_.q.at(b.batch, b.query, b.first_head), b.heads, staged_[worker]), q_.stride,
                   {panels_[worker], b.heads, q_.words});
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
    engine_.attend({panels_[worker], bundle(loaded.bundle).heads, q_.words}, rows, count, v_dim_, float(call_.scale),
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
  const int64_t rows_, heads_, v_dim_, value_stride_, segments_, bundle_heads_, bundles_;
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
  if (call.v.data || call.kv.groups() > 1) return grouped_attention(runtime, call);
  const Attention attention(runtime, call);
  if (runtime.fits()) attention.run();
}

}  // namespace ic
