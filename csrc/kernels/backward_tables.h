// The indexer's last two products, by the method of Four Russians. ReLU's derivative is 0 or 1, so a head's gradient
// is the sum of some scaled rows, and a row's the sum of some weighted heads. A table holds all 16 sums of four
// vectors, and one addition from it does the work of four multiply-adds.
//
// Four bits are kept as a byte, the entry's number times 8, which an x86 address can scale to a vector's size.
#pragma once

namespace ic::IC_ISA::backward {

constexpr int kTables = 8;  // at once: with four vectors to an entry, that is 32 KiB for AVX-512

template <int V>
struct Table {
  F entries[V][16];

  // Entry e is the sum of the term(i, vector) for which bit i of e is set.
  template <class Term>
  IC_INLINE void build(Term term) {
    IC_UNROLL for (int v = 0; v < V; ++v) {
      const F a = term(0, v), b = term(1, v), c = term(2, v), d = term(3, v);
      const F low[4] = {F{}, a, b, a + b}, high[4] = {F{}, c, d, c + d};
      IC_UNROLL for (int e = 0; e < 16; ++e)
        entries[v][e] = e < 4 ? low[e] : e % 4 ? low[e % 4] + high[e / 4] : high[e / 4];
    }
  }
};

// The sum of one entry from each of N tables: the one that byte(table) names.
template <int N, int V, class Byte>
IC_INLINE void look_up(const Table<V>* tables, Byte byte, F (&sums)[V]) {
  IC_UNROLL for (int table = 0; table < N; ++table) {
    const Table<V>* shifted = (const Table<V>*)in_register((const char*)tables + byte(table) * (sizeof(F) / 8));
    IC_UNROLL for (int v = 0; v < V; ++v) {
      const F entry = shifted[table].entries[v][0];
      sums[v] = in_register(table ? sums[v] + entry : entry);
    }
  }
}

// Calls body(Constant<vectors>, column) for strips of a row, whose size is a multiple of kStrip.
template <class Body>
IC_INLINE void for_each_table_strip(int64_t columns, Body body) {
  constexpr int kNarrow = kStrip / kLanes, kWide = kNarrow < 4 ? 4 : kNarrow;
  int64_t column = 0;
  for (; column + kWide * kLanes <= columns; column += kWide * kLanes) body(Constant<kWide>{}, column);
  if constexpr (kNarrow < kWide)
    if (column < columns) body(Constant<kNarrow>{}, column);
}

// Turns each word's 16 bits into four bytes.
IC_INLINE void spread_bits(std::uint32_t* words, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const U bits = load<U>(words + i), pairs = (bits | bits << 8) & 0x00ff00ff;
    store(words + i, ((pairs | pairs << 4) & 0x0f0f0f0f) << 3);
  }
}

inline void relu_bits(ReluConstants constants, Grid grid, const float* upstream, float* dots, ReluBits out) {
  constexpr int V = 16 / kLanes;
  const int64_t units = grid.pitch / 16;
  for (int64_t head = 0; head < grid.pitch; head += 16) {
    F bias[V], sum[V], sum_times_dots[V];
    IC_UNROLL for (int v = 0; v < V; ++v)
      bias[v] = load<F>(constants.bias + head + v * kLanes), sum[v] = sum_times_dots[v] = F{};
    for (int64_t first = 0; first < grid.rows; first += 16) {
      I by_rows[V] = {}, bit = splat(int32_t{1});
      for (int64_t row = first; row < min(first + 16, grid.rows); ++row, bit += bit) {
        unsigned by_heads = 0;
        IC_UNROLL for (int v = 0; v < V; ++v) {
          float* at = dots + row * grid.pitch + head + v * kLanes;
          const F biased = load<F>(at) + bias[v];  // as integers, positive floats are positive too
          const F passed = (I)biased > 0 ? splat(upstream[row]) : F{};
          sum[v] += passed;
          sum_times_dots[v] = fma(passed, biased, sum_times_dots[v]);
          by_rows[v] = (I)biased > 0 ? by_rows[v] | bit : by_rows[v];
          by_heads |= greater((I)biased, I{}) << v * kLanes;
          store(at, passed);
        }
        out.by_heads[row * units + head / 16] = by_heads;
      }
      IC_UNROLL for (int v = 0; v < V; ++v)
        store(out.by_rows + first / 16 * grid.pitch + head + v * kLanes, by_rows[v]);
    }
    IC_UNROLL for (int v = 0; v < V; ++v) {
      add_to(constants.passed + head + v * kLanes, sum[v]);
      add_to(constants.passed_times_dots + head + v * kLanes, sum_times_dots[v]);
    }
  }
  spread_bits(out.by_rows, ceil_div(grid.rows, 16) * grid.pitch);
  spread_bits(out.by_heads, grid.rows * units);
}

