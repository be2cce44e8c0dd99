// Sparse attention. A threadgroup takes sixteen heads and one segment of a row's indices, and `merge` joins the
// segments in order. Prefill and decode are cut in the same way, so a row's bits do not depend on its batch.

constant constexpr int kBlockHeads = 16, kSegment = 256, kColumns = 64;
constant constexpr float kLowest = -3.4e38f;  // a finite maximum keeps an empty segment from becoming NaN

struct AttentionCall {
  Layout indices, sink, out;
  Keys keys;
  long segments, padded_heads, padded_values;
};

// Fills tile [key][column]. Neighbouring threads read neighbouring columns.
inline void stage_rows(constant Keys& keys, device const uchar* pages, threadgroup const Key* rows, int first, int me,
                       threadgroup float* tile) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the old rows have been read
  for (int i = me; i < kTileKeys * kColumns; i += kThreads) {
    const Key key = {rows[i / kColumns].data, rows[i / kColumns].scales};
    tile[i] = read_element(keys, pages, key, first + i % kColumns);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the new rows are whole
}

// Writes unnormalised values, and each head's maximum and sum.
kernel void attend(device const float* wide [[buffer(0)]], device const uchar* indices [[buffer(1)]],
                   device const uchar* pages [[buffer(2)]], device const uchar* table [[buffer(3)]],
                   device const uchar* requests [[buffer(4)]], device float* values [[buffer(5)]],
                   device float* sums [[buffer(6)]], constant AttentionCall& call [[buffer(7)]],
                   constant float& scale [[buffer(8)]], uint2 block [[threadgroup_position_in_grid]],
                   uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float tile[kTileKeys * kColumns];
  threadgroup float logits[kBlockHeads * kSegment];
  threadgroup Key rows[kSegment];

  constant Keys& keys = call.keys;
  const long row = block.y, batch = row / call.indices.size[1], query = row % call.indices.size[1];
  const long segment = block.x % call.segments, first_head = block.x / call.segments * kBlockHeads;
  const long request = read_integer(requests, keys.requests, batch, query, 0, batch);
  const int me = group * kLanes + lane, padded = (int(keys.size) + 7) / 8 * 8;

  for (int i = me; i < kSegment; i += kThreads) {
    const long at = segment * kSegment + i;
    const long position = at < call.indices.size[2] ? read_integer(indices, call.indices, batch, query, at, 0) : -1;
    const Key key = locate(keys, table, request, position);
    rows[i].data = key.data, rows[i].scales = key.scales;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the rows are listed
  int count = 0;  // whole tiles, up to the last row that exists
  for (int i = lane; i < kSegment; i += kLanes) count = rows[i].data >= 0 ? i - int(lane) + kTileKeys : count;
  count = simd_max(count);

  // Each SIMD group takes eight keys of a tile.
  wide += (row * call.padded_heads + first_head) * padded;
  for (int first_key = 0; first_key < count; first_key += kTileKeys) {
    simdgroup_float8x8 products[2], of_keys, of_heads;
    for (int h = 0; h < 2; ++h) products[h] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    for (int first = 0; first < padded; first += kColumns) {
      stage_rows(keys, pages, rows + first_key, first, me, tile);
      for (int i = 0; i < min(kColumns, padded - first); i += 8) {
        simdgroup_load(of_keys, tile + group * 8 * kColumns + i, kColumns, ulong2(0, 0), true);
        for (int h = 0; h < 2; ++h) {
          simdgroup_load(of_heads, wide + h * 8 * padded + first + i, padded);
          simdgroup_multiply_accumulate(products[h], of_heads, of_keys, products[h]);
        }
      }
    }
    for (int h = 0; h < 2; ++h)
      simdgroup_store(products[h], logits + h * 8 * kSegment + first_key + group * 8, kSegment);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the logits are whole

  const long part = (row * call.segments + segment) * call.padded_heads + first_head;
  for (int head = group; head < kBlockHeads; head += kGroups) {
    threadgroup float* mine = logits + head * kSegment;
    float most = kLowest, sum = 0.0f;
    for (int i = lane; i < count; i += kLanes) {
      mine[i] = rows[i].data >= 0 ? mine[i] * scale : minus_infinity();
      most = max(most, mine[i]);
    }
    most = simd_max(most);
    for (int i = lane; i < count; i += kLanes) sum += mine[i] = precise::exp(mine[i] - most);
    sum = simd_sum(sum);
    if (lane == 0) sums[2 * (part + head)] = most, sums[2 * (part + head) + 1] = sum;
  }

  // Each SIMD group takes sixteen columns of a tile.
  for (int first = 0; first < call.padded_values; first += kColumns) {
    simdgroup_float8x8 products[2][2], of_values[2], of_weights;
    for (int n = 0; n < 4; ++n) products[n / 2][n % 2] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    for (int first_key = 0; first_key < count; first_key += kTileKeys) {
      stage_rows(keys, pages, rows + first_key, first, me, tile);
      for (int i = 0; i < kTileKeys; i += 8) {
        for (int n = 0; n < 2; ++n) simdgroup_load(of_values[n], tile + i * kColumns + group * 16 + n * 8, kColumns);
        for (int h = 0; h < 2; ++h) {
          simdgroup_load(of_weights, logits + h * 8 * kSegment + first_key + i, kSegment);
          for (int n = 0; n < 2; ++n)
            simdgroup_multiply_accumulate(products[h][n], of_weights, of_values[n], products[h][n]);
        }
      }
    }
    for (int n = 0; n < 4; ++n) {
      device float* to = values + (part + n / 2 * 8) * call.padded_values + first + group * 16 + n % 2 * 8;
      simdgroup_store(products[n / 2][n % 2], to, call.padded_values);
    }
  }
}

// One threadgroup for each head of each query.
kernel void merge(device const float* values [[buffer(0)]], device const float* sums [[buffer(1)]],
                  device const uchar* sink [[buffer(2)]], device uchar* out [[buffer(3)]],
                  device float* lse [[buffer(4)]], constant AttentionCall& call [[buffer(5)]],
                  uint2 block [[threadgroup_position_in_grid]], uint group [[simdgroup_index_in_threadgroup]],
                  uint lane [[thread_index_in_simdgroup]]) {
  const long head = block.x, at = long(block.y) * call.out.size[2] + head, step = call.padded_heads;
  const long first = long(block.y) * call.segments * step + head, last = first + call.segments * step;
  float most = kLowest, total = 0.0f;
  for (long part = first; part < last; part += step) most = max(most, sums[2 * part]);
  for (long part = first; part < last; part += step) total += sums[2 * part + 1] * precise::exp(sums[2 * part] - most);

  float denominator = total;
  if (call.sink.dtype != kAbsent)
    denominator += precise::exp(read_float(sink, call.sink.dtype, head * call.sink.stride[0]) - most);
  for (long column = group * kLanes + lane; column < call.out.size[3]; column += kThreads) {
    float value = 0.0f;
    for (long part = first; part < last; part += step)
      value += values[part * call.padded_values + column] * precise::exp(sums[2 * part] - most);
    write_float(out, call.out.dtype, at * call.out.size[3] + column, total == 0.0f ? value : value / denominator);
  }
  if (group == 0 && lane == 0) lse[at] = total == 0.0f ? minus_infinity() : most + precise::log(total);
}
