// The weight that attention gives each listed row, averaged over the heads: what an indexer learns from.
// A task is one list of one query, and takes the groups that share it in order.
#include <cmath>

#include "entry.h"
#include "listed_rows.h"

namespace ic {
namespace {

// Packed by backends/cpu_backward.py.
struct AttentionWeightsCall {
  Tensor q, k;           // [B,T,H,D], [B,S,G,D]
  Tensor indices, sink;  // [B,T,lists,K] with one list or G, and contiguous fp32 [H]
  Tensor out;            // fp32, in the shape of the indices
  double scale;
};

class AttentionWeights {
 public:
  AttentionWeights(Runtime& runtime, const AttentionWeightsCall& call)
      : runtime_(runtime),
        call_(call),
        head_dim_(call.q.size[3]),
        lists_(call.indices.size[2]),
        listed_(call.indices.size[3]),
        tasks_(call.q.size[0] * call.q.size[1] * lists_),
        workers_(runtime.workers(tasks_)),
        method_(Method::choose(runtime.kernels, call.q.size[2] / call.k.size[2], call.q, call.k)),
        keys_(runtime, workers_, method_, call.k, head_dim_),
        heads_(runtime.reserve<char>(2 * workers_, method_.panel_bytes(head_dim_))),
        positions_(runtime.reserve<int32_t>(workers_, listed_)),
        places_(runtime.reserve<int32_t>(workers_, listed_)),
        dots_(runtime.reserve<float>(workers_, method_.grid_room(listed_))),
        sums_(runtime.reserve<float>(workers_, listed_)),
        scratch_(runtime.reserve<float>(workers_, 2 * method_.period)) {}

  void run() const {
    const int64_t queries = call_.q.size[1];
    runtime_.run(tasks_, [&](int64_t worker, int64_t task) {
      weigh(worker, {task / lists_ / queries, task / lists_ % queries, task % lists_});
    });
  }

 private:
  void weigh(int64_t worker, Reader list) const {
    int32_t *positions = positions_[worker], *places = places_[worker];
    int64_t count = 0;
    for_each_listed(call_.indices, list, call_.k.size[1], [&](int64_t place, int32_t position) {
      places[count] = place;
      positions[count++] = position;
    });

    float *sums = sums_[worker], *out = (float*)call_.out.at(list.batch, list.query, list.group);
    std::fill_n(sums, count, 0.f);
    const int64_t groups = call_.k.size[2] / lists_;
    for (int64_t group = 0; count && group < groups; ++group)
      add_group(worker, {list.batch, list.query, list.group + group}, count);

    const float factor = 1.f / (groups * method_.heads);
    std::fill_n(out, listed_, 0.f);
    for (int64_t i = 0; i < count; ++i) out[places[i]] = sums[i] * factor;
  }

  void add_group(int64_t worker, Reader reader, int64_t count) const {
    const HeadRows q = {heads_[2 * worker], heads_[2 * worker + 1], method_.heads, head_dim_,
                        method_.row_bytes(head_dim_)};
    method_.load(call_.q, reader, q);
    for (int64_t first = 0; first < count; first += method_.stretch) {
      const Grid grid = method_.grid(std::min(method_.stretch, count - first));
      const char* keys[kMaxStretch];
      keys_.find(worker, reader, positions_[worker] + first, grid.rows, keys);
      method_.products.dots(q, keys, grid, dots_[worker] + first * method_.pitch);
    }
    const float* sinks = (const float*)call_.sink.at(reader.group * method_.heads);
    runtime_.kernels.backward->add_softmaxes(dots_[worker], method_.grid(count), float(call_.scale), sinks,
                                             scratch_[worker], sums_[worker]);
  }

  Runtime& runtime_;
  const AttentionWeightsCall& call_;
  const int64_t head_dim_, lists_, listed_, tasks_, workers_;
  const Method method_;
  const ListedRows keys_;
  const Slots<char> heads_;
  const Slots<int32_t> positions_, places_;
  const Slots<float> dots_, sums_, scratch_;
};

void attention_weights(Runtime& runtime, const AttentionWeightsCall& call) {
  const AttentionWeights weights(runtime, call);
  if (runtime.fits()) weights.run();
}

}  // namespace
}  // namespace ic

IC_OP(attention_weights)
