// Schedules attention over grouped keys or separate values. With a few heads to a group, a row is used for little
// arithmetic, so the work is bound by where the row comes from.
//
// A task is one group of a tile of queries. Each query's list is cut into visits of a few rows, and the tile's visits
// are sorted by position, so that its queries pass over the keys together and find them in cache. A first pass makes
// the logits, and a second adds up the values. Each query's rows are still taken in the order of its own list, so its
// bits do not depend on the tile. Positions and logits are kept in the order of the visits, so each pass streams them.
#include "attention_output.h"
#include "ops.h"

namespace ic {
namespace {

constexpr int64_t kTileBytes = 14 << 20;  // one worker's lists, logits, queries and sums
constexpr int64_t kBuckets = 1024;        // of the visits' counting sort

struct Task {
  int64_t batch;
  Range queries;
  int64_t group;
  Range heads;
};

// The keys or the values, as rows that the kernels can read.
struct Source {
  Keys keys;
  int64_t columns, width;  // those that are used, and those that the kernels read
  bool in_place = keys.are_readable_in_place() && columns == width;
};

const Engine& choose_engine(const Kernels& kernels, const AttentionCall& call) {
  return call.v.data && call.v.dtype != Dtype::bf16 ? *kernels.fp32 : engine_for(kernels, call.q, call.kv);
}

class GroupedAttention {
 public:
  GroupedAttention(Runtime& runtime, const AttentionCall& call)
      : runtime_(runtime),
        call_(call),
        engine_(choose_engine(runtime.kernels, call)),
        operand_bytes_(byte_size(engine_.operand)),
        k_{call.kv, call.q.size[3], round_up(call.q.size[3], kMaxLanes * 4 / operand_bytes_)},
        v_{call.values(), call.out.size[3], round_up(call.out.size[3], kMaxLanes)},
        groups_(call.kv.groups()),
        group_heads_(call.q.size[2] / groups_),
        list_axis_(call.indices.axes() - 1),
        listed_(call.indices.size[list_axis_]),
        state_width_(std::max(k_.width, v_.width)),
        visit_rows_(choose_visit()),
        room_(round_up(listed_, visit_rows_)),
        task_heads_(choose_heads()),
        tile_(choose_tile()),
        tasks_(call.q.size[0] * ceil_div(call.q.size[1], tile_) * groups_ * ceil_div(group_heads_, task_heads_)),
        workers_(runtime.workers(tasks_)),
        plans_(runtime.reserve<Plan>(workers_, 1)),
        positions_(runtime.reserve<int32_t>(workers_, tile_ * room_)),
        counts_(runtime.reserve<int32_t>(workers_, tile_)),
        stops_(runtime.reserve<Stop>(workers_, tile_ * room_ / visit_rows_)),
        logits_(runtime.reserve<float>(workers_, tile_ * task_heads_ * room_)),
        states_(runtime.reserve<float>(workers_, tile_ * task_heads_ * state_width_)),
        softmaxes_(runtime.reserve<Softmax>(workers_, tile_ * task_heads_)),
        running_(runtime.reserve<float>(workers_, tile_ * task_heads_ * kMaxLanes)),
        staged_(runtime.reserve<float>(workers_, k_.in_place && v_.in_place ? 0 : visit_rows_ * state_width_)) {}

  void run() const {
    for (int64_t worker = 0; worker < workers_; ++worker) *plans_[worker] = {-1, 0};
    runtime_.run(tasks_, [&](int64_t worker, int64_t number) { attend(worker, task(number)); });
  }

 private:
  // Whose lists and stops a worker holds. Groups that share a list share these too.
  struct Plan {
    int64_t owner, stops;
  };

  // Short visits keep the tile's queries close together. Long ones repay loading each query's heads.
  int64_t choose_visit() const {
    const int64_t row_bytes = state_width_ * byte_size(k_.keys.rows.dtype);
    return std::clamp<int64_t>(round_up(8192 / row_bytes, 16), group_heads_ > 4 ? 32 : 16, kMaxVisit);
  }

  // Splitting a group's heads reads its rows again, so it is only for threads that would be idle.
  int64_t choose_heads() const {
    const int64_t parts = runtime_.threads / (call_.q.size[0] * call_.q.size[1] * groups_);
    return std::min({group_heads_, int64_t{32}, round_up(ceil_div(group_heads_, std::max<int64_t>(parts, 1)), 2)});
  }

