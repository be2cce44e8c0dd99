// Indexer scores: sum over heads of weight * relu(dot + bias). Keys lie along the lanes and heads are broadcast, so
// any number of heads fills the vectors, and the heads are added in their own order whatever the vector width.
// A tile's rows are the heads of neighbouring queries, so two heads to a group fill it as well as 64 do.
//
// An Arithmetic (Floating here, Integer in int8.h) says how rows become operands and how dot products add up.
#pragma once

namespace ic::IC_ISA {

constexpr int64_t kPanelKeys = kTileVectors * kLanes;

// A key as a row of operands, in place or in scratch, and a factor for its score.
struct Decoded {
  const char* row;
  float scale;
};

// Where head `head` of the query at which `first` starts is kept.
IC_INLINE int64_t slot_of(const Heads& first, const Query& query, int64_t head) {
  return head / first.per_query * query.group_slots + head % first.per_query;
}

template <class FloatOperand>
struct Floating {
  using Operand = FloatOperand;
  static constexpr std::uint32_t kKeyFlip = 0;

  // A dot product starts from its bias, which so costs nothing.
  static void prepare(const Query& query, float* scratch, const Heads& out) {
    const int64_t count = query.weights.size;
    float *weights = scratch, *bias = scratch + count;
    Fp32::stage(query.weights, (char*)weights);
    if (query.bias.data) Fp32::stage(query.bias, (char*)bias);
    Row head = query.first_head;
    for (int64_t h = 0; h < count; ++h, head.data += query.head_step) {
      const int64_t slot = slot_of(out, query, h);
      Operand::stage(head, (char*)(out.rows + slot * out.padded));
      out.terms[slot] = {weights[h], query.bias.data ? bias[h] : 0.f, 0, 0};
    }
    *out.factors = {1, -0.f};
  }

  // Whether keys are stored as whole words of operands.
  static IC_INLINE bool is_operands(Coding coding) {
    return coding.format == Format::plain && coding.dtype == Operand::kDtype &&
           coding.stride * Operand::kPerWord == 4 && coding.size % Operand::kPerWord == 0;
  }

  static IC_INLINE Decoded decode(Coding coding, Key key, char* out, float*) {
    if (coding.format == Format::fp8) {
      // The codes are exact as operands. Only the scale's sign must pass through ReLU.
      const float scale = load<float>(key.scales);
      put_e4m3<Operand>(key.data, 0, coding.size, __builtin_copysignf(1, scale), out);
      return {out, __builtin_fabsf(scale)};
    }
    if (coding.format == Format::mxfp4)
      put_mxfp4<Operand>(key, coding.size, out);
    else if (is_operands(coding))
      return {key.data, 1};
    else
      Operand::stage({key.data, coding.size, coding.stride, coding.dtype}, out);
    return {out, 1};
  }

  Floating(const Heads&, const float* /*key_scales*/) {}
  IC_INLINE F start(const Term& term) const { return splat(term.bias); }
  // x - x is 0 for a finite x and NaN otherwise, so ReLU does not hide a dot product of -inf.
  IC_INLINE F add(F sum, F dot, const Term& term, int /*vector*/) const {
    return fma(max(dot, dot - dot), splat(term.weight), sum);
  }
  IC_INLINE F total(F sum, F key_scales, float) const { return sum * key_scales; }
};

// For a bias with "fp8" keys, whose scale must meet each dot product before the bias does.
template <class FloatOperand>
struct ScaledFloating : Floating<FloatOperand> {
  const float* key_scales;

