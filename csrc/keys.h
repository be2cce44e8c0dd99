// Finding a request's keys: in a plain tensor, or in pages through a block table.
#pragma once

#include "tensor.h"

namespace ic {

// Mirrored by `describe_keys` in backends/cpu.py.
struct Keys {
  Tensor rows;      // [pages, tokens in a page, *] or [pages, tokens, G, D]; without a table, a request is one page
  Tensor table;     // [requests, pages of a request], or absent
  Tensor requests;  // [B,T], or absent where the batch index is the request
  Format format;
  int64_t size;         // elements in a key
  int64_t scale_bytes;  // of a token's bytes, those that are kept at the end of its page

  int64_t count() const { return rows.size[1] * (table.data ? table.size[1] : 1); }
  Coding coding() const { return {format, rows.dtype, size, rows.step(last_axis())}; }
  int last_axis() const { return rows.size[3] ? 3 : 2; }
  int64_t groups() const { return rows.size[3] ? rows.size[2] : 1; }

  // Of a key's data, or 0 if that is not one run.
  int64_t bytes() const {
    return rows.stride[last_axis()] == 1 ? row_bytes(rows.dtype, rows.size[last_axis()]) - scale_bytes : 0;
  }

  // Whether each is one run of fp32, bf16 or fp16.
  bool are_plain_floats() const { return format == Format::plain && rows.dtype != Dtype::q8_0 && bytes(); }

  // Whether `scan` can read them where they are.
  bool are_scannable() const { return are_plain_floats() && bytes() % 16 == 0; }

  // -1 if there is no such request.
  int64_t request(int64_t batch, int64_t query) const {
    const int64_t number = requests.data ? requests.integer(batch, query) : batch;
    return number >= 0 && number < (table.data ? table : rows).size[0] ? number : -1;
  }

  // The page in one column of a request's table, or -1 if it does not exist.
  int64_t page(int64_t request, int64_t column) const {
    const int64_t number = table.data ? table.integer(request, column) : request;
    return number >= 0 && number < rows.size[0] ? number : -1;
  }

  // One key, at a position below count().
  Key find(int64_t request, std::uint32_t position, int64_t group) const {
    const std::uint32_t tokens = rows.size[1];
    const int64_t page = this->page(request, table.data ? position / tokens : 0);
    if (page < 0) return {};
    const int64_t slot = table.data ? position % tokens : position, step = rows.step(1) - scale_bytes;
    const char* first = rows.at(page, 0, group);
    return {first + slot * step, scale_bytes ? first + tokens * step + slot * scale_bytes : first + slot * step};
  }

  // One group of a run of keys. Returns how many of them exist.
  int64_t locate(int64_t request, Range positions, Key* out, int64_t group = 0) const {
    const int64_t tokens = rows.size[1], step = rows.step(1) - scale_bytes, scale_step = scale_bytes;
    int64_t column = table.data ? positions.begin / tokens : 0, slot = positions.begin - column * tokens;
    int64_t present = 0;
    for (const Key* end = out + positions.size(); out < end; ++column, slot = 0) {
      const int64_t page = this->page(request, column), count = std::min<int64_t>(end - out, tokens - slot);
      if (page < 0) {
        out = std::fill_n(out, count, Key{});
        continue;
      }
      const char* first = rows.at(page, 0, group);
      const char* scales = scale_step ? first + tokens * step : first;
      for (int64_t i = slot; i < slot + count; ++i) *out++ = {first + i * step, scales + i * scale_step};
      present += count;
    }
    return present;
  }
};

inline const Engine& engine_for(const Kernels& kernels, const Tensor& q, const Keys& keys) {
  const bool fits_bf16 = keys.format != Format::plain || keys.rows.dtype == Dtype::bf16;
  return kernels.bf16 && q.dtype == Dtype::bf16 && fits_bf16 ? *kernels.bf16 : *kernels.fp32;
}

}  // namespace ic
