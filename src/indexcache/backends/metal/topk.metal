// Exact top-k in six passes for any k: four find the k-th best score a byte at a time, one counts, and one writes.
// A row has one threadgroup, so none waits for another. The scores are only read.

constant constexpr int kTopkThreads = 256;  // one for each value of a byte
constant constexpr int kTopkGroups = kTopkThreads / kLanes;

struct TopkCall {
  Layout scores, starts, ends;
  long k, offset, best_first;
};

// Sort keys: integers that order as the scores do, with -0 equal to +0. A score that cannot be chosen is 0.
inline uint read_sort_key(device const uchar* scores, constant Layout& layout, long first, int position) {
  const float score = read_float(scores, layout.dtype, first + position * layout.stride[2]);
  const uint size = magnitude_bits(score);
  return size >= kInfinityBits ? 0u : as_type<uint>(score) >> 31 ? 0x80000000u - size : 0x80000000u + size;
}

// Writes the chosen positions in order, and for `sort_row` their sort_keys.
kernel void select_row(device const uchar* scores [[buffer(0)]], device const uchar* starts [[buffer(1)]],
                       device const uchar* ends [[buffer(2)]], device int* out [[buffer(3)]],
                       device uint* sort_keys [[buffer(4)]], constant TopkCall& call [[buffer(5)]],
                       uint2 block [[threadgroup_position_in_grid]], uint group [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  threadgroup atomic_uint counts[kTopkThreads];
  threadgroup uint sums[2 * kTopkGroups];
  threadgroup uint found[2];

  const long row = block.y, batch = row / call.scores.size[1], query = row % call.scores.size[1];
  const long keys = call.scores.size[2], first = place(call.scores, batch, query, 0);
  const int begin = read_bound(starts, call.starts, batch, query, 0, keys);
  const int end = max(begin, read_bound(ends, call.ends, batch, query, keys, keys));
  const int me = group * kLanes + lane;

  // The chosen are those above `cut`, and the first `ties` that equal it.
  uint cut = 0u, ties = uint(call.k);
  for (int shift = 24; shift >= 0 && end - begin > call.k; shift -= 8) {
    atomic_store_explicit(&counts[me], 0u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the counts are zero
    for (int i = begin + me; i < end; i += kTopkThreads) {
      const uint sort_key = read_sort_key(scores, call.scores, first, i);
      if (((sort_key ^ cut) >> shift) < 256u)
        atomic_fetch_add_explicit(&counts[255u - ((sort_key >> shift) & 255u)], 1u, memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the counts are whole
    const uint count = atomic_load_explicit(&counts[me], memory_order_relaxed);
    uint better = simd_prefix_exclusive_sum(count);
    if (lane == kLanes - 1) sums[group] = better + count;
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the sums are whole
    for (uint other = 0; other < group; ++other) better += sums[other];
    if (better < ties && ties <= better + count) found[0] = 255u - me, found[1] = ties - better;
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the byte is found
    cut |= found[0] << shift, ties = found[1];
  }
  if (cut == 0u) ties = 0u;

  // Each SIMD group takes one run of the row.
  const int length = (end - begin + kTopkThreads - 1) / kTopkThreads * kLanes;
  const int start = begin + int(group) * length, stop = min(end, start + length);
  uint above = 0u, tied = 0u;
  for (int i = start + lane; i < stop; i += kLanes) {
    const uint sort_key = read_sort_key(scores, call.scores, first, i);
    above += uint(sort_key > cut), tied += uint(sort_key == cut);
  }
  above = simd_sum(above), tied = simd_sum(tied);
  if (lane == 0) sums[group] = above, sums[kTopkGroups + group] = tied;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // every run is counted
  uint all_above = 0u;
  above = tied = 0u;
  for (uint other = 0; other < kTopkGroups; ++other) {
    all_above += sums[other];
    if (other < group) above += sums[other], tied += sums[kTopkGroups + other];
  }

  out += row * call.k, sort_keys += row * call.k;
  for (int i = start; i < stop; i += kLanes) {
    const int position = i + lane;
    const uint sort_key = position < stop ? read_sort_key(scores, call.scores, first, position) : 0u;
    const uint marks = uint(sort_key > cut) + (uint(sort_key == cut) << 16);  // one scan counts both
    const uint before = simd_prefix_exclusive_sum(marks), total = simd_sum(marks), tie = tied + (before >> 16);
    if (sort_key > cut || (sort_key == cut && tie < ties)) {
      const uint at = above + (before & 0xffffu) + min(tie, ties);
      out[at] = position + int(call.offset);
      if (call.best_first) sort_keys[at] = sort_key;
    }
    above += total & 0xffffu, tied += total >> 16;
  }
  for (long at = all_above + ties + me; at < call.k; at += kTopkThreads) {
    out[at] = -1;
    if (call.best_first) sort_keys[at] = 0u;
  }
}

// Best first: an entry's place is the number of entries that come before it.
kernel void sort_row(device const int* chosen [[buffer(0)]], device const uint* sort_keys [[buffer(1)]],
                     device int* out [[buffer(2)]], constant TopkCall& call [[buffer(3)]],
                     uint2 block [[threadgroup_position_in_grid]], uint group [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  const long first = long(block.y) * call.k;
  const int k = int(call.k), me = block.x * kThreads + group * kLanes + lane;
  if (me >= k) return;
  const uint sort_key = sort_keys[first + me];
  int ahead = 0;
  for (int other = 0; other < k; ++other) ahead += int(sort_keys[first + other] + uint(other < me) > sort_key);
  out[first + ahead] = chosen[first + me];
}