// For one strip, and 16 * Units rows from `first` on.
template <int Units, int V>
void sum_rows(const BitSums& task, int64_t first, int64_t column, Table<V>* tables) {
  const Grid grid = task.grid;
  for (int table = 0; table < 4 * Units; ++table) {
    const float* rows[4];
    F factors[4];
    IC_UNROLL for (int i = 0; i < 4; ++i) {
      const int64_t row = min(first + 4 * table + i, grid.rows - 1);  // no bit names one past the end
      rows[i] = (const float*)task.rows[row] + column, factors[i] = splat(task.upstream[row]);
    }
    tables[table].build([&](int i, int v) { return load<F>(rows[i] + v * kLanes) * factors[i]; });
  }
  const std::uint8_t* bytes = (const std::uint8_t*)(task.by_rows + first / 16 * grid.pitch);
  const int64_t stride = task.columns;
  float* sums = task.sums + column;
  for (int64_t head = 0; head < grid.heads; ++head, bytes += 4, sums += stride) {
    F found[V];
    look_up<4 * Units>(tables, [&](int table) { return bytes[table / 4 * 4 * grid.pitch + table % 4]; }, found);
    IC_UNROLL for (int v = 0; v < V; ++v) add_to(sums + v * kLanes, found[v]);
  }
}

inline void look_up_for_heads(const BitSums& task, float* scratch) {
  for_each_table_strip(task.columns, [&](auto vectors, int64_t column) {
    for (int64_t first = 0; first < task.grid.rows; first += 4 * kTables)
      with_constant<kTables / 4>(ceil_div(task.grid.rows - first, 16), [&](auto units) {
        sum_rows<units.value>(task, first, column, (Table<vectors.value>*)scratch);
      });
  });
}

// For one strip, and 16 * Units heads from `head` on.
template <int Units, int V>
void sum_heads(const BitUpdate& update, int64_t head, int64_t column, Table<V>* tables) {
  for (int table = 0; table < 4 * Units; ++table) {
    const float* heads = update.heads + (head + 4 * table) * update.columns + column;
    tables[table].build([&](int i, int v) { return load<F>(heads + i * update.columns + v * kLanes); });
  }
  const std::uint8_t* by_heads = (const std::uint8_t*)update.by_heads + head / 4;
  const int64_t row_bytes = update.pitch / 4, count = update.count;
  float* const* rows = update.rows;
  const int32_t* places = update.places;
  const float* upstream = update.upstream;
  for (int64_t i = 0; i < count; ++i) {
    const float* later = rows[i + BitUpdate::kAhead] + column;
    IC_UNROLL for (int at = 0; at < V * kLanes; at += 16) __builtin_prefetch(later + at, 1);
    const std::uint8_t* bytes = by_heads + places[i] * row_bytes;
    const F factor = splat(upstream[places[i]]);
    float* row = rows[i] + column;
    F found[V];
    look_up<4 * Units>(tables, [&](int table) { return bytes[table]; }, found);
    IC_UNROLL for (int v = 0; v < V; ++v) store(row + v * kLanes, fma(found[v], factor, load<F>(row + v * kLanes)));
  }
}

inline void look_up_for_rows(const BitUpdate& update, float* scratch) {
  for_each_table_strip(update.columns, [&](auto vectors, int64_t column) {
    for (int64_t head = 0; head < update.pitch; head += 4 * kTables)
      with_constant<kTables / 4>((update.pitch - head) / 16, [&](auto units) {
        sum_heads<units.value>(update, head, column, (Table<vectors.value>*)scratch);
      });
  });
}

}  // namespace ic::IC_ISA::backward
