// The gradients of the scores of an indexer with many heads to a group: one product to find where ReLU passes, and
// then the tables of kernels/backward_tables.h. A slot keeps a gradient for each row and a bit for each row and head.
#include "scores_backward.h"

namespace ic {
namespace {

class ByTables {
 public:
  ByTables(Runtime& runtime, const ScoresBackwardCall& call)
      : kernels_(runtime.kernels),
        call_(call),
        head_dim_(call.q.size[3]),
        columns_(round_up(head_dim_, kStrip)),
        listed_(call.pass_places()),
        method_(Method::choose(runtime.kernels, call.group_heads(), call.q, call.k)),
        rounds_(runtime, {call.q.size[0], call.q.size[1], call.k.size[2]},
                {listed_, 1, listed_ * (4 + method_.pitch / 4) + 64, method_.pitch * columns_ * 4}),
        workers_(rounds_.workers()),
        keys_(runtime, workers_, method_, call.k, head_dim_, kStrip),
        heads_(runtime.reserve<char>(2 * workers_, method_.panel_bytes(head_dim_))),
        by_rows_(runtime.reserve<std::uint32_t>(workers_, method_.stretch / 16 * method_.pitch)),
        dots_(runtime.reserve<float>(workers_, method_.grid_room(method_.stretch))),
        constants_(runtime.reserve<float>(workers_, 4 * method_.pitch)),
        scratch_(runtime.reserve<float>(workers_, std::max(Tables::kScratchFloats, method_.scratch_floats()))),
        sums_(runtime.reserve<float>(workers_, method_.heads * columns_)) {}

  void run() const {
    call_.run_passes(
        rounds_,
        [&](int64_t worker, Reader reader, Range places, const Slot& slot) { read(worker, reader, places, slot); },
        [&](const Owned& owned) { update(owned); });
  }

 private:
  void read(int64_t worker, Reader reader, Range places, const Slot& slot) const {
    const int64_t count = slot.count = list(reader, places, slot);
    if (!count) return;
    const HeadRows q = {heads_[2 * worker], heads_[2 * worker + 1], method_.heads, head_dim_,
                        method_.row_bytes(head_dim_)};
    method_.load(call_.q, reader, q);
    const ReluConstants constants = load(worker, reader, slot);
    float* sums = sums_[worker];
    std::fill_n(sums, method_.heads * columns_, 0.f);

    for (int64_t first = 0; first < count; first += method_.stretch) {
      const Grid grid = method_.grid(std::min(method_.stretch, count - first));
      const ReluBits bits = {by_rows_[worker], by_heads(slot) + first * method_.pitch / 16};
      const char* keys[kMaxStretch];
      keys_.find(worker, reader, slot.positions + first, grid.rows, keys);
      method_.products.dots(q, keys, grid, dots_[worker]);
      kernels_.backward->tables.relu_bits(constants, grid, upstream(slot) + first, dots_[worker], bits);
      // Building a table for every four keys costs about as much as bf16 instructions take for the whole product.
      if (method_.products.operand == Dtype::bf16)
        method_.products.add_to_heads(dots_[worker], keys, grid, head_dim_, scratch_[worker], sums);
      else
        kernels_.backward->tables.add_to_heads({sums, grid, upstream(slot) + first, bits.by_rows, keys, columns_},
                                     scratch_[worker]);
    }

    for (int64_t i = 0; i < method_.heads; ++i)
      call_.add_to_head(head(reader, i), sums + i * columns_, constants.weights[i], constants.passed[i],
                        constants.passed_times_dots[i]);
  }

  // Gives the slot the keys that pass a gradient, and those gradients. Returns how many there are.
  int64_t list(Reader reader, Range places, const Slot& slot) const {
    float* gradients = upstream(slot);
    if (!call_.read_upstream(reader.batch, reader.query, places, gradients)) return 0;
    return call_.list(reader.batch, reader.query, places, slot.positions, gradients,
                      [&](int64_t number, int64_t i) { gradients[number] = gradients[i]; });
  }

  // It also gives the slot the heads times their weights.
  ReluConstants load(int64_t worker, Reader reader, const Slot& slot) const {
    const int64_t pitch = method_.pitch;
    float *weights = constants_[worker], *bias = weights + pitch, *weighted = (float*)slot.heads[0];
    std::fill_n(weights, 4 * pitch, 0.f);
    std::fill_n(weighted, pitch * columns_, 0.f);
    for (int64_t i = 0; i < method_.heads; ++i, weighted += columns_) {
      const float weight = weights[i] = call_.weight_of(head(reader, i));
      bias[i] = call_.bias_of(head(reader, i));
      kernels_.backward->fp32->stage(call_.row_of(head(reader, i)), (char*)weighted);
      kernels_.store_scaled(weighted, columns_, weight, Dtype::f32, (char*)weighted);
    }
    return {weights, bias, bias + pitch, bias + 2 * pitch};
  }

  void update(const Owned& owned) const {
    const Slot& slot = owned.slot;
    float* rows[Owned::kMax + BitUpdate::kAhead];
    owned.find(call_.grad_k, rows);
    std::fill_n(rows + owned.count, BitUpdate::kAhead, rows[0]);
    const float* heads = (const float*)slot.heads[0];
    kernels_.backward->tables.add_to_rows(
        {rows, owned.places, owned.count, method_.pitch, upstream(slot), by_heads(slot), heads, columns_},
        scratch_[owned.worker]);
  }

  Head head(Reader reader, int64_t i) const { return {reader.batch, reader.query, reader.group * method_.heads + i}; }
  float* upstream(const Slot& slot) const { return (float*)slot.weights[0]; }
  std::uint32_t* by_heads(const Slot& slot) const { return (std::uint32_t*)(upstream(slot) + listed_); }

  const Kernels& kernels_;
  const ScoresBackwardCall& call_;
  const int64_t head_dim_, columns_, listed_;
  const Method method_;
  const Rounds rounds_;
  const int64_t workers_;
  const ListedRows keys_;
  const Slots<char> heads_;
  const Slots<std::uint32_t> by_rows_;
  const Slots<float> dots_, constants_, scratch_, sums_;
};

}  // namespace

void scores_backward_by_tables(Runtime& runtime, const ScoresBackwardCall& call) {
  const ByTables backward(runtime, call);
  if (runtime.fits()) backward.run();
}

}  // namespace ic
