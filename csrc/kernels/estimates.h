// Scores estimated in integers, and the bound on their error. docs/internals/selection.md proves the bound for exactly these
// steps and constants, so change the two together.
#pragma once

namespace ic::IC_ISA {

#ifdef IC_NARROWEST_CODES
namespace estimates {

constexpr float kMaxMagnitude = 0x1p20f;  // of an element, a weight or a key's scale; nothing overflows below it
constexpr float kMinAmax = 0x1p-30f;

// The largest code: all that a byte holds, or as much of 12 bits as keeps a dot product within int32.
template <class Codes>
IC_INLINE float code_levels(int64_t head_dim) {
  return Codes::kPerWord == 4 ? 127 : min(4095, int64_t(__builtin_sqrt(double(INT32_MAX / head_dim))));
}

// The Arithmetic for scores.h. Only the dot products are integers; the heads are added in fp32.
template <class Codes>
struct Estimate {
  using Operand = Codes;

  Estimate(const Heads&, const float* /*key_scales*/) {}
  IC_INLINE I start(const Term& term) const { return splat(term.start); }
  IC_INLINE F add(F sum, I dot, const Term& term, int /*vector*/) const {
    return fma(__builtin_convertvector(max(dot, I{}), F), splat(term.weight), sum);
  }
  IC_INLINE F total(F sum, F key_scales, float) const { return sum * key_scales; }
};

// Rounds a vector of keys, whose fp32 elements lie kTileVectors apart, into words of codes in the same place.
template <class Codes>
IC_INLINE void round_keys(F* elements, int64_t size, float* scales, float* residuals, float* norms) {
  constexpr int kBits = 32 / Codes::kPerWord;
  const int64_t words = ceil_div(size, Codes::kPerWord);
  for (int64_t i = size; i < words * Codes::kPerWord; ++i) elements[i * kTileVectors] = F{};
  const auto element = [&](int64_t word, int i) { return elements[(word * Codes::kPerWord + i) * kTileVectors]; };

  // As integers, magnitudes order as the floats do, and NaN is the greatest.
  I largest[Codes::kPerWord] = {(I)splat(kMinAmax)};
  for (int64_t w = 0; w < words; ++w)
    IC_UNROLL for (int i = 0; i < Codes::kPerWord; ++i) largest[i] = max(largest[i], (I)element(w, i) & 0x7fffffff);
  IC_UNROLL for (int i = 1; i < Codes::kPerWord; ++i) largest[0] = max(largest[0], largest[i]);
  const float levels = code_levels<Codes>(size);
  const F amax = (F)largest[0], factor = levels / amax;

  F residual_squares[Codes::kPerWord] = {}, code_squares[Codes::kPerWord] = {};
  for (int64_t w = 0; w < words; ++w) {
    U word = {};
    IC_UNROLL for (int i = 0; i < Codes::kPerWord; ++i) {
      const F shifted = fma(element(w, i), factor, splat(kRounder)), negated = kRounder - shifted;
      const F residual = fma(element(w, i), factor, negated);
      residual_squares[i] = fma(residual, residual, residual_squares[i]);
      code_squares[i] = fma(negated, negated, code_squares[i]);
      word |= ((U)shifted & ((1u << kBits) - 1)) << (i * kBits);
    }
    elements[w * kTileVectors] = (F)(word ^ kCodeFlip<Codes>);
  }
  IC_UNROLL for (int i = 1; i < Codes::kPerWord; ++i)
    residual_squares[0] += residual_squares[i], code_squares[0] += code_squares[i];

  const F stored_scale = load<F>(scales);
  const I is_covered = (amax <= kMaxMagnitude) & (stored_scale <= kMaxMagnitude);
  const F scale = select(is_covered, amax / levels * stored_scale, splat(__builtin_nanf("")));
  const F residual = square_root(residual_squares[0]);
  store(scales, scale);
  store(residuals, residual * scale);
  store(norms, (square_root(code_squares[0]) + residual) * scale);
}

// Rounding comes after the transposition, where a key's largest element and norms need no sums across lanes.
template <class Codes>
void pack_rounded_keys(Coding coding, const Key* keys, int64_t count, const Block& out, KeyNorms norms) {
  pack_keys<Floating<Fp32>>(coding, keys, count, out);
  for (int64_t first = 0; first < round_up(count, kPanelKeys); first += kLanes)
    round_keys<Codes>(panel_column(out, first), coding.size, out.scales + first, norms.residuals + first,
                      norms.norms + first);
}

// fp32 rows whose length is a multiple of kMaxLanes.
struct Matrix {
  float* data;
  int64_t rows, columns, stride = round_up(columns, kMaxLanes);

