// Scores for one query with a few heads to a group, where packing the keys would cost more than multiplying them.
// Keys are transposed in registers on their way from memory. Each sum takes the steps that it takes in scores.h,
// so a decode step's scores have the bits of a prefill's.
#pragma once

namespace ic::IC_ISA {

// What a dot product starts from, and what becomes of a vector of them: for the indexer's scores, and for bare dots.
IC_INLINE F start_dots(const Heads& heads, int head, const Totals&) { return splat(heads.terms[head].bias); }
IC_INLINE F start_dots(const Heads&, int, const Dots&) { return F{}; }

template <class Operand, int R, int V>
IC_INLINE void finish_dots(const Heads& heads, const F (&dots)[R][V], int64_t first, const Totals& totals) {
  const Floating<Operand> arithmetic(heads, nullptr);
  IC_UNROLL for (int v = 0; v < V; ++v) {
    F sum = {};
    IC_UNROLL for (int r = 0; r < R; ++r) sum = arithmetic.add(sum, dots[r][v], heads.terms[r], v);
    add_group(totals, first + v * kLanes, sum, heads.factors->offset);
  }
}

template <class Operand, int R, int V>
IC_INLINE void finish_dots(const Heads&, const F (&dots)[R][V], int64_t first, const Dots& out) {
  IC_UNROLL for (int r = 0; r < R; ++r)
    IC_UNROLL for (int v = 0; v < V; ++v) store(out.rows + r * out.stride + first + v * kLanes, dots[r][v]);
}

// The low and the high elements of words of bf16 or fp16.
template <Dtype kStored>
IC_INLINE TwoVectors split_words(U words) {
  if constexpr (kStored == Dtype::bf16) return {(F)(words << 16), (F)(words & 0xffff0000)};
  return {widen_f16(__builtin_convertvector(words, Halves)), widen_f16(__builtin_convertvector(words >> 16, Halves))};
}

template <class Operand, Dtype kStored, int R, class Out>
void scan_keys(const Heads& heads, const Key* keys, Ahead& ahead, const Out& out) {
  constexpr bool kSplit = kStored != Operand::kDtype;  // a stored word is then two operands
  constexpr int V = 2;  // two sets of sums hide a multiply-add's latency
  constexpr int64_t kKeys = V * kLanes;
  const int64_t bytes = ahead.bytes, padded = heads.padded;
  // The next block is fetched as fast as this one is read. Several streams, each in the order of memory, beat one.
  constexpr int64_t kStreams = kKeys * sizeof(Quad) / 64, kStreamKeys = kScoreBlock / kStreams;
  const Key* const next_block = ahead.end - ahead.next == kScoreBlock ? ahead.next : keys;
  const Key *fetching = next_block, *const last = next_block + kStreamKeys - 1;
  int64_t fetched = 0;  // bytes of that key

  for (int64_t first = 0; first < kScoreBlock; first += kKeys) {
    F dots[R][V];
    IC_UNROLL for (int r = 0; r < R; ++r)
      IC_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = start_dots(heads, r, out);
    const float* query = heads.rows;
    const Key* const next_keys = first + kKeys < kScoreBlock ? keys + first + kKeys : next_block;
    for (int64_t at = 0; at < bytes; at += sizeof(Quad), query += kSplit ? 8 : 4) {
      IC_UNROLL for (int64_t i = 0; i < kStreams; ++i) __builtin_prefetch(fetching[i * kStreamKeys].data + fetched);
      fetched += 64;
      if (fetched >= bytes && fetching < last) fetched = 0, ++fetching;
      // A block outgrows L1, so each key's next line is fetched again from L2: a quarter of the keys at each step.
      const bool is_last_line = at + 64 >= bytes;
      const Key* quarter = (is_last_line ? next_keys : keys + first) + at / sizeof(Quad) % 4 * (kKeys / 4);
      IC_UNROLL for (int64_t i = 0; i < kKeys / 4; ++i)
        __builtin_prefetch(quarter[i].data + (is_last_line ? 0 : at + 64));
      IC_UNROLL for (int v = 0; v < V; ++v) {
        const float* words = in_register(query);
        const auto multiply = [&](F column, int word) {
          IC_UNROLL for (int r = 0; r < R; ++r)
            dots[r][v] = Operand::multiply_add(column, (F)splat(load<int32_t>(words + r * padded + word)), dots[r][v]);
        };
        F columns[4];
        load_columns([&](int lane) { return keys[first + v * kLanes + lane].data + at; }, columns);
        IC_UNROLL for (int i = 0; i < 4; ++i) {
          if constexpr (kSplit) {
            const TwoVectors pair = split_words<kStored>((U)columns[i]);
            multiply(pair.first, 2 * i), multiply(pair.second, 2 * i + 1);
          } else {
            multiply(columns[i], i);
          }
        }
      }
    }
    finish_dots<Operand>(heads, dots, first, out);
  }
}

template <class Operand, class Out>
void scan(const Heads& heads, Dtype dtype, const Key* keys, Ahead& ahead, const Out& out) {
  with_constant<kMaxScanHeads>(heads.per_query, [&](auto rows) {
    if constexpr (Operand::kPerWord == 1) {
      if (dtype == Dtype::bf16) return scan_keys<Operand, Dtype::bf16, rows.value>(heads, keys, ahead, out);
      if (dtype == Dtype::f16) return scan_keys<Operand, Dtype::f16, rows.value>(heads, keys, ahead, out);
    }
    scan_keys<Operand, Operand::kDtype, rows.value>(heads, keys, ahead, out);
  });
}

}  // namespace ic::IC_ISA
