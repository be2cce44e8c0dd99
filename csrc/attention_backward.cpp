// The gradients of sparse attention. The softmax is rebuilt from the saved `lse`, and the mean gradient of a head's
// weights is `grad_out . out`, so one pass over a query's rows is enough.
#include <cmath>

#include "backward_rounds.h"
#include "entry.h"

namespace ic {
namespace {

// Packed by backends/cpu_backward.py.
struct AttentionBackwardCall {
  Tensor q, k, v;          // [B,T,H,D], [B,S,G,D], and [B,S,G,Dv] or absent
  Tensor indices, sink;    // [B,T,G,K], and fp32 [H] or absent
  Tensor out, grad_out;    // [B,T,H,v_dim], in the dtype of q
  Tensor lse, grad_lse;    // fp32 [B,T,H]
  Tensor grad_q;           // fp32 or bf16
  Tensor grad_k, grad_v;   // fp32 zeros, with rows padded to kStrip; the second only with `v`
  Tensor grad_sink;        // fp32 [B,T,H]: each query's part, if there is a sink
  double scale;

  const Tensor& values() const { return v.data ? v : k; }
};

class AttentionBackward {
 public:
  AttentionBackward(Runtime& runtime, const AttentionBackwardCall& call)
      : kernels_(runtime.kernels),
        call_(call),
        head_dim_(call.q.size[3]),
        v_dim_(call.out.size[3]),
        widest_(std::max(head_dim_, v_dim_)),
        sums_stride_(round_up(head_dim_, kStrip)),
        method_(Method::choose(kernels_, call.q.size[2] / call.k.size[2], call.q.dtype == Dtype::bf16, call.k,
                               call.values(), v_dim_)),
        rounds_(runtime, {call.q.size[0], call.q.size[1], call.k.size[2]},
                SlotSize::of(method_, call.indices.size[3], 2, widest_)),
        workers_(rounds_.workers()),
        keys_(runtime, workers_, method_, call.k, head_dim_),
        values_(runtime, workers_, method_, call.values(), v_dim_),
        panels_(runtime.reserve<char>(2 * workers_, method_.panel_bytes(widest_))),
        dots_(runtime.reserve<float>(2 * workers_, method_.grid_room(method_.stretch))),
        constants_(runtime.reserve<float>(workers_, 3 * method_.period)),
        widened_(runtime.reserve<float>(2 * workers_, round_up(v_dim_, kMaxLanes))),
        scratch_(runtime.reserve<float>(workers_, method_.scratch_floats())),
        sums_(runtime.reserve<float>(workers_, method_.heads * sums_stride_)) {}

  void run() const {
    rounds_.run([&](int64_t worker, Reader reader, const Slot& slot) { read(worker, reader, slot); },
                [&](const Owned& owned) { update(owned); });
  }

 private:
  enum Term { kQueries, kOutputs };

  void read(int64_t worker, Reader reader, const Slot& slot) const {
    const Products& products = method_.products;
    int64_t count = 0;
    for_each_listed(call_.indices, reader, call_.k.size[1], [&](int64_t, int32_t at) { slot.positions[count++] = at; });
    slot.count = count;

    const HeadRows q = heads(slot, kQueries, panels_[2 * worker]);
    const HeadRows grad_out = heads(slot, kOutputs, panels_[2 * worker + 1]);
    method_.load(call_.q, reader, q);
    method_.load(call_.grad_out, reader, grad_out);
    const SoftmaxConstants constants = load_constants(worker, reader);
    float *key_dots = dots_[2 * worker], *value_dots = dots_[2 * worker + 1], *sums = sums_[worker];
    std::fill_n(sums, method_.heads * sums_stride_, 0.f);

    const bool keys_hold_values = !call_.v.data && v_dim_ % products.column_unit == 0;
    for (int64_t first = 0; first < count; first += method_.stretch) {
      const Grid grid = method_.grid(std::min(method_.stretch, count - first));
      const char *keys[kMaxStretch], *values[kMaxStretch];
      keys_.find(worker, reader, slot.positions + first, grid.rows, keys);
      if (!keys_hold_values) values_.find(worker, reader, slot.positions + first, grid.rows, values);
      products.dots(q, keys, grid, key_dots);
      products.dots(grad_out, keys_hold_values ? keys : values, grid, value_dots);
      kernels_.backward->softmax_step(constants, grid, key_dots, value_dots);
      method_.keep(key_dots, grid, first, slot.weights[kQueries]);
      method_.keep(value_dots, grid, first, slot.weights[kOutputs]);
      products.add_to_heads(key_dots, keys, grid, head_dim_, scratch_[worker], sums);
    }

    for (int64_t head = 0; head < method_.heads; ++head)
      kernels_.store_scaled(sums + head * sums_stride_, head_dim_, 1, call_.grad_q.dtype,
                            call_.grad_q.at(reader.batch, reader.query, reader.group * method_.heads + head));
  }

