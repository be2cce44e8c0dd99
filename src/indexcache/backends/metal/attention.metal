// Sparse attention. A threadgroup takes one segment of a row's indices, for 8 or 16 heads of one group of keys, and
// `merge` joins the segments in order. Prefill and decode are cut in the same way, so a row's bits do not depend on
// its batch.

constant constexpr int kMaxBlockHeads = 16, kSegment = 256, kColumns = 64;

struct AttentionCall {
  Layout indices;  // [batch][query][key group][k]
  Layout sink, out;
  Keys keys, values;  // the same, without `v`
  Heads heads;
  long has_v, segments, block_heads, padded_values, has_max_logits;
};

// Finds a segment's rows, whose indices start at `list`.
inline void list_rows(constant AttentionCall& call, constant Keys& keys, device const uchar* table, long request,
                      long key_group, device const uchar* indices, long list, long segment, int me,
                      threadgroup Key* rows) {
  for (int i = me; i < kSegment; i += kThreads) {
    const long at = segment * kSegment + i;
    const long from = list + at * call.indices.stride[3];
    const long position = at < call.indices.size[3] ? read_integer(indices, call.indices.dtype, from) : -1;
    const Key key = locate(keys, table, request, position, key_group);
    rows[i].data = key.data, rows[i].scales = key.scales;
  }
}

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

// Fills logits [head][key] for kMatrices * 8 heads. Each SIMD group takes eight keys of a tile.
template <int kMatrices>
inline void multiply_keys(constant Keys& keys, device const uchar* pages, threadgroup const Key* rows, int count,
                          device const float* wide, threadgroup float* tile, threadgroup float* logits, int me) {
  const int group = me / kLanes, padded = (int(keys.head_dim) + 7) / 8 * 8;
  for (int first_key = 0; first_key < count; first_key += kTileKeys) {
    simdgroup_float8x8 products[kMatrices], of_keys, of_heads;
    for (int h = 0; h < kMatrices; ++h) products[h] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    for (int first = 0; first < padded; first += kColumns) {
      stage_rows(keys, pages, rows + first_key, first, me, tile);
      for (int i = 0; i < min(kColumns, padded - first); i += 8) {
        simdgroup_load(of_keys, tile + group * 8 * kColumns + i, kColumns, ulong2(0, 0), true);
        for (int h = 0; h < kMatrices; ++h) {
          simdgroup_load(of_heads, wide + h * 8 * padded + first + i, padded);
          simdgroup_multiply_accumulate(products[h], of_heads, of_keys, products[h]);
        }
      }
    }
    for (int h = 0; h < kMatrices; ++h)
      simdgroup_store(products[h], logits + h * 8 * kSegment + first_key + group * 8, kSegment);
  }
}

// Fills out [head][width] from weights [head][key]. Each SIMD group takes sixteen columns of a tile.
template <int kMatrices>
inline void multiply_values(constant Keys& values, device const uchar* pages, threadgroup const Key* rows, int count,
                            threadgroup const float* weights, threadgroup float* tile, device float* out, long width,
                            int me) {
  const int group = me / kLanes;
  for (int first = 0; first < width; first += kColumns) {
    simdgroup_float8x8 products[kMatrices][2], of_values[2], of_weights;
    for (int n = 0; n < 2 * kMatrices; ++n) products[n / 2][n % 2] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    for (int first_key = 0; first_key < count; first_key += kTileKeys) {
      stage_rows(values, pages, rows + first_key, first, me, tile);
      for (int i = 0; i < kTileKeys; i += 8) {
        for (int n = 0; n < 2; ++n) simdgroup_load(of_values[n], tile + i * kColumns + group * 16 + n * 8, kColumns);
        for (int h = 0; h < kMatrices; ++h) {
          simdgroup_load(of_weights, weights + h * 8 * kSegment + first_key + i, kSegment);
          for (int n = 0; n < 2; ++n)
            simdgroup_multiply_accumulate(products[h][n], of_weights, of_values[n], products[h][n]);
        }
      }
    }
    for (int n = 0; n < 2 * kMatrices; ++n)
      simdgroup_store(products[n / 2][n % 2], out + n / 2 * 8 * width + first + group * 16 + n % 2 * 8, width);
  }
}

