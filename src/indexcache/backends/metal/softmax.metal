// Each head's largest logit and its sum of exponentials, from which `score_groups` makes pooled scores. Tiles begin at
// a row's first key, so left padding changes no bit. The `lanes` here are threadgroups, which take the tiles in turn.

constant constexpr int kDotsStride = kTileKeys + 1;  // so that neighbouring lines lie in different banks

// The sum is relative to the largest logit.
struct Softmax {
  float largest, total;
};

inline Softmax join(Softmax a, Softmax b) {
  const float largest = max(a.largest, b.largest), fade = precise::exp(min(a.largest, b.largest) - largest);
  return {largest, a.largest < b.largest ? a.total * fade + b.total : b.total * fade + a.total};
}

// A threadgroup takes kPassRows lines of `wide`: one group's heads, of consecutive queries. A thread sums each line.
kernel void sum_lanes(device const float* wide [[buffer(0)]], device const uchar* starts [[buffer(1)]],
                      device const uchar* ends [[buffer(2)]], device const uchar* pages [[buffer(3)]],
                      device const uchar* table [[buffer(4)]], device const uchar* requests [[buffer(5)]],
                      device float* sums [[buffer(6)]], constant ScoreCall& call [[buffer(7)]],
                      constant long& lanes [[buffer(8)]], uint2 block [[threadgroup_position_in_grid]],
                      uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float tile[kScoreColumns * kTileKeys];
  threadgroup float dots[kPassRows * kDotsStride];
  threadgroup long owners[kPassRows];
  threadgroup int firsts[kPassRows];
  threadgroup int lasts[kPassRows];
  threadgroup int exists[kTileKeys];

  constant Keys& keys = call.keys;
  const long group_heads = call.heads.group_heads, lines = call.rows * group_heads, key_group = block.x / lanes;
  const long first_line = long(block.y) * kPassRows;
  const int me = group * kLanes + lane, count = int(min(long(kPassRows), lines - first_line));
  const long row = (first_line + me) / group_heads, batch = row / call.queries, query = row % call.queries;
  if (me < count) {
    owners[me] = read_entry(requests, keys.requests, batch, query, batch);
    firsts[me] = read_bound(starts, call.starts, batch, query, 0, keys.length);
    lasts[me] = read_bound(ends, call.ends, batch, query, keys.length, keys.length);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the lines are described
  wide += (key_group * lines + first_line) * ((keys.head_dim + 7) / 8 * 8);

  Softmax mine = {kLowest, 0.0f};
  for (int run = 0, stop = 0; run < count; run = stop) {  // over the runs of one request and first key
    int last = 0;
    while (stop < count && owners[stop] == owners[run] && firsts[stop] == firsts[run]) last = max(last, lasts[stop++]);
    for (long first = firsts[run] + block.x % lanes * kTileKeys; first < last; first += lanes * kTileKeys) {
      const Key key = locate(keys, table, owners[run], first + lane, key_group);
      int staged = -1;  // so `multiply` begins with a barrier, by which the last tile's dots have been read
      Products products = multiply(call, pages, key, 1.0f, wide, stop, tile, staged, group, lane);
      for (int h = 0; h < 2; ++h)
        for (int n = 0; n < kTileKeys / 8; ++n)
          simdgroup_store(products.of[h][n], dots + block_row(h, group) * kDotsStride + 8 * n, kDotsStride);
      if (group == 0) exists[lane] = key.data >= 0;
      threadgroup_barrier(mem_flags::mem_threadgroup);  // this tile's dots are whole
      if (me < run || me >= stop) continue;

      Softmax of_tile = {kLowest, 0.0f};
      for (int i = 0; i < kTileKeys && first + i < lasts[me]; ++i) {
        const float logit = pooled_logit(call, dots[me * kDotsStride + i]);
        if (exists[i] && magnitude_bits(logit) < kInfinityBits) of_tile = join(of_tile, {logit, 1.0f});
      }
      mine = join(mine, of_tile);
    }
  }
  const long head = (row * call.heads.key_groups + key_group) * group_heads + (first_line + me) % group_heads;
  const long at = 2 * (head * lanes + block.x % lanes);
  if (me < count) sums[at] = mine.largest, sums[at + 1] = mine.total;
}

// One thread for each of `count` heads. A lane that had no keys adds exactly nothing.
kernel void merge_lanes(device const float* sums [[buffer(0)]], device float* weights [[buffer(1)]],
                        device float* bias [[buffer(2)]], constant long& count [[buffer(3)]],
                        constant long& lanes [[buffer(4)]], uint2 block [[threadgroup_position_in_grid]],
                        uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  const long head = long(block.x) * kThreads + group * kLanes + lane;
  if (head >= count) return;
  Softmax whole = {kLowest, 0.0f};
  for (long at = head * lanes; at < (head + 1) * lanes; ++at) whole = join(whole, {sums[2 * at], sums[2 * at + 1]});
  weights[head] = precise::divide(1.0f, whole.total), bias[head] = -whole.largest;
}
