// Schedules attention over grouped keys or separate values. With a few heads to a group, a row is used for little
// arithmetic, so the work is bound by where the row comes from.
//
// A task is one group of a tile of neighbouring queries. Each query's list is cut into visits of a few rows, under a
// running softmax, and the queries take their visits in turn. Neighbours select much the same keys, so the first to
// visit a row leaves it in cache for the others. A query's arithmetic follows its own list alone, so its bits do not
// depend on the tile.
#include <cfloat>
#include <numeric>

#include "attention_output.h"
#include "ops.h"

namespace ic {
namespace {

constexpr int64_t kTileBytes = 1 << 20;  // one worker's queries and sums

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
  bool in_place = keys.are_plain_floats() && columns == width;

  EvenRows page(int64_t number, int64_t group) const {
    return {keys.rows.at(number, 0, group), keys.rows.step(1), keys.rows.size[1]};
  }
};

// The next rows of one query's list.
struct Stop {
  int64_t member, count;  // the query's number in its tile
  const char *keys[kFewHeadsStep], *values[kFewHeadsStep];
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
        has_plain_lists_(call.indices.dtype == Dtype::i32 && call.indices.stride[list_axis_] == 1 &&
                         !call.kv.table.data),
        visit_rows_(choose_visit()),
        task_heads_(choose_heads()),
        state_floats_(task_heads_ * (k_.width + v_.width + kMaxLanes) + round_up(task_heads_, kMaxLanes)),
        tile_(choose_tile()),
        tasks_(call.q.size[0] * ceil_div(call.q.size[1], tile_) * groups_ * ceil_div(group_heads_, task_heads_)),
        workers_(runtime.workers(tasks_)),
        progress_(runtime.reserve<Progress>(workers_, tile_)),
        states_(runtime.reserve<float>(workers_, tile_ * state_floats_)),
        weights_(runtime.reserve<float>(workers_, task_heads_ * kFewHeadsStep)),
        staged_(runtime.reserve<float>(
            workers_, k_.in_place && v_.in_place ? 0 : kFewHeadsStep * std::max(k_.width, v_.width))) {}

  void run() const {
    runtime_.run(tasks_, [&](int64_t worker, int64_t number) { attend(worker, task(number)); });
  }

 private:
  // How many entries of a query's list have been read, and how many of them were rows.
  struct Progress {
    int64_t entries, rows;
  };

  // Long visits repay loading a query's heads and sums. Short ones keep their rows in L1.
  int64_t choose_visit() const {
    const int64_t row_bytes = std::max(k_.width, v_.width) * byte_size(k_.keys.rows.dtype);
    return std::clamp<int64_t>(round_up(16384 / row_bytes, 16), group_heads_ > 4 ? 32 : 16, kFewHeadsStep);
  }

  // Splitting a group's heads reads its rows again, so it is only for threads that would be idle.
  int64_t choose_heads() const {
    const int64_t parts = runtime_.threads / (call_.q.size[0] * call_.q.size[1] * groups_);
    return std::min({group_heads_, kMaxFewHeads, round_up(ceil_div(group_heads_, std::max<int64_t>(parts, 1)), 2)});
  }

  // As many queries as fit, while that leaves each thread a few tasks.
  int64_t choose_tile() const {
    const int64_t queries = call_.q.size[1];
    const int64_t to_fit = ceil_div(queries, std::max<int64_t>(kTileBytes / (4 * state_floats_), 1));
    const int64_t to_share = runtime_.threads > 1 ? ceil_div(4 * runtime_.threads, call_.q.size[0] * groups_) : 1;
    return ceil_div(queries, std::max(to_fit, to_share));
  }

  Task task(int64_t number) const {
    const int64_t parts = ceil_div(group_heads_, task_heads_), tiles = ceil_div(call_.q.size[1], tile_);
    // One group's tiles follow each other, last first: under a causal mask it is the slowest.
    const int64_t part = number % parts, tile = number / parts % tiles, group = number / parts / tiles % groups_;
    const Range queries = {0, call_.q.size[1]}, heads = {group * group_heads_, (group + 1) * group_heads_};
    return {number / parts / tiles / groups_, queries.piece(tiles - 1 - tile, tiles, tile_), group,
            heads.piece(part, parts, task_heads_)};
  }

  void attend(int64_t worker, const Task& task) const {
    const int64_t members = task.queries.size();
    for (int64_t member = 0; member < members; ++member) start(worker, task, member);

    Stop pair[2], *stop = pair, *next = pair + 1;
    for (find_stop(worker, task, 0, *stop); stop->count; std::swap(stop, next)) {
      find_stop(worker, task, stop->member + 1, *next);
      const auto visit = [&](const Source& source, const char** rows, const char* const* later) {
        if (!source.in_place) stage_rows(worker, source, stop->count, rows);
        const Dtype dtype = source.in_place ? source.keys.rows.dtype : engine_.operand;
        return Visit{rows, later, stop->count, dtype, source.width, task.heads.size()};
      };
      const Running running = running_of(worker, stop->member);
      float* const weights = weights_[worker];
      engine_.weigh_rows(visit(k_, stop->keys, stop->values), q_of(worker, stop->member), float(call_.scale), running,
                         weights);
      engine_.add_rows(visit(v_, stop->values, (next->count ? next : stop)->keys), weights, running.values);
    }

    for (int64_t member = 0; member < members; ++member) finish(worker, task, member);
  }

