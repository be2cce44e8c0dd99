// The steps that both scoring kernels take: decoding a tile of keys, multiplying it, and summing over heads.
// In the int8 mode the codes are multiplied as fp32, which is exact: every partial sum is an integer below 2^24.

constant constexpr int kScoreColumns = 128;
constant constexpr int kPassRows = 2 * kGroups * 8;  // each SIMD group multiplies two blocks of eight heads at a time
constant constexpr uint kMinKeyScaleBits = (127u - 37u) << 23;

struct ScoreCall {
  Layout starts, ends, candidates;
  Keys keys;
  Heads heads;
  long rows, queries, columns, block_queries, has_bias, in_int8, shift, max_dot, pools, scale_bits;
};

// The position of the key that has this column of a query's scores. It is -1 past the end of the candidates.
inline long read_position(constant ScoreCall& call, device const uchar* candidates, long batch, long query,
                          int column) {
  if (call.candidates.dtype == kAbsent) return column;
  if (column >= call.columns) return -1;
  return read_integer(candidates, call.candidates.dtype, place(call.candidates, batch, query, column));
}

// A factor of the key's elements, and the scale of its dot products.
inline Quantiser key_quantiser(constant ScoreCall& call, device const uchar* pages, Key key) {
  constant Keys& keys = call.keys;
  if (call.in_int8 && keys.format == kPlain) {
    uint bits = kMinCodeBits;
    for (int i = 0; i < keys.head_dim; ++i) bits = max(bits, magnitude_bits(read_element(keys, pages, key, i)));
    return quantiser_for(bits, 127.0f);
  }
  Quantiser codes = {1.0f, 1.0f};
  if (key.data >= 0 && (keys.format == kFp8 || keys.format == kInt8)) codes.scale = read_scale(pages + key.scales);
  // Only the sign of an FP8 key's scale must pass through ReLU.
  if (keys.format == kFp8) codes.factor = codes.scale < 0.0f ? -1.0f : 1.0f, codes.scale = abs(codes.scale);
  return codes;
}

struct Products {
  simdgroup_float8x8 of[2][kTileKeys / 8];
};

// The first of the rows in block `h` of this SIMD group.
inline int block_row(int h, uint group) { return (h * kGroups + int(group)) * 8; }

// This SIMD group's dot products with the first `count` of `rows`. Each lane brings one key. `tile` is [column][key],
// and `staged` is the first column that it holds, or -1 for new keys.
inline Products multiply(constant ScoreCall& call, device const uchar* pages, Key key, float factor,
                         device const float* rows, int count, threadgroup float* tile, thread int& staged, uint group,
                         uint lane) {
  const int padded = (int(call.keys.head_dim) + 7) / 8 * 8;
  const bool quantises = call.in_int8 && call.keys.format == kPlain;
  Products products;
  for (int h = 0; h < 2; ++h)
    for (int n = 0; n < kTileKeys / 8; ++n) products.of[h][n] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

  for (int first = 0; first < padded; first += kScoreColumns) {
    const int columns = min(kScoreColumns, padded - first);
    if (staged != first) {
      staged = first;
      threadgroup_barrier(mem_flags::mem_threadgroup);  // the old tile has been read
      for (int i = group * (columns / kGroups); i < int(group + 1) * (columns / kGroups); ++i) {
        const float value = read_element(call.keys, pages, key, first + i);
        tile[i * kTileKeys + lane] = quantises ? quantise(value, factor) : value * factor;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);  // the new tile is whole
    }
    for (int i = 0; i < columns; i += 8) {
      simdgroup_float8x8 of_keys[kTileKeys / 8], of_heads;
      for (int n = 0; n < kTileKeys / 8; ++n) simdgroup_load(of_keys[n], tile + i * kTileKeys + 8 * n, kTileKeys);
      for (int h = 0; h < 2; ++h) {
        if (block_row(h, group) >= count) continue;
        simdgroup_load(of_heads, rows + long(block_row(h, group)) * padded + first + i, padded);
        for (int n = 0; n < kTileKeys / 8; ++n)
          simdgroup_multiply_accumulate(products.of[h][n], of_heads, of_keys[n], products.of[h][n]);
      }
    }
  }
  return products;
}

// Only the int8 mode uses `integer`, and only the others use `real`.
struct Sum {
  float real;
  int integer;
};

// NaN for -inf too, which ReLU alone would hide.
inline float relu_of_finite(float x) { return magnitude_bits(x) < kInfinityBits ? max(x, 0.0f) : not_a_number(); }

inline float add_unfused(float a, float b) {
#pragma clang fp contract(off)
  return a + b;
}

// Its product must not be fused with what follows, since a head's largest logit has to cancel exactly.
inline float pooled_logit(constant ScoreCall& call, float product) {
  return product * as_type<float>(uint(call.scale_bits));
}

// Adds the weighted ReLUs, or exponentials, of one key's `count` dot products, which are kTileKeys apart.
inline Sum add_heads(constant ScoreCall& call, Sum sum, threadgroup const float* dots, int count,
                     device const float* weights, device const float* biases, float key_scale) {
  const int shift = int(call.shift);
  if (call.pools) {
    for (int i = 0; i < count; ++i) {
      const float logit = pooled_logit(call, dots[i * kTileKeys]);
      const float share = precise::exp(add_unfused(logit, biases[i])) * weights[i];
      sum.real += magnitude_bits(logit) < kInfinityBits ? share : not_a_number();
    }
  } else if (call.in_int8 && call.has_bias) {
    const float per_step = precise::divide(1.0f, max(key_scale, as_type<float>(kMinKeyScaleBits)));
    const float limit = float(call.max_dot);
    for (int i = 0; i < count; ++i) {
      const int code = int(rint(min(max(biases[i] * per_step, -limit), limit)));
      sum.integer += ((max(int(dots[i * kTileKeys]) + code, 0) - max(code, 0)) >> shift) * int(weights[i]);
    }
  } else if (call.in_int8) {
    for (int i = 0; i < count; ++i) sum.integer += (int(max(dots[i * kTileKeys], 0.0f)) >> shift) * int(weights[i]);
  } else if (call.has_bias) {
    for (int i = 0; i < count; ++i)
      sum.real += relu_of_finite(dots[i * kTileKeys] * key_scale + biases[i]) * weights[i];
  } else {
    for (int i = 0; i < count; ++i) sum.real += relu_of_finite(dots[i * kTileKeys]) * weights[i];
  }
  return sum;
}

// The int8 mode's bits need each product rounded before it is added, so this forbids fusing.
inline float scale_sum(constant ScoreCall& call, Sum sum, device const float* query_scale, float key_scale) {
#pragma clang fp contract(off)
  if (call.in_int8) return float(sum.integer) * *query_scale * key_scale;
  return call.has_bias ? sum.real : sum.real * key_scale;
}

inline float final_score(constant ScoreCall& call, float total, device const float* offset, bool is_seen) {
  const float result = call.in_int8 && call.has_bias ? add_unfused(total, *offset) : total;
  return is_seen && magnitude_bits(result) < kInfinityBits ? result : minus_infinity();
}
