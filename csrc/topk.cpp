// Schedules top-k: a row to a task, or a few long rows in pieces whose winners are then merged.
#include "ops.h"
#include "selector.h"

namespace ic {

void topk(Runtime& runtime, const TopkCall& call) {
  const Tensor& scores = call.scores;
  const int64_t queries = scores.size[1], keys = scores.size[2], rows = scores.size[0] * queries;
  // A shorter piece costs more to hand over and merge than it saves.
  const int64_t min_piece = std::max<int64_t>(32768, 16 * call.selection.out.size[2]);
  const int64_t pieces = std::max<int64_t>(1, std::min(runtime.threads / rows, keys / min_piece));
  const int64_t tasks = rows * pieces, workers = runtime.workers(tasks);

  const bool in_place = scores.dtype == Dtype::f32 && scores.stride[2] == 1;
  const auto widened = runtime.reserve<float>(workers, in_place ? 0 : ceil_div(keys, pieces));
  const auto found = runtime.reserve<Shortlist>(pieces > 1 ? tasks : 0, 1);
  const Selector selector(runtime, call.selection, keys, workers);
  if (!runtime.fits()) return;

  const auto piece_of = [&](int64_t row, int64_t piece) {
    return call.visible.of(row / queries, row % queries, keys).piece(piece, pieces, 1);
  };
  const auto find = [&](int64_t worker, int64_t list, int64_t row, Range range) {
    const char* first = scores.at(row / queries, row % queries, range.begin);
    if (!in_place)
      runtime.kernels.fp32->stage({first, range.size(), scores.step(2), scores.dtype}, (char*)widened[worker]);
    return selector.find(list, in_place ? (const float*)first : widened[worker], range.size());
  };

  if (pieces == 1)
    return runtime.run(rows, [&](int64_t worker, int64_t row) {
      const Range range = piece_of(row, 0);
      selector.write(worker, find(worker, worker, row, range), range.begin, row);
    });

  // There are no more tasks than threads here, so each task has a list of its own.
  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    *found[task] = find(worker, task, task / pieces, piece_of(task / pieces, task % pieces));
  });
  runtime.run(rows, [&](int64_t, int64_t row) {
    const int64_t origin = piece_of(row, 0).begin;
    Shortlist best = *found[row * pieces];
    for (int64_t piece = 1; piece < pieces; ++piece)
      selector.absorb(best, *found[row * pieces + piece], piece_of(row, piece).begin - origin);
    selector.write(row * pieces, best, origin, row);
  });
}

}  // namespace ic
