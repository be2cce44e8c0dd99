// The gradients of the scores of an indexer with few heads to a group, by three products. In a full scan, a reader
// is a bundle of neighbouring queries, whose heads together fill the lanes.
#include "scores_backward.h"

#include "entry.h"

namespace ic {
namespace {

constexpr int64_t kBundleHeads = 128;

class ByProducts {
 public:
  ByProducts(Runtime& runtime, const ScoresBackwardCall& call)
      : kernels_(runtime.kernels),
        call_(call),
        head_dim_(call.q.size[3]),
        heads_(call.group_heads()),
        listed_(call.pass_places()),
        sums_stride_(round_up(head_dim_, kStrip)),
        bundle_(call.candidates.data ? 1 : std::min(kBundleHeads / heads_, call.q.size[1])),
        method_(Method::choose(kernels_, bundle_ * heads_, call.q, call.k)),
        rounds_(runtime, {call.q.size[0], ceil_div(call.q.size[1], bundle_), call.k.size[2]},
                SlotSize::of(method_, listed_, 1, head_dim_)),
        workers_(rounds_.workers()),
        keys_(runtime, workers_, method_, call.k, head_dim_),
        panels_(runtime.reserve<char>(workers_, method_.panel_bytes(head_dim_))),
        places_(runtime.reserve<int32_t>(workers_, listed_)),
        grids_(runtime.reserve<float>(2 * workers_, method_.grid_room(method_.stretch))),
        constants_(runtime.reserve<float>(workers_, 4 * method_.period)),
        upstream_(runtime.reserve<float>(workers_, bundle_ * upstream_stride())),
        scratch_(runtime.reserve<float>(workers_, method_.scratch_floats())),
        sums_(runtime.reserve<float>(workers_, method_.heads * sums_stride_)) {}

  void run() const {
    call_.run_passes(
        rounds_,
        [&](int64_t worker, Reader reader, Range places, const Slot& slot) { read(worker, reader, places, slot); },
        [&](const Owned& owned) {
          owned.add(method_, call_.grad_k, scratch_[owned.worker], {heads(owned.slot, nullptr), owned.slot.weights[0]});
        });
  }

 private:
  // Which of a bundle's queries pass some gradient. The others may hold NaN, and are not read.
  struct Live {
    bool queries[kBundleHeads];
  };

  void read(int64_t worker, Reader reader, Range places, const Slot& slot) const {
    Live live;
    const int64_t count = slot.count = list(worker, reader, places, slot.positions, live);
    if (!count) return;
    const HeadRows q = heads(slot, panels_[worker]);
    const ReluConstants constants = load(worker, reader, live, q);
    float *dots = grids_[2 * worker], *sums = sums_[worker];
    std::fill_n(sums, method_.heads * sums_stride_, 0.f);

    for (int64_t first = 0; first < count; first += method_.stretch) {
      const Grid grid = method_.grid(std::min(method_.stretch, count - first));
      const Upstream upstream = {upstream_[worker], places_[worker] + first, upstream_stride(), bundle_, heads_};
      const char* keys[kMaxStretch];
      keys_.find(worker, reader, slot.positions + first, grid.rows, keys);
      method_.products.dots(q, keys, grid, dots);
      kernels_.backward->relu_step(constants, grid, upstream, grids_[2 * worker + 1], dots);
      method_.keep(dots, grid, first, slot.weights[0]);
      method_.products.add_to_heads(dots, keys, grid, head_dim_, scratch_[worker], sums);
    }

    for (int64_t i = 0; i < method_.heads; ++i)
      if (live.queries[i / heads_])
        call_.add_to_head(head(reader, i), sums + i * sums_stride_, 1, over_period(constants.passed + i),
                          over_period(constants.passed_times_dots + i));
  }

  // Lists the keys through which any of the queries passes a gradient, and returns how many there are.
  int64_t list(int64_t worker, Reader reader, Range places, int32_t* positions, Live& live) const {
    int32_t* kept = places_[worker];  // flags at first, and then the places that have one
    const int64_t size = places.size(), first_query = reader.query * bundle_;
    std::fill_n(kept, size, 0);
    for (int64_t i = 0; i < bundle_; ++i) {
      float* upstream = upstream_[worker] + i * upstream_stride();
      const bool exists = first_query + i < call_.q.size[1];
      live.queries[i] = exists && call_.read_upstream(reader.batch, first_query + i, places, upstream);
      if (!exists) std::fill_n(upstream, size, 0.f);
      for (int64_t place = 0; place < size; ++place) kept[place] |= upstream[place] != 0;
    }
    return call_.list(reader.batch, first_query, places, positions, kept,
                      [&](int64_t number, int64_t i) { kept[number] = i; });
  }

  ReluConstants load(int64_t worker, Reader reader, const Live& live, const HeadRows& q) const {
    const int64_t period = method_.period;
    float *weights = constants_[worker], *bias = weights + period;
    std::fill_n(weights, 4 * period, 0.f);
    for (int64_t i = 0; i < method_.heads; ++i) {
      char* row = q.rows + i * q.stride;
      if (!live.queries[i / heads_]) {
        std::fill_n(row, q.stride, 0);
        continue;
      }
      method_.stage(call_.row_of(head(reader, i)), q.stride, row);
      weights[i] = call_.weight_of(head(reader, i));
      bias[i] = call_.bias_of(head(reader, i));
    }
    method_.products.prepare(q);
    method_.repeat(weights), method_.repeat(bias);
    return {weights, bias, bias + period, bias + 2 * period};
  }

  // The total of every copy of one head's sum.
  float over_period(const float* sums) const {
    float total = 0;
    for (int64_t i = 0; i < method_.period; i += method_.pitch) total += sums[i];
    return total;
  }

  Head head(Reader reader, int64_t i) const {
    return {reader.batch, reader.query * bundle_ + i / heads_, reader.group * heads_ + i % heads_};
  }

  HeadRows heads(const Slot& slot, char* panels) const {
    return {slot.heads[0], panels, method_.heads, head_dim_, method_.row_bytes(head_dim_)};
  }

  // An odd number of cache lines, so that the queries' gradients do not evict each other.
  int64_t upstream_stride() const { return round_up(listed_, 32) + 16; }

  const Kernels& kernels_;
  const ScoresBackwardCall& call_;
  const int64_t head_dim_, heads_, listed_, sums_stride_, bundle_;
  const Method method_;
  const Rounds rounds_;
  const int64_t workers_;
  const ListedRows keys_;
  const Slots<char> panels_;
  const Slots<int32_t> places_;
  const Slots<float> grids_, constants_, upstream_, scratch_, sums_;
};

void index_scores_backward(Runtime& runtime, const ScoresBackwardCall& call) {
  if (call.group_heads() >= kMaxLanes) return scores_backward_by_tables(runtime, call);
  const ByProducts backward(runtime, call);
  if (runtime.fits()) backward.run();
}

}  // namespace
}  // namespace ic

IC_OP(index_scores_backward)