  // As many queries as fit, while that leaves each thread a few tasks.
  int64_t choose_tile() const {
    const int64_t queries = call_.q.size[1], query_bytes = 4 * (room_ + task_heads_ * (room_ + state_width_));
    const int64_t to_fit = ceil_div(queries, std::max<int64_t>(kTileBytes / query_bytes, 1));
    const int64_t to_share = runtime_.threads > 1 ? ceil_div(4 * runtime_.threads, call_.q.size[0] * groups_) : 1;
    return ceil_div(queries, std::max(to_fit, to_share));
  }

  Task task(int64_t number) const {
    const int64_t parts = ceil_div(group_heads_, task_heads_), tiles = ceil_div(call_.q.size[1], tile_);
    const int64_t part = number % parts, group = number / parts % groups_, tile = number / parts / groups_;
    const Range queries = {0, call_.q.size[1]}, heads = {group * group_heads_, (group + 1) * group_heads_};
    // The last tile comes first: under a causal mask it is the slowest.
    return {tile / tiles, queries.piece(tiles - 1 - tile % tiles, tiles, tile_), group,
            heads.piece(part, parts, task_heads_)};
  }

  void attend(int64_t worker, const Task& task) const {
    const int64_t queries = task.queries.size(), heads = task.heads.size();
    const int32_t* counts = counts_[worker];
    plan(worker, task);

    const Tensor& q = call_.q;
    for (int64_t i = 0; i < queries; ++i)
      for (int64_t h = 0; h < heads; ++h) {
        const char* head = q.at(task.batch, task.queries.begin + i, task.heads.begin + h);
        char* const staged = (char*)state(worker, i) + h * k_.width * operand_bytes_;
        stage({head, k_.columns, q.step(3), q.dtype}, k_.width, staged);
      }
    pass(worker, task, k_, [&](const Visit& visit, float* q, float* logits) { engine_.row_dots(visit, q, logits); });

    engine_.softmax({logits_[worker], stops_[worker], plans_[worker]->stops, queries, heads, visit_rows_},
                    float(call_.scale), running_[worker], softmaxes_[worker]);
    for (int64_t i = 0; i < queries; ++i) std::fill_n(state(worker, i), heads * v_.width, 0.f);
    pass(worker, task, v_, [&](const Visit& visit, float* sums, float* weights) {
      engine_.add_rows(visit, weights, sums);
    });

    for (int64_t i = 0; i < queries; ++i)
      for (int64_t h = 0; h < heads; ++h)
        write_head(runtime_.kernels, call_, task.batch, task.queries.begin + i, task.heads.begin + h,
                   softmaxes_[worker][i * heads + h], counts[i] ? state(worker, i) + h * v_.width : nullptr);
  }

  // Lists the positions that exist and sorts the stops, unless the worker has them.
  void plan(int64_t worker, const Task& task) const {
    const int64_t list = list_axis_ == 3 ? task.group : 0, queries = task.queries.size();
    const int64_t owner = (task.batch * call_.q.size[1] + task.queries.begin) * groups_ + list;
    if (plans_[worker]->owner == owner) return;
    int32_t* lists = (int32_t*)logits_[worker];  // [queries, room_], until the logits need the space
    for (int64_t i = 0; i < queries; ++i)
      counts_[worker][i] = list_positions(task.batch, task.queries.begin + i, list, lists + i * room_);

    int shift = 0;
    while ((k_.keys.count() - 1) >> shift >= kBuckets) ++shift;
    const auto for_each_stop = [&](auto body) {
      for (int64_t i = 0; i < queries; ++i) {
        const int64_t count = counts_[worker][i];
        // A list need not ascend, but its visits must stay in order, so its bucket never falls.
        for (int64_t first = 0, bucket = 0; first < count; first += visit_rows_) {
          const int32_t* positions = lists + i * room_ + first;
          const int64_t rows = std::min(visit_rows_, count - first);
          bucket = std::max<int64_t>(bucket, positions[rows / 2] >> shift);
          body(bucket, Stop{int32_t(i), int32_t(rows)}, positions);
        }
      }
    };
    int32_t places[kBuckets + 1] = {};
    for_each_stop([&](int64_t bucket, Stop, const int32_t*) { ++places[bucket + 1]; });
    for (int64_t bucket = 0; bucket < kBuckets; ++bucket) places[bucket + 1] += places[bucket];
    for_each_stop([&](int64_t bucket, Stop stop, const int32_t* positions) {
      const int64_t place = places[bucket]++;
      int32_t* out = positions_[worker] + place * visit_rows_;
      stops_[worker][place] = stop;
      // The last row stands in for those past the stop's end.
      std::fill(std::copy_n(positions, stop.count, out), out + visit_rows_, positions[stop.count - 1]);
    });
    *plans_[worker] = {owner, places[kBuckets]};
  }

