// Indexer scores. A threadgroup decodes a tile of keys once, and uses it for every head of a block of queries. With
// candidates, a block is one query. Both kernels write at least the scores that the queries see, and that of every
// candidate.

constant constexpr int kMaxBlockQueries = kLanes;

// For one group of keys. The SIMD groups share out each query's heads.
kernel void score(device const float* wide [[buffer(0)]], device const float* factors [[buffer(1)]],
                  device const float* biases [[buffer(2)]], device const uchar* starts [[buffer(3)]],
                  device const uchar* ends [[buffer(4)]], device const uchar* candidates [[buffer(5)]],
                  device const uchar* pages [[buffer(6)]], device const uchar* table [[buffer(7)]],
                  device const uchar* requests [[buffer(8)]], device float* out [[buffer(9)]],
                  constant ScoreCall& call [[buffer(10)]], uint2 block [[threadgroup_position_in_grid]],
                  uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float tile[kScoreColumns * kTileKeys];
  threadgroup float dots[kGroups * 8 * kTileKeys];  // for each SIMD group, [head][key]
  threadgroup uint totals[kGroups * kTileKeys];

  constant Keys& keys = call.keys;
  const long blocks = (call.queries + call.block_queries - 1) / call.block_queries, batch = block.y / blocks;
  const long first_query = block.y % blocks * call.block_queries;
  const int first_column = block.x * kTileKeys, column = first_column + lane;
  const int padded = (int(keys.head_dim) + 7) / 8 * 8, slots = int(call.heads.slots);
  const long position = read_position(call, candidates, batch, first_query, column);

  // Each lane looks after one key of the tile.
  Key key = {-1, 0};
  Quantiser codes = {1.0f, 1.0f};
  long located = 0;
  bool is_located = false;
  int staged = -1;

  for (long query = first_query; query < first_query + call.block_queries && query < call.queries; ++query) {
    const int begin = read_bound(starts, call.starts, batch, query, 0, keys.length);
    const int end = read_bound(ends, call.ends, batch, query, keys.length, keys.length);
    if (call.candidates.dtype == kAbsent && (begin >= first_column + kTileKeys || end <= first_column)) continue;

    const long row = batch * call.queries + query;
    const long request = read_entry(requests, keys.requests, batch, query, batch);
    if (!is_located || request != located) {
      is_located = true, located = request, staged = -1;
      key = locate(keys, table, request, position, 0);
      codes = key_quantiser(call, pages, key);
    }

    device const float* weights = factors + row * (slots + 1);
    device const float* bias = biases + row * (slots + 1);
    threadgroup float* mine = dots + group * 8 * kTileKeys;
    Sum sum = {0.0f, 0};
    for (int first_head = 0; first_head < slots; first_head += kPassRows) {
      device const float* rows = wide + (row * slots + first_head) * padded;
      Products products = multiply(call, pages, key, codes.factor, rows, slots - first_head, tile, staged, group, lane);
      for (int h = 0; h < 2; ++h) {
        const int head = first_head + block_row(h, group);
        if (head >= slots) continue;
        for (int n = 0; n < kTileKeys / 8; ++n) simdgroup_store(products.of[h][n], mine + 8 * n, kTileKeys);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        sum = add_heads(call, sum, mine + lane, 8, weights + head, bias + head, codes.scale);
        simdgroup_barrier(mem_flags::mem_threadgroup);
      }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);  // the last query's totals have been read
    totals[group * kTileKeys + lane] = call.in_int8 ? uint(sum.integer) : as_type<uint>(sum.real);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // this query's are whole
    if (group == 0 && column < call.columns) {
      for (int other = 1; other < kGroups; ++other) {
        const uint bits = totals[other * kTileKeys + lane];
        if (call.in_int8)
          sum.integer += int(bits);
        else
          sum.real += as_type<float>(bits);
      }
      const float total = scale_sum(call, sum, weights + slots, codes.scale);
      const bool is_seen = key.data >= 0 && position >= begin && position < end;
      out[row * call.columns + column] = final_score(call, total, bias + slots, is_seen);
    }
  }
}

