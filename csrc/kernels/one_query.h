// Scores for one query with many heads, where no other query shares the cost of packing the keys. Here the heads lie
// along the lanes and keys are broadcast from where they are, so only the dot products are transposed. Each sum takes
// the steps that it takes in scores.h, so a decode step's scores have the bits of a prefill's.
#pragma once

namespace ic::IC_ISA {

// Adds up to kLanes heads, in order, to the sums of kLanes keys. `dots` is [key][V].
template <class Arithmetic, int V>
IC_INLINE F add_heads(const Arithmetic& arithmetic, F sum, const F* dots, const Term* terms, int64_t heads) {
  F square[kLanes];
  IC_UNROLL for (int key = 0; key < kLanes; ++key) square[key] = dots[key * V];
  transpose(square);
  IC_UNROLL for (int head = 0; head < kLanes; ++head)
    if (head < heads) sum = arithmetic.add(sum, square[head], terms[head], 0);
  return sum;
}

template <class Operand>
void score_one_query(const Heads& heads, HeadPanels panels, Coding coding, const Key* keys, int64_t count,
                     bool is_whole, const Block& scratch, Ahead ahead, const Totals& totals) {
  using Arithmetic = Floating<Operand>;
  const Arithmetic arithmetic(heads, nullptr);
  const bool in_place = is_whole && Arithmetic::is_operands(coding);
  Key decoded[kScoreBlock];
  const Key* const rows = in_place ? keys : decoded;
  const Key* const next = ahead.end - ahead.next == kScoreBlock ? ahead.next : rows;

  for (int64_t first = 0; first < count; first += kLanes) {
    for (int64_t i = first; !in_place && i < first + kLanes; ++i) {
      char* const row = (char*)(scratch.scratch + (i - first) * scratch.padded);
      const Decoded key = decode_or_nan<Arithmetic>(coding, i < count ? keys[i] : Key{}, row, nullptr);
      decoded[i].data = key.row, scratch.scales[i] = key.scale;
    }
    F sum = {};
    for_each_panel(ceil_div(heads.per_query, kLanes), [&](auto vectors, int64_t first_vector) {
      // Eight keys where their sums fit in half of the registers, and four otherwise.
      constexpr int V = vectors.value, R = 2 * V <= kTileVectors && kLanes >= 8 ? 8 : 4;
      F dots[kLanes][V];
      for (int i = 0; i < kLanes; i += R) {
        F tile[R][V];
        dot_tile<Operand>(tile, rows + first + i, next + first + i, query_panel(panels, first_vector), panels.words);
        IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < V; ++v) dots[i + r][v] = tile[r][v];
      }
      for (int64_t v = 0, head = first_vector * kLanes; v < V; ++v, head += kLanes)
        sum = add_heads<Arithmetic, V>(arithmetic, sum, &dots[0][v], heads.terms + head, heads.per_query - head);
    });
    const F scales = in_place ? splat(1.f) : load<F>(scratch.scales + first);
    add_group(totals, first, arithmetic.total(sum, scales, 1), heads.factors->offset);
  }
}

}  // namespace ic::IC_ISA
