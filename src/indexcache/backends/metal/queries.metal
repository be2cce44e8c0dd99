// Queries, weights and biases as the matrix kernels take them: in fp32, and in the int8 mode as codes.

constant constexpr uint kMinCodeBits = (127u - 30u) << 23, kMinWeightBits = (127u - 60u) << 23;
constant constexpr uint kMaxBiasStepsBits = (127u + 100u) << 23;

// The quantiser of cache/int8.py, for a row whose largest magnitude has these bits.
struct Quantiser {
  float factor, scale;
};

inline Quantiser quantiser_for(uint bits, float levels) {
  const float amax = as_type<float>(bits);
  Quantiser result = {precise::divide(levels, amax), precise::divide(amax, levels)};
  if (bits >= kInfinityBits) result.factor = 0.0f, result.scale = not_a_number();
  return result;
}

inline float quantise(float value, float factor) { return factor == 0.0f ? 0.0f : rint(value * factor); }

// Each group of keys has `group_heads` heads, which are padded with zeros to `slots`.
struct Heads {
  long key_groups, group_heads, slots;
};

struct PrepareCall {
  Layout q, weights, bias;
  Heads heads;
  long in_int8, weight_levels, shift;
};

// A bias in units of its head's scale. Where that is NaN so is the score, and any number will do.
inline float bias_steps(float bias, float head_scale) {
  const float steps = precise::divide(bias, head_scale);
  return as_type<float>((as_type<uint>(steps) & 0x80000000u) | min(magnitude_bits(steps), kMaxBiasStepsBits));
}

// What one head adds to every score in the int8 mode.
inline float bias_term(device const uchar* weights, device const uchar* bias, constant PrepareCall& call, long batch,
                       long query, long head) {
  const float value = read_float(bias, call.bias.dtype, place(call.bias, batch, query, head));
  const float weight = read_float(weights, call.weights.dtype, place(call.weights, batch, query, head));
  return magnitude_bits(value) < kInfinityBits ? weight * max(value, 0.0f) : not_a_number();
}

// One threadgroup for each query. `wide` is [key group][query][slot][column]. For each query, `factors` and `biases`
// are [key group][slot], and then the int8 mode's scale and offset.
kernel void prepare(device const uchar* q [[buffer(0)]], device const uchar* weights [[buffer(1)]],
                    device const uchar* bias [[buffer(2)]], device float* wide [[buffer(3)]],
                    device float* factors [[buffer(4)]], device float* biases [[buffer(5)]],
                    constant PrepareCall& call [[buffer(6)]], uint2 block [[threadgroup_position_in_grid]],
                    uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  const long row = block.y, batch = row / call.q.size[1], query = row % call.q.size[1];
  const long rows = call.q.size[0] * call.q.size[1];
  const int heads = int(call.q.size[2]), head_dim = int(call.q.size[3]), padded = (head_dim + 7) / 8 * 8;
  const int slots = int(call.heads.slots), all_slots = int(call.heads.key_groups) * slots;
  factors += row * (all_slots + 1), biases += row * (all_slots + 1);

  for (int at = group; at < all_slots; at += kGroups) {
    const long key_group = at / slots, slot = at % slots, head = key_group * call.heads.group_heads + slot;
    const bool is_head = slot < call.heads.group_heads;
    const long first = place(call.q, batch, query, head);
    const int columns = is_head ? head_dim : 0;
    Quantiser codes = {1.0f, 1.0f};
    if (call.in_int8) {
      uint bits = kMinCodeBits;
      for (int i = lane; i < columns; i += kLanes)
        bits = max(bits, magnitude_bits(read_float(q, call.q.dtype, first + i * call.q.stride[3])));
      codes = quantiser_for(simd_max(bits), 127.0f);
    }
    device float* to = wide + ((key_group * rows + row) * slots + slot) * padded;
    for (int i = lane; i < padded; i += kLanes) {
      const float value = i < columns ? read_float(q, call.q.dtype, first + i * call.q.stride[3]) : 0.0f;
      to[i] = call.in_int8 ? quantise(value, codes.factor) : value;
    }
    if (lane == 0 && call.weights.dtype != kAbsent) {
      const long from = place(call.weights, batch, query, head);
      factors[at] = is_head ? read_float(weights, call.weights.dtype, from) * codes.scale : 0.0f;
    }
    if (lane == 0 && call.bias.dtype != kAbsent) {
      const float value = is_head ? read_float(bias, call.bias.dtype, place(call.bias, batch, query, head)) : 0.0f;
      biases[at] = call.in_int8 ? bias_steps(value, codes.scale) : value;
    }
  }
  if (!call.in_int8) return;

  threadgroup_barrier(mem_flags::mem_device);
  if (group == 0) {
    uint bits = kMinWeightBits;
    for (int at = lane; at < all_slots; at += kLanes) bits = max(bits, magnitude_bits(factors[at]));
    const Quantiser codes = quantiser_for(simd_max(bits), float(call.weight_levels));
    for (int at = lane; at < all_slots; at += kLanes) factors[at] = quantise(factors[at], codes.factor);
    if (lane == 0) factors[all_slots] = codes.scale * float(1 << int(call.shift));
  }
  if (group == 1 && call.bias.dtype != kAbsent) {
    uint bits = kMinWeightBits;
    for (int head = lane; head < heads; head += kLanes)
      bits = max(bits, magnitude_bits(bias_term(weights, bias, call, batch, query, head)));
    const Quantiser codes = quantiser_for(simd_max(bits), 32767.0f);
    int total = 0;
    for (int head = lane; head < heads; head += kLanes)
      total += int(quantise(bias_term(weights, bias, call, batch, query, head), codes.factor));
    total = simd_sum(total);
    if (lane == 0) biases[all_slots] = float(total) * codes.scale;
  }
}