  float* operator[](int64_t row) const { return data + row * stride; }
  float* end() const { return data + round_up(rows, kMaxLanes) * stride; }
};

// m times its transpose, written to `out`.
inline Matrix gram(Matrix m, float* scratch, float* out) {
  const Matrix product = {out, m.rows, m.rows};
  const HeadPanels panels = {(char*)scratch, m.rows, m.columns};
  const char* rows[kMaxEstimatedHeads];
  for (int64_t i = 0; i < m.rows; ++i) rows[i] = (const char*)m[i];
  pack_query(rows[0], m.stride * 4, panels);
  for_each_panel(ceil_div(m.rows, kLanes), [&](auto vectors, int64_t first) {
    logits_panel<Fp32, vectors.value>(query_panel(panels, first), m.columns, rows, m.rows, 1.f, (F*)out + first,
                                      product.stride / kLanes);
  });
  return product;
}

// At least the spectral norm of m, which it overwrites: the eighth root of the sum of its singular values^8.
inline double spectral_bound(Matrix m, float* scratch) {
  F peaks = splat(0x1p-100f);
  for (const float* x = m.data; x < m[m.rows]; x += kLanes) peaks = max(peaks, (F)(load<I>(x) & 0x7fffffff));
  float amax = 0;
  for (int lane = 0; lane < kLanes; ++lane) amax = peaks[lane] > amax ? peaks[lane] : amax;
  for (float* x = m.data; x < m[m.rows]; x += kLanes) store(x, load<F>(x) * (1 / amax));

  const Matrix once = gram(m, scratch + round_up(m.rows, kMaxLanes) * round_up(m.rows, kMaxLanes), scratch);
  const Matrix twice = gram(once, once.end(), once.end() + (once.end() - once.data));
  F squares = {};
  for (int64_t i = 0; i < m.rows; ++i)
    for (int64_t j = 0; j < m.rows; j += kLanes) {
      const F entries = load_some<F>(twice[i] + j, (m.rows - j) * 4);
      squares = fma(entries, entries, squares);
    }
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += squares[lane];
  return amax * __builtin_sqrt(__builtin_sqrt(__builtin_sqrt(sum > 1 ? sum : 1)));
}

// How fast sum_h weights[h] * relu(x[h]) can change with v, if v moves each x[h] by m[h] . v. It overwrites m.
inline double slope_of(Matrix m, const float* weights, float* scratch) {
  float* const combined = scratch;
  double total_weight = 0, combined_squares = 0;
  for (int64_t i = 0; i < m.stride; ++i) combined[i] = 0;
  for (int64_t h = 0; h < m.rows; ++h) {
    const float size = __builtin_fabsf(weights[h]), root = __builtin_sqrtf(size);
    total_weight += size;
    for (int64_t i = 0; i < m.stride; i += kLanes) {
      const F row = load<F>(m[h] + i);
      store(combined + i, fma(row, splat(weights[h]), load<F>(combined + i)));
      store(m[h] + i, row * root);
    }
  }
  for (int64_t i = 0; i < m.columns; ++i) combined_squares += double(combined[i]) * combined[i];
  return (__builtin_sqrt(combined_squares) + __builtin_sqrt(total_weight) * spectral_bound(m, scratch)) / 2;
}

template <class Codes>
ErrorSlopes prepare(const Query& query, float* scratch, const Heads& out) {
  const int64_t heads = out.per_query, size = out.head_dim;
  const float levels = code_levels<Codes>(size), nan = __builtin_nanf("");
  float weights[kMaxEstimatedHeads];
  Fp32::stage(query.weights, (char*)weights);
  const Matrix rounded = {scratch, heads, size}, residuals = {rounded.end(), heads, size};
  double magnitude = 0;  // at least the sum of |weight| * |head|
  bool is_covered = true;

  Row head = query.first_head;
  for (int64_t h = 0; h < heads; ++h, head.data += query.head_step) {
    float *codes = rounded[h], *residual = residuals[h], *operands = out.rows + h * out.padded;
    for (int64_t i = size; i < residuals.stride; ++i) residual[i] = 0;
    Fp32::stage(head, (char*)residual);
    __builtin_memcpy(codes, residual, residuals.stride * 4);
    const float scale = quantise(codes, size, levels, kMinAmax);
    put_codes<Codes>(codes, size, (char*)operands);
    out.terms[h] = {weights[h] * scale, 0, 0, start_for<Codes>(operands, size)};
    for (int64_t i = 0; i < rounded.stride; i += kLanes) {
      const F value = load<F>(codes + i) * scale;
      store(codes + i, value);
      store(residual + i, load<F>(residual + i) - value);
    }
    is_covered &= scale * levels <= kMaxMagnitude && __builtin_fabsf(weights[h]) <= kMaxMagnitude;
    magnitude += double(__builtin_fabsf(weights[h])) * scale * levels * __builtin_sqrt(double(size));
  }
  *out.factors = {1, is_covered ? -0.f : nan};
  if (!is_covered) return {nan, nan};

  constexpr double kSlack = 1 + 0x1p-6;  // for the rounding of the bound itself
  const double rounding = (size + 2 * heads + 16) * 0x1p-23 * magnitude;
  return {float(kSlack * slope_of(rounded, weights, residuals.end())),
          float(kSlack * (slope_of(residuals, weights, residuals.end()) + rounding))};
}

// A bound of NaN is not below the floor, so a key that the proof does not cover always contends.
inline int64_t contenders(const float* values, KeyNorms keys, int64_t count, ErrorSlopes slopes, float floor,
                          int32_t* out) {
  int64_t kept = 0;
  U position;
  for (int lane = 0; lane < kLanes; ++lane) position[lane] = lane;
  const auto take = [&](int64_t first, int64_t lanes) {
    const auto at = [&](const float* row) { return load_some<F>(row + first, lanes * 4); };
    const F error = fma(at(keys.residuals), splat(slopes.residual),
                        fma(at(keys.norms), splat(slopes.norm), splat(kUnderflow)));
    const unsigned keep = ~greater(I{}, at(values) + error < floor) & ((1u << lanes) - 1);
    compress(out + kept, (I)position, keep);
    kept += count_bits(keep);
    position += kLanes;
  };
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) take(first, kLanes);
  if (first < count) take(first, count - first);
  return kept;
}

template <class Codes>
constexpr Estimating kKernels = {Codes::kPerWord, prepare<Codes>, pack_rounded_keys<Codes>, score<Estimate<Codes>>,
                                 contenders};

}  // namespace estimates

constexpr const Estimating* kEstimating = &estimates::kKernels<IC_NARROWEST_CODES>;
#else
constexpr const Estimating* kEstimating = nullptr;
#endif

#if defined(IC_INT8_DOT) && defined(IC_INT16_DOT)
constexpr const Estimating* kFinerEstimating = &estimates::kKernels<ShortCodes>;
#else
constexpr const Estimating* kFinerEstimating = nullptr;
#endif

}  // namespace ic::IC_ISA