// For several groups of keys, each with too few heads to fill a matrix. One group's heads of consecutive queries lie
// together in `wide`, unpadded, and a pass multiplies as many whole queries as fit. A matrix may reach seven rows past
// them, whose products are not used. Each query's heads are then summed in order, wherever they lay.
kernel void score_groups(device const float* wide [[buffer(0)]], device const float* factors [[buffer(1)]],
                         device const float* biases [[buffer(2)]], device const uchar* starts [[buffer(3)]],
                         device const uchar* ends [[buffer(4)]], device const uchar* candidates [[buffer(5)]],
                         device const uchar* pages [[buffer(6)]], device const uchar* table [[buffer(7)]],
                         device const uchar* requests [[buffer(8)]], device float* out [[buffer(9)]],
                         constant ScoreCall& call [[buffer(10)]], uint2 block [[threadgroup_position_in_grid]],
                         uint group [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float tile[kScoreColumns * kTileKeys];
  threadgroup float dots[kPassRows * kTileKeys];           // [query][head][key]
  threadgroup float totals[kMaxBlockQueries * kTileKeys];  // [query][key], over the groups so far

  constant Keys& keys = call.keys;
  const long blocks = (call.queries + call.block_queries - 1) / call.block_queries, batch = block.y / blocks;
  const long first_query = block.y % blocks * call.block_queries, first_row = batch * call.queries + first_query;
  const int members = min(int(call.block_queries), int(call.queries - first_query));
  const int first_column = block.x * kTileKeys, column = first_column + lane;
  const int padded = (int(keys.head_dim) + 7) / 8 * 8, group_heads = int(call.heads.group_heads);
  const int heads = int(call.heads.key_groups) * group_heads, pass_queries = max(1, kPassRows / group_heads);
  const long position = read_position(call, candidates, batch, first_query, column);

  // Each lane asks whether one query sees the tile.
  bool sees = int(lane) < members;
  if (sees && call.candidates.dtype == kAbsent)
    sees = read_bound(starts, call.starts, batch, first_query + lane, 0, keys.length) < first_column + kTileKeys &&
           read_bound(ends, call.ends, batch, first_query + lane, keys.length, keys.length) > first_column;
  const int last = simd_max(sees ? int(lane) : -1);
  int run = simd_min(sees ? int(lane) : kMaxBlockQueries);

  while (run <= last) {  // over the runs of one request
    const long request = read_entry(requests, keys.requests, batch, first_query + run, batch);
    int stop = run + 1;
    while (stop <= last && read_entry(requests, keys.requests, batch, first_query + stop, batch) == request) ++stop;

    Key key = {-1, 0};
    for (long key_group = 0; key_group < call.heads.key_groups; ++key_group) {
      key = locate(keys, table, request, position, key_group);
      const Quantiser codes = key_quantiser(call, pages, key);
      int staged = -1;
      for (int pass = run; pass < stop; pass += pass_queries) {
        const int count = min(pass_queries, stop - pass);
        Sum sum = {0.0f, 0};
        // This repeats only for a query that has a pass to itself.
        for (int first_head = 0; first_head < group_heads; first_head += kPassRows) {
          const int some_heads = min(kPassRows, group_heads - first_head), used = count * some_heads;
          const long from = (key_group * call.rows + first_row + pass) * group_heads + first_head;
          Products products =
              multiply(call, pages, key, codes.factor, wide + from * padded, used, tile, staged, group, lane);
          threadgroup_barrier(mem_flags::mem_threadgroup);  // the last pass's dots have been read
          for (int h = 0; h < 2; ++h) {
            threadgroup float* to = dots + block_row(h, group) * kTileKeys;
            for (int n = 0; n < kTileKeys / 8; ++n) simdgroup_store(products.of[h][n], to + 8 * n, kTileKeys);
          }
          threadgroup_barrier(mem_flags::mem_threadgroup);  // this pass's dots are whole

          for (int i = group; i < count; i += kGroups) {
            const long query_at = (first_row + pass + i) * (heads + 1);
            const long head_at = query_at + key_group * group_heads + first_head;
            if (first_head == 0) sum.real = 0.0f, sum.integer = 0;
            threadgroup const float* mine = dots + i * some_heads * kTileKeys + lane;
            sum = add_heads(call, sum, mine, some_heads, factors + head_at, biases + head_at, codes.scale);
            if (first_head + some_heads < group_heads) continue;
            const float term = scale_sum(call, sum, factors + query_at + heads, codes.scale);
            const int at = (pass + i) * kTileKeys + lane;
            totals[at] = key_group == 0 ? term : add_unfused(totals[at], term);
          }
        }
      }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);  // the run's totals are whole
    for (int member = run + group; member < stop && column < call.columns; member += kGroups) {
      const long query = first_query + member, row = first_row + member;
      const bool is_seen = key.data >= 0 && position >= read_bound(starts, call.starts, batch, query, 0, keys.length) &&
                           position < read_bound(ends, call.ends, batch, query, keys.length, keys.length);
      device const float* offset = biases + row * (heads + 1) + heads;
      out[row * call.columns + column] = final_score(call, totals[member * kTileKeys + lane], offset, is_seen);
    }
    run = stop;
  }
}
