// The gradients of the indexer's scores. A query's list is the keys whose saved score is finite and whose gradient is
// not zero, so bounds need no handling, and an input that is not finite is never multiplied.
// All the queries take kPassPlaces columns at a time, which bounds the slots and keeps a full scan's keys in cache.
#include <cmath>

#include "backward_rounds.h"
#include "entry.h"

namespace ic {
namespace {

constexpr int64_t kPassPlaces = 11 * kMaxStretch;  // whole stretches, and at least the usual 2,048 candidates

// Packed by backends/cpu_backward.py.
struct ScoresBackwardCall {
  Tensor q, k;                     // [B,T,H,D], [B,S,G,D]
  Tensor weights, bias;            // [B,T,H]; the bias may be absent
  Tensor candidates;               // [B,T,C], or absent
  Tensor scores, grad_scores;      // fp32 [B,T,S] or [B,T,C]
  Tensor grad_q, grad_k;           // fp32 zeros, with rows padded to kMaxLanes
  Tensor grad_weights, grad_bias;  // fp32 zeros
};

class ScoresBackward {
 public:
  ScoresBackward(Runtime& runtime, const ScoresBackwardCall& call)
      : kernels_(runtime.kernels),
        call_(call),
        head_dim_(call.q.size[3]),
        listed_(std::min(kPassPlaces, call.scores.size[2])),
        method_(Method::choose(kernels_, call.q.size[2] / call.k.size[2],
                               call.q.dtype == Dtype::bf16 && call.k.dtype == Dtype::bf16)),
        rounds_(runtime, method_, call.q, listed_, 1, head_dim_),
        workers_(rounds_.workers()),
        keys_(runtime, workers_, method_, call.k, head_dim_),
        panels_(runtime.reserve<char>(workers_, method_.panel_bytes(head_dim_))),
        grids_(runtime.reserve<float>(2 * workers_, method_.grid_room(method_.stretch))),
        constants_(runtime.reserve<float>(workers_, 4 * method_.period)),
        upstream_(runtime.reserve<float>(workers_, listed_)) {}

  void run() const {
    const Range all = {0, call_.scores.size[2]};
    for (int64_t first = 0; first < all.end; first += kPassPlaces) {
      const Range places = all.within({first, first + kPassPlaces});
      rounds_.run([&](int64_t worker, Reader reader, const Slot& slot) { read(worker, reader, places, slot); },
                  [&](const Rounds::Owned& owned) { update(owned); });
    }
  }

 private:
  void read(int64_t worker, Reader reader, Range places, const Slot& slot) const {
    const Products& products = method_.products;
    const int64_t count = slot.count = list(reader, places, slot.positions, upstream_[worker]);
    if (!count) return;
    const HeadRows q = rounds_.heads(slot, 0, head_dim_, panels_[worker]);
    method_.load(call_.q, reader, q);
    const ReluConstants constants = load_constants(worker, reader);

    float* dots = grids_[2 * worker];
    for (int64_t first = 0; first < count; first += method_.stretch) {
      const Grid grid = method_.grid(std::min(method_.stretch, count - first));
      const char* keys[kMaxStretch];
      keys_.find(worker, reader, slot.positions + first, grid.rows, keys);
      products.dots(q, keys, grid, dots);
      kernels_.backward->relu_step(constants, grid, upstream_[worker] + first, grids_[2 * worker + 1], dots);
      rounds_.keep(dots, first, grid.rows, slot, 0);
      products.add_to_heads(dots, keys, grid, head_dim_, rounds_.scratch(worker), (float*)at(call_.grad_q, reader));
    }
    add_period(constants.grad_weights, (float*)at(call_.grad_weights, reader));
    add_period(constants.grad_bias, (float*)at(call_.grad_bias, reader));
  }

  // The positions that pass a gradient, and those gradients. Returns how many there are.
  int64_t list(Reader reader, Range places, int32_t* positions, float* upstream) const {
    const Tensor candidates = call_.candidates;
    const float* scores = (const float*)call_.scores.at(reader.batch, reader.query);
    const float* grads = (const float*)call_.grad_scores.at(reader.batch, reader.query);
    const int64_t score_stride = call_.scores.stride[2], grad_stride = call_.grad_scores.stride[2];
    const int64_t keys = call_.k.size[1];
    int64_t count = 0;
    for (int64_t place = places.begin; place < places.end; ++place) {
      const int64_t position = candidates.data ? candidates.integer(reader.batch, reader.query, place) : place;
      const float grad = grads[place * grad_stride];
      if (!std::isfinite(scores[place * score_stride]) || grad == 0 || position < 0 || position >= keys) continue;
      positions[count] = position;
      upstream[count++] = grad;
    }
    return count;
  }

  ReluConstants load_constants(int64_t worker, Reader reader) const {
    const int64_t period = method_.period;
    float *weights = constants_[worker], *bias = weights + period;
    std::fill_n(weights, 4 * period, 0.f);
    const auto load = [&](const Tensor& tensor, float* out) {
      kernels_.backward->fp32->stage({at(tensor, reader), method_.heads, tensor.step(2), tensor.dtype}, (char*)out);
      method_.repeat(out);
    };
    load(call_.weights, weights);
    if (call_.bias.data) load(call_.bias, bias);
    return {weights, bias, bias + period, bias + 2 * period};
  }

  // Adds every copy of each head's sum to its total.
  void add_period(const float* sums, float* totals) const {
    for (int64_t first = 0; first < method_.period; first += method_.pitch)
      for (int64_t head = 0; head < method_.heads; ++head) totals[head] += sums[first + head];
  }

  void update(const Rounds::Owned& owned) const {
    rounds_.add(owned, call_.grad_k, {rounds_.heads(owned.slot, 0, head_dim_), owned.slot.weights[0]});
  }

  // A reader's first head in a tensor [B,T,H,...].
  char* at(const Tensor& tensor, Reader reader) const {
    return tensor.at(reader.batch, reader.query, reader.group * method_.heads);
  }

  const Kernels& kernels_;
  const ScoresBackwardCall& call_;
  const int64_t head_dim_, listed_;
  const Method method_;
  const Rounds rounds_;
  const int64_t workers_;
  const ListedRows keys_;
  const Slots<char> panels_;
  const Slots<float> grids_, constants_, upstream_;
};

void index_scores_backward(Runtime& runtime, const ScoresBackwardCall& call) {
  const ScoresBackward backward(runtime, call);
  if (runtime.fits()) backward.run();
}

}  // namespace
}  // namespace ic

IC_OP(index_scores_backward)
