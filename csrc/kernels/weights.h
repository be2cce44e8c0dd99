// Reading a weight matrix in any of its numbers. cache/weights.py is the specification.
#pragma once

namespace ic::IC_ISA {

constexpr int kStepColumns = 2 * kLanes;

template <Number N>
struct Weights {
  static constexpr bool kHasScales = N != Number::f32 && N != Number::bf16;
  static constexpr int kBits = N == Number::f32 ? 32 : N == Number::bf16 ? 16 : N <= Number::int8 ? 8 : 4;
  static constexpr int kStepBytes = kStepColumns * kBits / 8;
  static constexpr float kUnit = N == Number::e4m3 ? 256 : 1;  // what `read` leaves its values to be multiplied by

  // One step of a row, without its scales.
  static IC_INLINE TwoVectors read(const char* step) {
    if constexpr (N == Number::e4m3) return widen_e4m3(load<BytePairs>(step), 1 / kUnit);
    else return {vector(step), vector(step + kStepBytes / 2)};
  }

  // The same for a row's last step, which may be short. Inlining what is so seldom run would only slow the build.
  __attribute__((noinline)) static TwoVectors read_some(const char* step, int64_t columns) {
    char bytes[kStepBytes] = {};
    __builtin_memcpy(bytes, step, min(kStepBytes, ceil_div(columns * kBits, 8)));
    return read(bytes);
  }

 private:
  static IC_INLINE F vector(const char* at) {
    if constexpr (N == Number::bf16) return widen_bf16(load<Halves>(at));
    else if constexpr (N == Number::int8) return __builtin_convertvector(widen(load<Bytes>(at)), F);
    else if constexpr (N == Number::int4) return int4_values(load_nibbles(at));
    else if constexpr (N == Number::e2m1) return e2m1_values(load_nibbles(at));
    else return load<F>(at);
  }
};

template <class Body>
IC_INLINE void with_weights(Number number, Body body) {
  switch (number) {
    case Number::bf16: return body(Weights<Number::bf16>{});
    case Number::e4m3: return body(Weights<Number::e4m3>{});
    case Number::int8: return body(Weights<Number::int8>{});
    case Number::int4: return body(Weights<Number::int4>{});
    case Number::e2m1: return body(Weights<Number::e2m1>{});
    default: return body(Weights<Number::f32>{});
  }
}

// The fp32 scales of the row that is being read. They are converted again only where a new block of rows begins.
class RowScales {
 public:
  // `room` holds a padded row.
  void start(const Matrix& matrix, float* room) {
    const int64_t block = matrix.scales.block_columns;
    const bool is_power = block >= kMaxLanes && !(block & (block - 1));
    scales_ = &matrix.scales, values_ = room, end_ = 0;
    count_ = ceil_div(matrix.columns, block);
    shift_ = count_ == 1 ? 62 : is_power ? __builtin_ctzll(block) : -1;
  }

  // Rows must not descend. Returns whether the scales changed.
  bool move_to(int64_t row) {
    if (row < end_) return false;
    const int64_t block = row / scales_->block_rows;
    end_ = (block + 1) * scales_->block_rows;
    convert(scales_->data + block * scales_->row_step);
    return true;
  }

  // Whether no vector of a row spans two blocks, so that a column's scale is number `column >> shift()`.
  bool is_regular() const { return shift_ >= 0; }
  int shift() const { return shift_; }

 private:
  __attribute__((noinline)) void convert(const char* stored) {
    const Number number = scales_->number;
    const int64_t step = scales_->column_step;
    if (number == Number::ue8m0 || number == Number::e4m3) {
      for (int64_t i = 0; i < count_; i += kStepColumns) convert_codes(stored + i * step, count_ - i, values_ + i);
    } else {
      const Dtype dtype = number == Number::f32 ? Dtype::f32 : number == Number::bf16 ? Dtype::bf16 : Dtype::f16;
      Fp32::stage({stored, count_, step, dtype}, (char*)values_);
    }
    if (const float divisor = scales_->divisor; divisor != 1)
      for (int64_t i = 0; i < count_; i += kLanes) store(values_ + i, load<F>(values_ + i) / divisor);
    if (is_regular()) values_[count_] = 0;  // a row's last step may reach one block past its end
  }

  void convert_codes(const char* stored, int64_t count, float* out) const {
    char gathered[kStepColumns] = {};
    if (scales_->column_step != 1 || count < kStepColumns) {
      for (int64_t i = 0; i < min(count, kStepColumns); ++i) gathered[i] = stored[i * scales_->column_step];
      stored = gathered;
    }
    if (scales_->number == Number::e4m3) return Fp32::put((char*)out, 0, widen_e4m3(load<BytePairs>(stored), 1));
    for (int i = 0; i < kStepColumns; i += kLanes) {
      const I codes = widen(load<Bytes>(stored + i)) & 0xff;
      store(out + i, codes == 255 ? splat(0x7fc00000) : max(codes << 23, splat(1 << 22)));
    }
  }

  const Scales* scales_;
  float* values_;
  int64_t count_, end_;  // scales in a row, and the first row that they do not serve
  int shift_;            // from a column to its block
};

// scale(column) gives the scales of the vector that starts there.
template <class W, class Scale, class Put>
IC_INLINE void widen_row(const char* row, int64_t columns, Scale scale, Put put, char* out) {
  int64_t column = 0;
  for (; column + kStepColumns <= columns; column += kStepColumns, row += W::kStepBytes) {
    __builtin_prefetch(row + 1024);
    const TwoVectors values = W::read(row);
    put(out, column, values.first * W::kUnit * scale(column), kLanes);
    put(out, column + kLanes, values.second * W::kUnit * scale(column + kLanes), kLanes);
  }
  if (const int64_t left = columns - column) {
    const TwoVectors values = W::read_some(row, left);
    put(out, column, values.first * W::kUnit * scale(column), left);
    if (left > kLanes) put(out, column + kLanes, values.second * W::kUnit * scale(column + kLanes), left - kLanes);
  }
}

inline void widen_rows(const Matrix& matrix, int64_t first, int64_t count, float* scratch, Dtype dtype, char* out) {
  const int64_t columns = matrix.columns, out_step = columns * (dtype == Dtype::f32 ? 4 : 2);
  float* for_each_column = scratch + round_up(columns, kColumnStep);
  RowScales scales;
  scales.start(matrix, scratch);
  with_weights(matrix.number, [&](auto weights) {
    using W = decltype(weights);
    with_writer(dtype, [&](auto put) {
      for (int64_t r = first; r < first + count; ++r, out += out_step) {
        const char* row = matrix.data + r * matrix.row_step;
        const auto widen_by = [&](auto scale) { widen_row<W>(row, columns, scale, put, out); };
        if constexpr (!W::kHasScales) {
          return;  // torch widens floats
        } else if (const bool is_new = scales.move_to(r); scales.is_regular()) {
          widen_by([scratch, shift = scales.shift()](int64_t column) { return scratch[column >> shift]; });
        } else {
          for (int64_t i = 0; is_new && i < columns; ++i) for_each_column[i] = scratch[i / matrix.scales.block_columns];
          widen_by([for_each_column](int64_t column) { return load<F>(for_each_column + column); });
        }
      }
    });
  });
}

}  // namespace ic::IC_ISA
