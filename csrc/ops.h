// The ops and their arguments, in the order in which backends/cpu.py packs them.
// Python or checks.h has checked the shapes: no axis is empty, and every output is contiguous.
#pragma once

#include "keys.h"

namespace ic {

struct Indexer {
  Tensor q, weights;  // [B,T,H,D], [B,T,H]
  Visibility visible;
  Tensor bias, candidates;  // [B,T,H] and [B,T,C], or absent
  Keys k;
  int64_t int8;

  int64_t rows() const { return q.size[0] * q.size[1]; }
};

struct Selection {
  Tensor out;  // int32 [B,T,top_k]
  int64_t offset, best_first;
};

struct ScoresCall {
  Indexer indexer;
  Tensor out;  // fp32 [B,T,S] or [B,T,C]
};

struct PooledCall {
  Tensor q;  // [B,T,H,D]
  Visibility visible;
  Tensor out;  // fp32 [B,T,S]
  Keys k;
  double scale;
};

struct TopkCall {
  Tensor scores;  // [B,T,S]
  Visibility visible;
  Selection selection;
};

// Mirrored by _CERTIFY and Tally in backends/cpu.py.
enum class Certify : int64_t { where_it_pays, always, never, always_finely };
enum class Tally { certified_rows, fallback_rows, rescored_keys };

struct SelectCall {
  Indexer indexer;
  Selection selection;
  Certify certify;
  Tensor tally;  // int64, with a count to add to for each of Tally; or absent
};

struct AttentionCall {
  Tensor q, indices;  // [B,T,H,D], and [B,T,K] or [B,T,G,K]
  Tensor sink;        // fp32 [H], or absent
  Tensor out, lse;    // fp32 or bf16 [B,T,H,v_dim], fp32 [B,T,H] or absent
  Tensor v;           // in the shape of the keys but for the last size, or absent
  Tensor max_logits;  // as lse, or absent
  Keys kv;
  double scale;

  Keys values() const { return v.data ? Keys{v, kv.table, kv.requests, kv.format, v.size[kv.last_axis()], 0} : kv; }
};

struct PeakFlopsCall {
  Tensor out;  // int64 [tasks]: the multiply-adds that each did
  int64_t operand_bytes, rounds;
};

void index_scores(Runtime& runtime, const ScoresCall& call);
void pooled_scores(Runtime& runtime, const PooledCall& call);
void topk(Runtime& runtime, const TopkCall& call);
void select(Runtime& runtime, const SelectCall& call);
void sparse_attention(Runtime& runtime, const AttentionCall& call);
void grouped_attention(Runtime& runtime, const AttentionCall& call);  // the part of it with groups or `v`

}  // namespace ic