  // It also writes the reader's part of the sink's gradient. A sink scales a softmax by the keys' share of the total.
  SoftmaxConstants load_constants(int64_t worker, Reader reader) const {
    float *lses = constants_[worker], *shares = lses + method_.period, *offsets = shares + method_.period;
    for (int64_t i = 0; i < method_.heads; ++i) {
      const int64_t head = reader.group * method_.heads + i;
      const auto of_head = [&](const Tensor& tensor) { return tensor.at(reader.batch, reader.query, head); };
      const float lse = *(const float*)of_head(call_.lse);
      const bool is_empty = lse == -INFINITY;
      const float mean = is_empty ? 0 : output_product(worker, of_head(call_.out), of_head(call_.grad_out));
      float share = 1;
      if (call_.sink.data) {
        const float lead = is_empty ? -INFINITY : lse - *(const float*)call_.sink.at(head);
        share = 1 / (1 + std::exp(-lead));
        *(float*)of_head(call_.grad_sink) = -mean / (1 + std::exp(lead));
      }
      lses[i] = is_empty ? 0 : lse;
      shares[i] = share;
      offsets[i] = *(const float*)of_head(call_.grad_lse) - share * mean;
    }
    for (float* constants : {lses, shares, offsets}) method_.repeat(constants);
    return {lses, shares, offsets, float(call_.scale)};
  }

  float output_product(int64_t worker, const char* out, const char* grad_out) const {
    const auto widen = [&](const Tensor& tensor, const char* row, float* wide) {
      kernels_.backward->fp32->stage({row, v_dim_, tensor.step(3), tensor.dtype}, (char*)wide);
      std::fill(wide + v_dim_, wide + round_up(v_dim_, kMaxLanes), 0.f);
      return wide;
    };
    return kernels_.backward->dot(widen(call_.out, out, widened_[2 * worker]),
                                  widen(call_.grad_out, grad_out, widened_[2 * worker + 1]), v_dim_);
  }

  void update(const Owned& owned) const {
    const Weighted as_key = {heads(owned.slot, kQueries, nullptr), owned.slot.weights[kQueries]};
    const Weighted as_value = {heads(owned.slot, kOutputs, nullptr), owned.slot.weights[kOutputs]};
    float* scratch = scratch_[owned.worker];
    if (!call_.v.data) return owned.add(method_, call_.grad_k, scratch, as_key, as_value);
    owned.add(method_, call_.grad_k, scratch, as_key);
    owned.add(method_, call_.grad_v, scratch, as_value);
  }

  HeadRows heads(const Slot& slot, Term term, char* panels) const {
    return {slot.heads[term], panels, method_.heads, term == kQueries ? head_dim_ : v_dim_, method_.row_bytes(widest_)};
  }

  const Kernels& kernels_;
  const AttentionBackwardCall& call_;
  const int64_t head_dim_, v_dim_, widest_, sums_stride_;
  const Method method_;
  const Rounds rounds_;
  const int64_t workers_;
  const ListedRows keys_, values_;
  const Slots<char> panels_;
  const Slots<float> dots_, constants_, widened_, scratch_, sums_;
};

void sparse_attention_backward(Runtime& runtime, const AttentionBackwardCall& call) {
  const AttentionBackward backward(runtime, call);
  if (runtime.fits()) backward.run();
}

}  // namespace
}  // namespace ic

IC_OP(sparse_attention_backward)