// Writes unnormalised values, and each head's maximum and sum.
kernel void attend(device const float* wide [[buffer(0)]], device const uchar* indices [[buffer(1)]],
                   device const uchar* pages [[buffer(2)]], device const uchar* table [[buffer(3)]],
                   device const uchar* requests [[buffer(4)]], device const uchar* value_pages [[buffer(5)]],
                   device float* values [[buffer(6)]], device float* sums [[buffer(7)]],
                   constant AttentionCall& call [[buffer(8)]], constant float& scale [[buffer(9)]],
                   uint2 block [[threadgroup_position_in_grid]], uint group [[simdgroup_index_in_threadgroup]],
                   uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float tile[kTileKeys * kColumns];
  threadgroup float logits[kMaxBlockHeads * kSegment];
  threadgroup Key rows[kSegment];

  constant Keys& keys = call.keys;
  const long row = block.y, batch = row / call.indices.size[1], query = row % call.indices.size[1];
  const long all_rows = call.indices.size[0] * call.indices.size[1], slots = call.heads.slots;
  const long segment = block.x % call.segments, first_slot = block.x / call.segments * call.block_heads;
  const long key_group = first_slot / slots, list = place(call.indices, batch, query, key_group);
  const long request = read_entry(requests, keys.requests, batch, query, batch);
  const int me = group * kLanes + lane, padded = (int(keys.head_dim) + 7) / 8 * 8;

  list_rows(call, keys, table, request, key_group, indices, list, segment, me, rows);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the rows are listed
  int count = 0;  // whole tiles, up to the last row that exists
  for (int i = lane; i < kSegment; i += kLanes) count = rows[i].data >= 0 ? i - int(lane) + kTileKeys : count;
  count = simd_max(count);

  wide += ((key_group * all_rows + row) * slots + first_slot % slots) * padded;
  if (call.block_heads == 8)
    multiply_keys<1>(keys, pages, rows, count, wide, tile, logits, me);
  else
    multiply_keys<2>(keys, pages, rows, count, wide, tile, logits, me);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the logits are whole

  const long part = (row * call.segments + segment) * call.heads.key_groups * slots + first_slot;
  for (int head = group; head < call.block_heads; head += kGroups) {
    threadgroup float* mine = logits + head * kSegment;
    float max_logit = kLowest, sum = 0.0f;
    for (int i = lane; i < count; i += kLanes) {
      mine[i] = rows[i].data >= 0 ? mine[i] * scale : minus_infinity();
      max_logit = max(max_logit, mine[i]);
    }
    max_logit = simd_max(max_logit);
    for (int i = lane; i < count; i += kLanes) sum += mine[i] = precise::exp(mine[i] - max_logit);
    sum = simd_sum(sum);
    if (lane == 0) sums[2 * (part + head)] = max_logit, sums[2 * (part + head) + 1] = sum;
  }

  if (call.has_v) {
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the list of keys has been read
    list_rows(call, call.values, table, request, key_group, indices, list, segment, me, rows);
  }
  values += part * call.padded_values;
  if (call.block_heads == 8)
    multiply_values<1>(call.values, value_pages, rows, count, logits, tile, values, call.padded_values, me);
  else
    multiply_values<2>(call.values, value_pages, rows, count, logits, tile, values, call.padded_values, me);
}

// One threadgroup for each head of each query.
kernel void merge(device const float* values [[buffer(0)]], device const float* sums [[buffer(1)]],
                  device const uchar* sink [[buffer(2)]], device uchar* out [[buffer(3)]],
                  device float* lse [[buffer(4)]], device float* max_logits [[buffer(5)]],
                  constant AttentionCall& call [[buffer(6)]], uint2 block [[threadgroup_position_in_grid]],
                  uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  const long head = block.x, at = long(block.y) * call.out.size[2] + head;
  const long slot = head / call.heads.group_heads * call.heads.slots + head % call.heads.group_heads;
  const long step = call.heads.key_groups * call.heads.slots;
  const long first = long(block.y) * call.segments * step + slot, last = first + call.segments * step;
  float max_logit = kLowest, total = 0.0f;
  for (long part = first; part < last; part += step) max_logit = max(max_logit, sums[2 * part]);
  for (long part = first; part < last; part += step)
    total += sums[2 * part + 1] * precise::exp(sums[2 * part] - max_logit);

  float denominator = total;
  if (call.sink.dtype != kAbsent)
    denominator += precise::exp(read_float(sink, call.sink.dtype, head * call.sink.stride[0]) - max_logit);
  for (long column = group * kLanes + lane; column < call.out.size[3]; column += kThreads) {
    float value = 0.0f;
    for (long part = first; part < last; part += step)
      value += values[part * call.padded_values + column] * precise::exp(sums[2 * part] - max_logit);
    write_float(out, call.out.dtype, at * call.out.size[3] + column, total == 0.0f ? value : value / denominator);
  }
  if (group != 0 || lane != 0) return;
  lse[at] = total == 0.0f ? minus_infinity() : max_logit + precise::log(total);
  if (call.has_max_logits) max_logits[at] = total == 0.0f ? minus_infinity() : max_logit;
}