  void start(int64_t worker, const Task& task, int64_t member) const {
    const Tensor& q = call_.q;
    const Running running = running_of(worker, member);
    const int64_t heads = task.heads.size();
    for (int64_t h = 0; h < heads; ++h)
      stage({q.at(task.batch, task.queries.begin + member, task.heads.begin + h), k_.columns, q.step(3), q.dtype},
            k_.width, (char*)q_of(worker, member) + h * k_.width * operand_bytes_);
    // Starting from a finite number keeps a head whose logits are all -inf from becoming NaN.
    std::fill_n(running.peaks, heads, -FLT_MAX);
    std::fill_n(running.sums, heads * kMaxLanes, 0.f);
    std::fill_n(running.values, heads * v_.width, 0.f);
    const bool has_request = k_.keys.request(task.batch, task.queries.begin + member) >= 0;
    progress_[worker][member] = {has_request ? 0 : listed_, 0};
  }

  void finish(int64_t worker, const Task& task, int64_t member) const {
    const Running running = running_of(worker, member);
    for (int64_t h = 0; h < task.heads.size(); ++h) {
      const float* lanes = running.sums + h * kMaxLanes;
      write_head(runtime_.kernels, call_, task.batch, task.queries.begin + member, task.heads.begin + h,
                 {running.peaks[h], std::accumulate(lanes, lanes + kMaxLanes, 0.f)},
                 progress_[worker][member].rows ? running.values + h * v_.width : nullptr);
    }
  }

  // The next visit of the first query, from `member` on and round again, that has rows left. It is empty if none has.
  void find_stop(int64_t worker, const Task& task, int64_t member, Stop& stop) const {
    const int64_t members = task.queries.size();
    stop.count = 0;
    for (int64_t turn = 0; turn < members && !stop.count; ++turn, ++member) {
      stop.member = member < members ? member : member - members;
      Progress& progress = progress_[worker][stop.member];
      if (progress.entries == listed_) continue;
      progress.entries += read_list(task, progress.entries, stop);
      progress.rows += stop.count;
    }
    // The last row stands in for those past the end.
    for (int64_t i = stop.count; i && i < visit_rows_; ++i)
      stop.keys[i] = stop.keys[i - 1], stop.values[i] = stop.values[i - 1];
  }

  // Fills a stop with the rows that exist, from entry `first` of its query's list. Returns how many entries it read.
  int64_t read_list(const Task& task, int64_t first, Stop& stop) const {
    const Tensor& indices = call_.indices;
    const int64_t query = task.queries.begin + stop.member, request = k_.keys.request(task.batch, query);
    const int64_t step = indices.step(list_axis_), left = listed_ - first, wanted = visit_rows_;
    const char* const list = indices.at(task.batch, query, list_axis_ == 3 ? task.group : 0) + first * step;
    for (int64_t at = 0; at < wanted * 4; at += 64) __builtin_prefetch(list + 2 * indices.step(1) + at);

    const auto find_all = [&](const Source& source, const char** out) {
      return runtime_.kernels.find_rows(source.page(request, task.group), (const int32_t*)list, wanted, out);
    };
    if (has_plain_lists_ && left >= wanted && find_all(k_, stop.keys) && find_all(v_, stop.values))
      return stop.count = wanted;

    const bool is_wide = indices.dtype == Dtype::i64;
    const std::uint64_t length = k_.keys.count();
    const std::uint32_t tokens = k_.keys.rows.size[1];
    EvenRows keys = {}, values = {};  // the page that the last row was on
    std::uint64_t page_start = length;
    int64_t entry = 0, count = 0;
    for (; entry < left && count < wanted; ++entry) {
      const char* const index = list + entry * step;
      const std::uint64_t position = is_wide ? *(const int64_t*)index : *(const int32_t*)index;
      if (position >= length) continue;
      if (position - page_start >= tokens) {
        const int64_t column = std::uint32_t(position) / tokens, page = k_.keys.page(request, column);
        if (page < 0) continue;
        page_start = column * tokens, keys = k_.page(page, task.group), values = v_.page(page, task.group);
      }
      stop.keys[count] = keys.first + (position - page_start) * keys.step;
      stop.values[count++] = values.first + (position - page_start) * values.step;
    }
    stop.count = count;
    return entry;
  }

  // Points `rows` at copies that are operands, contiguous and padded.
  void stage_rows(int64_t worker, const Source& source, int64_t count, const char** rows) const {
    const Coding coding = source.keys.coding();
    for (int64_t i = 0; i < count; ++i) {
      char* copy = (char*)(staged_[worker] + i * source.width);
      stage({rows[i], source.columns, coding.stride, coding.dtype}, source.width, copy);
      rows[i] = copy;
    }
    std::fill(rows + count, rows + round_up(count, 4), rows[count - 1]);
  }

  void stage(Row row, int64_t width, char* out) const {
    engine_.stage(row, out);
    std::fill(out + row.size * operand_bytes_, out + width * operand_bytes_, 0);
  }

  float* q_of(int64_t worker, int64_t member) const { return states_[worker] + member * state_floats_; }

  Running running_of(int64_t worker, int64_t member) const {
    float *const values = q_of(worker, member) + task_heads_ * k_.width, *const sums = values + task_heads_ * v_.width;
    return {values, sums, sums + task_heads_ * kMaxLanes, v_.width};
  }

  Runtime& runtime_;
  const AttentionCall& call_;
  const Engine& engine_;
  const int64_t operand_bytes_;
  const Source k_, v_;
  const int64_t groups_, group_heads_, list_axis_, listed_;
  const bool has_plain_lists_;
  const int64_t visit_rows_, task_heads_, state_floats_, tile_, tasks_, workers_;
  const Slots<Progress> progress_;
  const Slots<float> states_, weights_, staged_;
};

}  // namespace

void grouped_attention(Runtime& runtime, const AttentionCall& call) {
  const GroupedAttention attention(runtime, call);
  if (runtime.fits()) attention.run();
}

}  // namespace ic
