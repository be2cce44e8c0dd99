/* The C interface to indexcache's CPU kernels: DeepSeek Sparse Attention's indexer, an exact top-k, and attention over
 * the selected keys. Link with -lindexcache. docs/reference/c.md has an example.
 *
 * Shapes use B for the batch, T for queries, S for keys, H for heads, G for groups of heads that share a key, D for a
 * head's size and K for a query's selected keys.
 *
 * Every op checks its arguments, and writes nothing if it returns an error. A row's result has the same bits whatever
 * the other rows and the number of threads. Outputs must be contiguous, and must not overlap an input.
 */
#ifndef INDEXCACHE_H
#define INDEXCACHE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define INDEXCACHE_API __attribute__((visibility("default")))

typedef enum {
  INDEXCACHE_OK = 0,
  INDEXCACHE_INVALID_ARGUMENT = 1,
  INDEXCACHE_OUT_OF_MEMORY = 2,
} indexcache_status;

typedef enum {
  INDEXCACHE_F32 = 0,
  INDEXCACHE_BF16 = 1,
  INDEXCACHE_F16 = 2,
  INDEXCACHE_I32 = 3,
  INDEXCACHE_Q8_0 = 4, /* keys and values only: blocks of an fp16 scale and 32 int8 codes, as in GGUF */
} indexcache_type;

/* A view of the caller's memory. An optional tensor is left out by zeroing it. */
typedef struct {
  void* data;
  int32_t type;       /* an indexcache_type */
  int64_t shape[4];   /* outermost first, each from 1 to 2^31 - 1, and then zeros for the axes that it lacks */
  int64_t strides[3]; /* in bytes, of every axis but the last, which is contiguous */
} indexcache_tensor;

/* A contiguous tensor. Give zero for the last sizes if it has fewer than four axes. */
INDEXCACHE_API indexcache_tensor indexcache_contiguous(void* data, indexcache_type type, int64_t size0, int64_t size1,
                                                       int64_t size2, int64_t size3);

/* A cache, which is read in place. */
typedef struct {
  /* [B,S,G,D], or [pages, keys in a page, G, D] with a block table. F32, BF16, F16 or Q8_0. */
  indexcache_tensor keys;
  /* Optional, I32 [requests, pages of a request]. A page that does not exist, such as -1, holds no keys. */
  indexcache_tensor block_table;
  /* Optional, I32 [B,T]: the request of each query, which by default is its batch entry. */
  indexcache_tensor requests;
} indexcache_cache;

/* A query sees the keys from its start up to, but not including, its end. Each is optional, and I32 [B,T]. */
typedef struct {
  indexcache_tensor starts, ends;
} indexcache_range;

/* Holds scratch memory, the choice of threads and the last error. One op at a time may use it. */
typedef struct indexcache_context indexcache_context;

/* Returns null if there is no memory. The context starts with one thread, and this CPU's best instruction set. */
INDEXCACHE_API indexcache_context* indexcache_create(void);
INDEXCACHE_API void indexcache_destroy(indexcache_context* context);

/* What was wrong with the last call that failed, in one line. It lasts until the context's next call. */
INDEXCACHE_API const char* indexcache_error(const indexcache_context* context);

/* Calls task(i, argument) once for each i below `count`, which is at most the number of threads, and returns when all
 * have. They may run in any order, on any threads. */
typedef void (*indexcache_parallel_for)(void* pool, int64_t count, void (*task)(int64_t, void*), void* argument);

/* Lends the caller's threads to the ops. The library starts none of its own. */
INDEXCACHE_API indexcache_status indexcache_set_threads(indexcache_context* context, int64_t threads,
                                                        indexcache_parallel_for parallel_for, void* pool);

/* Such as "avx2", "avx512_bf16" or "neon". Setting one that this CPU or build lacks is an error. */
INDEXCACHE_API const char* indexcache_instruction_set(const indexcache_context* context);
INDEXCACHE_API indexcache_status indexcache_set_instruction_set(indexcache_context* context, const char* name);

/* scores[b,t,s] = sum over h of weights[b,t,h] * relu(q[b,t,h] . keys[s, the group of h])
 *
 * `q` is [B,T,H,D] and `weights` [B,T,H], in F32, BF16 or F16. `scores` is F32 [B,T,S], with -inf for a key that the
 * query does not see, and for a score that is not finite. `visible` may be null. */
INDEXCACHE_API indexcache_status indexcache_index_scores(indexcache_context* context, const indexcache_tensor* q,
                                                         const indexcache_cache* cache,
                                                         const indexcache_tensor* weights,
                                                         const indexcache_range* visible,
                                                         const indexcache_tensor* scores);

/* scores[b,t,s] = sum over h of softmax over s of (scale * q[b,t,h] . keys[s, the group of h])
 *
 * The score for a model that has no indexer. The arguments are as above. */
INDEXCACHE_API indexcache_status indexcache_pooled_scores(indexcache_context* context, const indexcache_tensor* q,
                                                          const indexcache_cache* cache, float scale,
                                                          const indexcache_range* visible,
                                                          const indexcache_tensor* scores);

/* Fills `indices`, I32 [B,T,K], with the positions of the K best finite scores that each query sees, in ascending
 * order, and then with -1. Of equal scores the earlier wins. `scores` is [B,T,S], in F32, BF16 or F16. */
INDEXCACHE_API indexcache_status indexcache_topk(indexcache_context* context, const indexcache_tensor* scores,
                                                 const indexcache_range* visible, const indexcache_tensor* indices);

/* The top-k of the index scores, without holding all of them. */
INDEXCACHE_API indexcache_status indexcache_select(indexcache_context* context, const indexcache_tensor* q,
                                                   const indexcache_cache* cache, const indexcache_tensor* weights,
                                                   const indexcache_range* visible, const indexcache_tensor* indices);

typedef struct {
  indexcache_tensor q; /* [B,T,H,D], in F32, BF16 or F16 */
  indexcache_cache cache;
  /* Optional, shaped as the keys but for the last size. Without it, a key's first V columns are its value. */
  indexcache_tensor values;
  /* I32 [B,T,K]. An entry that names no key, such as -1, is skipped, and one that is repeated counts each time. */
  indexcache_tensor indices;
  float scale;
  indexcache_tensor sinks; /* optional, F32 [H]: a logit that joins each head's softmax and has no value */
  indexcache_tensor out;   /* F32 or BF16 [B,T,H,V]. A query with no keys gets zeros. */
  indexcache_tensor lse;   /* optional, F32 [B,T,H]: the log of the sum of exp(logit), without the sink */
} indexcache_attention;

/* Softmax attention over each query's listed keys. */
INDEXCACHE_API indexcache_status indexcache_sparse_attention(indexcache_context* context,
                                                             const indexcache_attention* attention);

#ifdef __cplusplus
}
#endif

#endif
