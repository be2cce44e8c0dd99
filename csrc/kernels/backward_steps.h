// What lies between the products: from each row and head's dot products to its weights.
#pragma once

namespace ic::IC_ISA::backward {

// Fills the rest of the grid's last period, and returns where that ends.
IC_INLINE int64_t pad(float* values, Grid grid, float filler) {
  const int64_t end = round_up(grid.rows * grid.pitch, grid.period);
  for (int64_t i = grid.rows * grid.pitch; i < end; ++i) values[i] = filler;
  return end;
}

IC_INLINE float add_lanes(F vector) {
  const Quad quad = add_quads(vector);
  return (quad[0] + quad[1]) + (quad[2] + quad[3]);
}

inline float dot(const float* a, const float* b, int64_t count) {
  F sum{};
  for (int64_t i = 0; i < count; i += kLanes) sum = fma(load<F>(a + i), load<F>(b + i), sum);
  return add_lanes(sum);
}

inline void softmax_step(SoftmaxConstants constants, Grid grid, float* key_dots, float* value_dots) {
  for (int64_t first = 0; first < grid.period; first += kLanes) {
    const F lse = load<F>(constants.lse + first), share = load<F>(constants.share + first);
    const F offset = load<F>(constants.offset + first);
    for (int64_t i = first; i < grid.rows * grid.pitch; i += grid.period) {
      // The forward pass may have added in another order, which can leave a huge logit above its own lse.
      const F exponent = load<F>(key_dots + i) * constants.scale - lse;
      const F softmax = exp_nonpositive(select(exponent > 0, F{}, exponent));
      store(key_dots + i, softmax * fma(load<F>(value_dots + i), share, offset) * constants.scale);
      store(value_dots + i, softmax * share);
    }
  }
}

inline void relu_step(ReluConstants constants, Grid grid, Upstream upstream, float* scratch, float* dots) {
  // A query's last store may run past its heads, and the next query's first overwrites that.
  const int64_t heads = upstream.heads_per_query;
  for (int64_t row = 0; row < grid.rows; ++row) {
    const float* from = upstream.values + upstream.places[row];
    float* to = scratch + row * grid.pitch;
    for (int64_t query = 0; query < upstream.queries; ++query, from += upstream.stride, to += heads)
      for (int64_t head = 0; head < heads; head += kLanes) store(to + head, splat(*from));
  }
  const int64_t end = pad(scratch, grid, 0);

  for (int64_t first = 0; first < grid.period; first += kLanes) {
    const F weight = load<F>(constants.weights + first), bias = load<F>(constants.bias + first);
    F sum{}, sum_times_dots{};
    for (int64_t i = first; i < end; i += grid.period) {
      // A row that only another query sees may have overflowed for this one.
      const F gradient = load<F>(scratch + i), biased = gradient != 0 ? load<F>(dots + i) + bias : F{};
      const F passed = biased > 0 ? gradient : F{};
      sum += passed;
      sum_times_dots = fma(passed, biased, sum_times_dots);
      store(dots + i, passed * weight);
    }
    add_to(constants.passed + first, sum);
    add_to(constants.passed_times_dots + first, sum_times_dots);
  }
}

// Joins the copies that a period holds of each head's number, and gives the result to them all.
template <class Join>
IC_INLINE void fold(float* period, Grid grid, Join join) {
  for (int64_t i = grid.pitch; i < grid.period; ++i) period[i] = join(period[i - grid.pitch], period[i]);
  for (int64_t i = grid.period - grid.pitch - 1; i >= 0; --i) period[i] = period[i + grid.pitch];
}

inline void add_softmaxes(float* dots, Grid grid, float scale, const float* sinks, float* scratch, float* out) {
  float *peaks = scratch, *factors = scratch + grid.period;
  const int64_t size = grid.rows * grid.pitch;
  for (int64_t i = 0; i < size; i += kLanes) store(dots + i, load<F>(dots + i) * scale);
  const int64_t end = pad(dots, grid, -__builtin_inff());

  for (int64_t first = 0; first < grid.period; first += kLanes) {
    F peak = splat(-__FLT_MAX__);  // a finite start keeps a head whose logits are all -inf from becoming NaN
    for (int64_t i = first; i < end; i += grid.period) peak = max(load<F>(dots + i), peak);
    store(peaks + first, peak);
  }
  fold(peaks, grid, [](float a, float b) { return a > b ? a : b; });

  for (int64_t first = 0; first < grid.period; first += kLanes) {
    const F peak = load<F>(peaks + first);
    F sum{};
    for (int64_t i = first; i < end; i += grid.period) {
      // Subnormal products are slow on some processors, so a weight below 2^-100 is 0.
      const F exponent = load<F>(dots + i) - peak, weight = exponent < -69.f ? F{} : exp_nonpositive(exponent);
      store(dots + i, weight);
      sum += weight;
    }
    store(factors + first, sum);
  }
  fold(factors, grid, [](float a, float b) { return a + b; });
  for (int64_t head = 0; head < grid.heads; ++head)
    if (factors[head] != 0) factors[head] = 1 / (factors[head] + __builtin_expf(sinks[head] - peaks[head]));

  const int64_t whole = grid.heads / 4 * 4;
  for (int64_t row = 0; row < grid.rows; ++row) {
    const float* weights = dots + row * grid.pitch;
    Quad sums{};
    for (int64_t head = 0; head < whole; head += 4) sums += load<Quad>(weights + head) * load<Quad>(factors + head);
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (int64_t head = whole; head < grid.heads; ++head) sum += weights[head] * factors[head];
    out[row] += sum;
  }
}

}  // namespace ic::IC_ISA::backward