  // Returns how many there are.
  int64_t list_positions(int64_t batch, int64_t query, int64_t list, int32_t* out) const {
    const Keys& keys = k_.keys;
    const int64_t request = keys.request(batch, query), step = call_.indices.step(list_axis_), listed = listed_;
    const std::uint64_t length = request < 0 ? 0 : keys.count();
    const bool is_wide = call_.indices.dtype == Dtype::i64, is_paged = keys.table.data;
    const char* index = call_.indices.at(batch, query, list);
    int64_t count = 0;
    for (int64_t i = 0; i < listed; ++i, index += step) {
      const std::uint64_t position = is_wide ? *(const int64_t*)index : *(const int32_t*)index;
      if (position < length && (!is_paged || keys.find(request, position, 0).data)) out[count++] = position;
    }
    return count;
  }

  // Calls kernel(visit, the query's state, its logits at the visit) for every stop.
  template <class Kernel>
  void pass(int64_t worker, const Task& task, const Source& source, Kernel kernel) const {
    const Stop* stops = stops_[worker];
    const int64_t count = plans_[worker]->stops, heads = task.heads.size();
    const char *lists[2][kMaxVisit], **rows = lists[0], **next = lists[1];
    const Dtype dtype = source.in_place ? source.keys.rows.dtype : engine_.operand;
    const bool is_paged = source.keys.table.data;
    const char* const first_row = is_paged ? nullptr : source.keys.rows.at(task.batch, 0, task.group);
    const std::uint64_t step = source.keys.rows.step(1);
    const auto find_rows = [&](int64_t stop, const char** out) {
      const std::uint32_t* positions = (const std::uint32_t*)positions_[worker] + stop * visit_rows_;
      const int64_t size = visit_rows_;
      __builtin_prefetch(positions + 4 * size);
      if (!is_paged && step <= UINT32_MAX) {  // a 32-bit product vectorises
        for (int64_t i = 0; i < size; ++i) out[i] = first_row + std::uint64_t{positions[i]} * std::uint32_t(step);
        return;
      }
      const int64_t request = source.keys.request(task.batch, task.queries.begin + stops[stop].query);
      for (int64_t i = 0; i < size; ++i) out[i] = source.keys.find(request, positions[i], task.group).data;
    };

    if (count) find_rows(0, rows);
    float* logits = logits_[worker];
    for (int64_t i = 0; i < count; ++i, logits += heads * visit_rows_, std::swap(rows, next)) {
      find_rows(std::min(i + 1, count - 1), next);
      if (!source.in_place) stage_rows(worker, source, stops[i].count, rows);
      const Visit visit = {rows, next, stops[i].count, dtype, source.width, heads, visit_rows_};
      kernel(visit, state(worker, stops[i].query), logits);
    }
  }

  // Points `rows` at copies that are operands, contiguous and padded.
  void stage_rows(int64_t worker, const Source& source, int64_t count, const char** rows) const {
    const Coding coding = source.keys.coding();
    for (int64_t i = 0; i < count; ++i) {
      char* copy = (char*)(staged_[worker] + i * source.width);
      stage({rows[i], source.columns, coding.stride, coding.dtype}, source.width, copy);
      rows[i] = copy;
    }
    std::fill(rows + count, rows + visit_rows_, rows[count - 1]);
  }

  void stage(Row row, int64_t width, char* out) const {
    engine_.stage(row, out);
    std::fill(out + row.size * operand_bytes_, out + width * operand_bytes_, 0);
  }

  // A query's heads in the first pass, and its sums in the second.
  float* state(int64_t worker, int64_t query) const { return states_[worker] + query * task_heads_ * state_width_; }

  Runtime& runtime_;
  const AttentionCall& call_;
  const Engine& engine_;
  const int64_t operand_bytes_;
  const Source k_, v_;
  const int64_t groups_, group_heads_, list_axis_, listed_, state_width_;
  const int64_t visit_rows_, room_;  // the rows of a visit, and a list's rounded up to whole visits
  const int64_t task_heads_, tile_, tasks_, workers_;
  const Slots<Plan> plans_;
  const Slots<int32_t> positions_, counts_;
  const Slots<Stop> stops_;
  const Slots<float> logits_, states_;
  const Slots<Softmax> softmaxes_;
  const Slots<float> running_, staged_;
};

}  // namespace

void grouped_attention(Runtime& runtime, const AttentionCall& call) {
  const GroupedAttention attention(runtime, call);
  if (runtime.fits()) attention.run();
}

}  // namespace ic
