// The functions of include/indexcache.h.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "checks.h"
#include "instruction_sets.h"

struct indexcache_context {
  const ic::Kernels* kernels;
  int64_t threads;
  indexcache_parallel_for parallel_for;
  void* pool;
  char* scratch;
  int64_t capacity;
  ic::Message error;
};

namespace ic {
namespace {

// Host::parallel_for has torch's signature, which has no place for a pool. Only an op's own thread calls it.
thread_local const indexcache_context* running;

int32_t run_on_pool(int64_t /*begin*/, int64_t end, int64_t /*grain*/, void (*body)(int64_t, int64_t, void*),
                    void* context) {
  auto one = [=](int64_t worker) { body(worker, worker + 1, context); };
  const auto call = [](int64_t worker, void* task) { (*(decltype(one)*)task)(worker); };
  const indexcache_context* const mine = running;
  mine->parallel_for(mine->pool, end, call, &one);
  running = mine;  // while it waits, a work-stealing pool may give this thread another context's op
  return 0;
}

// `describe` makes the op's call from checked arguments. The op runs once there is enough scratch.
template <class Call, class Describe>
indexcache_status run(indexcache_context* context, void (*op)(Runtime&, const Call&), Describe describe) {
  if (!context) return INDEXCACHE_INVALID_ARGUMENT;
  Checks checks(context->error);
  const Call call = describe(checks);
  if (!checks.passed()) return INDEXCACHE_INVALID_ARGUMENT;

  const Host host = {context->parallel_for ? run_on_pool : nullptr, nullptr, nullptr, nullptr};
  running = context;
  while (true) {
    Runtime runtime(*context->kernels, context->threads, host, context->scratch, context->capacity);
    op(runtime, call);
    if (runtime.fits()) return INDEXCACHE_OK;
    // The spare eighth keeps a growing cache from allocating at every token.
    const int64_t wanted = round_up(runtime.result() + runtime.result() / 8, 64);
    std::free(context->scratch);
    context->scratch = runtime.result() > 0 ? (char*)std::aligned_alloc(64, wanted) : nullptr;
    context->capacity = context->scratch ? wanted : 0;
    if (!checks.require(context->scratch, "there is not enough memory for this call")) return INDEXCACHE_OUT_OF_MEMORY;
  }
}

Tensor queries_of(Checks& checks, const indexcache_tensor* q) { return checks.input("q", q, kFloats, {0, 0, 0, 0}); }

float checked_scale(Checks& checks, float scale) {
  checks.require(std::isfinite(scale), "scale must be finite");
  return scale;
}

// The kernels for a single group of keys take them as [pages, keys, D].
Keys without_lone_group(Keys keys) {
  Tensor& rows = keys.rows;
  if (rows.size[2] == 1) rows.size[2] = rows.size[3], rows.stride[2] = 1, rows.size[3] = rows.stride[3] = 0;
  return keys;
}

Indexer indexer_of(Checks& checks, const indexcache_tensor* q, const indexcache_cache* cache,
                   const indexcache_tensor* weights, const indexcache_range* visible) {
  Indexer in = {};
  in.q = queries_of(checks, q);
  in.weights = checks.input("weights", weights, kFloats, {in.q.size[0], in.q.size[1], in.q.size[2]});
  in.visible = checks.visibility(visible, in.q);
  in.k = without_lone_group(checks.keys(cache, in.q));
  return in;
}

Tensor scores_of(Checks& checks, const indexcache_tensor* scores, const Tensor& q, const Keys& keys) {
  return checks.output("scores", scores, {INDEXCACHE_F32}, {q.size[0], q.size[1], keys.count()});
}

Selection selection_of(Checks& checks, const indexcache_tensor* indices, const Tensor& queries) {
  return {checks.output("indices", indices, {INDEXCACHE_I32}, {queries.size[0], queries.size[1], 0}), 0, false};
}

AttentionCall attention_of(Checks& checks, const indexcache_attention& given) {
  AttentionCall call = {};
  call.q = queries_of(checks, &given.q);
  const auto [batch, queries, heads, head_dim] = call.q.size;
  call.kv = checks.keys(&given.cache, call.q);
  const int64_t* const rows = call.kv.rows.size;
  call.v = checks.optional("values", given.values, kCacheTypes, {rows[0], rows[1], rows[2], 0});
  if (!call.v.data) call.kv = without_lone_group(call.kv);
  call.indices = checks.input("indices", &given.indices, {INDEXCACHE_I32}, {batch, queries, 0});
  call.scale = checked_scale(checks, given.scale);
  call.sink = checks.optional("sinks", given.sinks, {INDEXCACHE_F32}, {heads});
  const int64_t v_dim = call.v.size[3];
  call.out = checks.output("out", &given.out, {INDEXCACHE_F32, INDEXCACHE_BF16}, {batch, queries, heads, v_dim});
  checks.require(call.v.data || call.out.size[3] <= head_dim, "without values, out cannot be wider than the keys");
  if (is_given(given.lse)) call.lse = checks.output("lse", &given.lse, {INDEXCACHE_F32}, {batch, queries, heads});
  return call;
}

}  // namespace
}  // namespace ic

