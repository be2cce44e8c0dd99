// Exact top-k of one row: guess a floor from a sample, keep the scores above it, and search those.
// The guess affects only speed. A full list is cut to its exact best, and too high a floor is retried.
#pragma once

namespace ic::IC_ISA {

constexpr int32_t kInfinity = 0x7f800000;  // finite scores sort strictly between -kInfinity and kInfinity
constexpr int64_t kCountStep = 4 * kLanes;

// Sign and magnitude to two's complement: integers that order as the floats do, with -0 equal to +0.
template <class Bits>
IC_INLINE Bits to_sort_key(Bits bits) {
  const Bits sign = bits >> 31;
  return ((bits & 0x7fffffff) ^ sign) - sign;
}

inline int64_t count_above(const int32_t* sort_keys, int64_t count, int32_t floor) {
  I negated[4] = {};
  for (int64_t i = 0; i < count; i += kCountStep)
    IC_UNROLL for (int j = 0; j < 4; ++j) negated[j] += load<I>(sort_keys + i + j * kLanes) > floor;
  const I sum = negated[0] + negated[1] + negated[2] + negated[3];
  int32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total -= sum[lane];
  return total;
}

// The best k of some sort keys are the `above` that exceed `sort_key`, and the first k - above that equal it.
struct Cut {
  int32_t sort_key;
  int64_t above;
};

// Bisects on the value, for k <= count. Pads `sort_keys` to a multiple of kCountStep.
inline Cut find_cut(int32_t* sort_keys, int64_t count, int64_t k) {
  int32_t lowest = kInfinity, highest = -kInfinity;
  for (int64_t i = 0; i < count; ++i) {
    lowest = sort_keys[i] < lowest ? sort_keys[i] : lowest;
    highest = sort_keys[i] > highest ? sort_keys[i] : highest;
  }
  for (int j = 0; j < 4; ++j) store(sort_keys + count + j * kLanes, splat(INT32_MIN));

  Cut cut = {highest, 0};
  for (int64_t low = lowest; low < cut.sort_key && cut.above < k;) {
    const int32_t middle = (low + cut.sort_key) >> 1;
    const int64_t above = count_above(sort_keys, count, middle);
    if (above > k)
      low = middle + 1;
    else
      cut = {middle, above};
  }
  return cut;
}

// Cuts a list of more than k to k. Returns a sort key that a later score must exceed to get in.
inline int32_t cut_list(Shortlist& list, int64_t k) {
  int32_t *sort_keys = list.sort_keys, *positions = list.positions;
  const int64_t count = list.count;
  const Cut cut = find_cut(sort_keys, count, k);
  int64_t ties = k - cut.above, kept = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const I sort_key = load<I>(sort_keys + i), position = load<I>(positions + i);
    unsigned keep = greater(sort_key, splat(cut.sort_key));
    if (ties > 0) {
      unsigned tied = greater(sort_key, splat(cut.sort_key - 1)) & ~keep;
      for (; tied && ties > 0; tied &= tied - 1, --ties) keep |= tied & -tied;
    }
    compress(sort_keys + kept, sort_key, keep);
    compress(positions + kept, position, keep);
    kept += count_bits(keep);
  }
  list.count = kept;
  return cut.sort_key;
}

inline void keep_best(Shortlist& list, int64_t k) {
  if (list.count > k) cut_list(list, k);
}

// A sort key that at least k scores very probably exceed. `sample` has room for `room` entries and padding.
inline int32_t guess_floor(const float* scores, int64_t count, int64_t k, int32_t* sample, int64_t room) {
  constexpr int64_t kRun = 4;  // neighbours sampled together, since each run costs a cache miss
  const int64_t size = min(count / 32, min(room, 4096)) / kRun * kRun;
  if (size < 64 || count < 3 * k) return -kInfinity;
  const int64_t stride = count / (size / kRun);
  for (int64_t i = 0; i < size / kRun; ++i) {
    // A golden-ratio jitter within each stride, so that a periodic row cannot alias with the sample.
    const int64_t jitter = (int64_t{std::uint32_t(i) * 0x9e3779b9u} * (stride - kRun)) >> 32;
    __builtin_memcpy(sample + i * kRun, scores + i * stride + jitter, kRun * 4);
  }
  for (int64_t i = 0; i < size; ++i) {
    const int32_t sort_key = to_sort_key(sample[i]);
    sample[i] = sort_key < kInfinity && sort_key > -kInfinity ? sort_key : 1 - kInfinity;
  }
  const double expected = double(size) * k / count;
  const int64_t place = int64_t(expected + 3 * __builtin_sqrt(expected)) + 3;
  return find_cut(sample, size, min(place, size)).sort_key - 1;
}

// Lists the scores that sort above `floor`, less some that are known not to be among the best k.
inline void filter(const float* scores, int64_t count, int64_t k, int64_t capacity, int32_t floor, Shortlist& list) {
  int32_t *sort_keys = list.sort_keys, *positions = list.positions;
  int64_t kept = 0;
  U position;
  for (int lane = 0; lane < kLanes; ++lane) position[lane] = lane;
  const auto take = [&](I bits, unsigned lanes) {
    const I sort_key = to_sort_key(bits);
    const unsigned keep = greater(sort_key, splat(floor)) & greater(splat(kInfinity), sort_key) & lanes;
    compress(sort_keys + kept, sort_key, keep);
    compress(positions + kept, (I)position, keep);
    kept += count_bits(keep);
    position += kLanes;
  };

  bool has_k = false;
  for (int64_t i = 0; i < count;) {
    const int64_t end = min(i + kFilterStep, count);
    for (; i + kLanes <= end; i += kLanes) {
      __builtin_prefetch(scores + i + 1024);  // the hardware alone stops at each 4 KiB page
      take(load<I>(scores + i), ~0u);
    }
    if (i < end) take(load_some<I>(scores + i, (end - i) * 4), (1u << (end - i)) - 1);
    i = end;
    if (kept >= k && !has_k) {
      // Later scores at the lowest admitted sort key would lose every tie. This keeps constant rows fast.
      has_k = true;
      ++floor;
    }
    if (kept > capacity) {
      list.count = kept;
      floor = cut_list(list, k);
      kept = k;
    }
  }
  list.count = kept;
}

inline void top(const float* scores, int64_t count, int64_t k, int64_t capacity, Shortlist& list) {
  const int32_t floor = guess_floor(scores, count, k, list.sort_keys, capacity);
  filter(scores, count, k, capacity, floor, list);
  if (list.count < k && floor > -kInfinity) filter(scores, count, k, capacity, -kInfinity, list);
  keep_best(list, k);
}

}  // namespace ic::IC_ISA