  ScaledFloating(const Heads& heads, const float* key_scales)
      : Floating<FloatOperand>(heads, key_scales), key_scales(key_scales) {}
  IC_INLINE F start(const Term&) const { return F{}; }
  IC_INLINE F add(F sum, F dot, const Term& term, int vector) const {
    const F biased = fma(dot, load<F>(key_scales + vector * kLanes), splat(term.bias));
    return Floating<FloatOperand>::add(sum, biased, term, vector);
  }
  IC_INLINE F total(F sum, F, float) const { return sum; }
};

// A key that is missing scores NaN.
template <class Arithmetic>
IC_INLINE Decoded decode_or_nan(Coding coding, Key key, char* out, float* scratch) {
  if (key.data) return Arithmetic::decode(coding, key, out, scratch);
  __builtin_memset(out, 0, ceil_div(coding.size, Arithmetic::Operand::kPerWord) * 4);
  return {out, __builtin_nanf("")};
}

// Word 0 of the vector of keys that starts at key `first`.
IC_INLINE F* panel_column(const Block& block, int64_t first) {
  return (F*)(block.words + first / kPanelKeys * kPanelKeys * block.padded) + first % kPanelKeys / kLanes;
}

// Lays the block out as panels [word][kTileVectors].
template <class Arithmetic>
void pack_keys(Coding coding, const Key* keys, int64_t count, const Block& out) {
  const int64_t bytes = coding.size * 4 / Arithmetic::Operand::kPerWord, padded = out.padded;
  float* const scratch = out.scratch;
  for (int64_t first = 0; first < round_up(count, kPanelKeys); first += kLanes) {
    const char* rows[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      const Decoded key = decode_or_nan<Arithmetic>(coding, first + i < count ? keys[first + i] : Key{},
                                                    (char*)(scratch + i * padded), scratch + kLanes * padded);
      rows[i] = key.row, out.scales[first + i] = key.scale;
    }
    transpose_rows<kTileVectors, Arithmetic::kKeyFlip>(rows, bytes, panel_column(out, first));
  }
}

IC_INLINE void fetch_some(Ahead& ahead, int64_t keys) {
  for (; keys > 0 && ahead.next < ahead.end; --keys, ++ahead.next) {
    for (int64_t i = 0; i < ahead.bytes; i += 64) __builtin_prefetch(ahead.next->data + i);
    __builtin_prefetch(ahead.next->scales);
  }
}

// Adds one group's part to a vector of scores.
IC_INLINE void add_group(const Totals& totals, int64_t at, F part, float offset) {
  F total = totals.is_first_group ? part : load<F>(totals.scores + at) + part;
  if (totals.is_last_group) {
    total += offset;
    total = select(total - total == 0, total, splat(-__builtin_inff()));
  }
  store(totals.scores + at, total);
}

// How far the tiles have come down one panel.
struct Progress {
  int64_t row, heads_left;  // the next row, and those that its query has left
  F (*sums)[kTileVectors];  // that query's, with the later queries' after it
};

// A tile fetches `keys` keys for every `words` words. A burst would fill the core's miss buffers and stall it.
struct Pace {
  int64_t words, keys;
};

// Adds the next R rows to their queries' sums over one panel of keys.
template <class Arithmetic, int R>
IC_INLINE void score_tile(const Arithmetic& arithmetic, const Heads& heads, const F* panel, int64_t words, Pace pace,
                          Ahead& ahead, Progress& progress) {
  constexpr int V = kTileVectors;
  const int64_t padded = heads.padded;
  const float* rows = heads.rows + progress.row * padded;
  const Term* terms = heads.terms + progress.row;
  const auto word = [&](int r, int64_t w) { return rows + r * padded + w; };
  typename Arithmetic::Operand::Sum dots[R][V];
  IC_UNROLL for (int r = 0; r < R; ++r) IC_UNROLL for (int v = 0; v < V; ++v) dots[r][v] = arithmetic.start(terms[r]);
  const int64_t step = ahead.next < ahead.end ? pace.words : words;
  for (int64_t begin = 0; begin < words; begin += step) {
    fetch_some(ahead, pace.keys);
    accumulate<typename Arithmetic::Operand>(dots, word, panel, begin, min(begin + step, words));
  }

  F sums[V];
  IC_UNROLL for (int v = 0; v < V; ++v) sums[v] = (*progress.sums)[v];
  IC_UNROLL for (int r = 0; r < R; ++r) {
    IC_UNROLL for (int v = 0; v < V; ++v) sums[v] = arithmetic.add(sums[v], dots[r][v], terms[r], v);
    if (--progress.heads_left) continue;
    IC_UNROLL for (int v = 0; v < V; ++v) (*progress.sums)[v] = sums[v], sums[v] = F{};
    ++progress.sums, progress.heads_left = heads.per_query;
  }
  IC_UNROLL for (int v = 0; v < V; ++v) (*progress.sums)[v] = sums[v];
  progress.row += R;
}

template <class Arithmetic>
void score(const Heads& heads, const Block& block, int64_t keys, Ahead& ahead, const Totals& totals) {
  const int64_t words = ceil_div(heads.head_dim, Arithmetic::Operand::kPerWord), rows = heads.queries * heads.per_query;
  // Tiles of nearly equal height, since a last one of one or two rows would not fill the pipes.
  const int64_t tiles = ceil_div(rows, 6), height = rows / tiles, taller = rows % tiles;
  const int64_t keys_per_tile = ceil_div(kPanelKeys, tiles), steps = min(keys_per_tile, ceil_div(words, 4));
  const Pace pace = {ceil_div(words, steps), ceil_div(keys_per_tile, steps)};

  for (int64_t first = 0; first < keys; first += kPanelKeys) {
    const F* panel = (const F*)(block.words + first * block.padded);
    const Arithmetic arithmetic(heads, block.scales + first);
    F sums[kMaxQueries + 1][kTileVectors];
    IC_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[0][v] = F{};
    Progress progress = {0, heads.per_query, sums};
    for (int64_t tile = 0; tile < tiles; ++tile)
      with_constant<6>(height + (tile < taller), [&](auto tile_rows) {
        score_tile<Arithmetic, tile_rows.value>(arithmetic, heads, panel, words, pace, ahead, progress);
      });
    for (int64_t query = 0; query < heads.queries; ++query)
      IC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t key = first + v * kLanes;
        const F part = arithmetic.total(sums[query][v], load<F>(block.scales + key), heads.factors[query].scale);
        add_group(totals, query * kScoreBlock + key, part, heads.factors[query].offset);
      }
  }
}

}  // namespace ic::IC_ISA