using namespace ic;

indexcache_tensor indexcache_contiguous(void* data, indexcache_type type, int64_t size0, int64_t size1, int64_t size2,
                                        int64_t size3) {
  indexcache_tensor tensor = {data, type, {size0, size1, size2, size3}, {}};
  if (type < INDEXCACHE_F32 || type > INDEXCACHE_Q8_0) return tensor;  // which every op refuses
  const int last = (size1 != 0) + (size2 != 0) + (size3 != 0);
  std::uint64_t bytes = row_bytes(dtype_of(type), int32_t(tensor.shape[last]));
  for (int axis = last - 1; axis >= 0; bytes *= tensor.shape[axis--]) tensor.strides[axis] = bytes;
  return tensor;
}

indexcache_context* indexcache_create() {
  auto* const context = (indexcache_context*)std::calloc(1, sizeof(indexcache_context));
  if (!context) return nullptr;
  for (const InstructionSet& set : kSets)
    if (set.supported()) context->kernels = set.kernels;
  context->threads = 1;
  return context;
}

void indexcache_destroy(indexcache_context* context) {
  if (context) std::free(context->scratch);
  std::free(context);
}

const char* indexcache_error(const indexcache_context* context) {
  return context ? context->error : "the context is null";
}

indexcache_status indexcache_set_threads(indexcache_context* context, int64_t threads,
                                         indexcache_parallel_for parallel_for, void* pool) {
  if (!context) return INDEXCACHE_INVALID_ARGUMENT;
  Checks checks(context->error);
  checks.require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096, not %lld", (long long)threads);
  if (!checks.require(threads == 1 || parallel_for, "several threads need a parallel_for"))
    return INDEXCACHE_INVALID_ARGUMENT;
  context->threads = threads, context->parallel_for = parallel_for, context->pool = pool;
  return INDEXCACHE_OK;
}

const char* indexcache_instruction_set(const indexcache_context* context) {
  return context ? context->kernels->name : "";
}

indexcache_status indexcache_set_instruction_set(indexcache_context* context, const char* name) {
  if (!context) return INDEXCACHE_INVALID_ARGUMENT;
  const InstructionSet* const set = std::find_if(std::begin(kSets), std::end(kSets), [&](const InstructionSet& set) {
    return name && !std::strcmp(set.kernels->name, name) && set.supported();
  });
  Checks checks(context->error);
  if (!checks.require(set != std::end(kSets), "this CPU has no instruction set named '%s'", name ? name : ""))
    return INDEXCACHE_INVALID_ARGUMENT;
  context->kernels = set->kernels;
  return INDEXCACHE_OK;
}

indexcache_status indexcache_index_scores(indexcache_context* context, const indexcache_tensor* q,
                                          const indexcache_cache* cache, const indexcache_tensor* weights,
                                          const indexcache_range* visible, const indexcache_tensor* scores) {
  return run(context, index_scores, [&](Checks& checks) {
    const Indexer in = indexer_of(checks, q, cache, weights, visible);
    return ScoresCall{in, scores_of(checks, scores, in.q, in.k)};
  });
}

indexcache_status indexcache_pooled_scores(indexcache_context* context, const indexcache_tensor* q,
                                           const indexcache_cache* cache, float scale, const indexcache_range* visible,
                                           const indexcache_tensor* scores) {
  return run(context, pooled_scores, [&](Checks& checks) {
    const Tensor queries = queries_of(checks, q);
    const Keys keys = checks.keys(cache, queries);
    return PooledCall{queries, checks.visibility(visible, queries), scores_of(checks, scores, queries, keys), keys,
                      checked_scale(checks, scale)};
  });
}

indexcache_status indexcache_topk(indexcache_context* context, const indexcache_tensor* scores,
                                  const indexcache_range* visible, const indexcache_tensor* indices) {
  return run(context, topk, [&](Checks& checks) {
    const Tensor rows = checks.input("scores", scores, kFloats, {0, 0, 0});
    return TopkCall{rows, checks.visibility(visible, rows), selection_of(checks, indices, rows)};
  });
}

indexcache_status indexcache_select(indexcache_context* context, const indexcache_tensor* q,
                                    const indexcache_cache* cache, const indexcache_tensor* weights,
                                    const indexcache_range* visible, const indexcache_tensor* indices) {
  return run(context, ic::select, [&](Checks& checks) {
    const Indexer in = indexer_of(checks, q, cache, weights, visible);
    return SelectCall{in, selection_of(checks, indices, in.q), Certify::where_it_pays, {}};
  });
}

indexcache_status indexcache_sparse_attention(indexcache_context* context, const indexcache_attention* attention) {
  return run(context, sparse_attention, [&](Checks& checks) {
    return checks.require(attention, "the attention is null") ? attention_of(checks, *attention) : AttentionCall{};
  });
}
