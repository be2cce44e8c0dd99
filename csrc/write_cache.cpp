// Schedules what fills a cache: the Hadamard transform, and quantising and storing rows.
#include "entry.h"
#include "layer_ops.h"

namespace ic {
namespace {

void copy_elements(Row from, char* to, int64_t step) {
  const int64_t bytes = byte_size(from.dtype);
  if (from.stride == bytes && step == bytes) return (void)std::memcpy(to, from.data, from.size * bytes);
  for (int64_t i = 0; i < from.size; ++i) std::memcpy(to + i * step, from.data + i * from.stride, bytes);
}

// Scratch holds two padded rows.
void write_row(const Kernels& kernels, const WriteCacheCall& call, Row row, Key to, float* scratch) {
  const Coding coding = call.keys.coding();
  char *data = (char*)to.data, *narrow = (char*)(scratch + padded(row.size));
  if (coding.format == Format::plain && row.dtype == coding.dtype) return copy_elements(row, data, coding.stride);

  stage_padded(kernels, row, scratch);
  if (coding.format != Format::plain)
    return kernels.layer->encode(coding.format, call.ue8m0, scratch, row.size, data, (char*)to.scales);
  kernels.layer->narrow_row(scratch, row.size, coding.dtype, narrow);
  copy_elements({narrow, row.size, byte_size(coding.dtype), coding.dtype}, data, coding.stride);
}

// Each task owns some of the slots and takes its rows in order, so a slot that is named twice gets the later row.
void write_cache(Runtime& runtime, const WriteCacheCall& call) {
  constexpr int64_t kSlotRun = 16;  // neighbours go to one task, since their scales share a cache line
  const Keys& keys = call.keys;
  const int64_t count = call.slots.size[0], groups = keys.groups(), page_size = keys.rows.size[1];
  const int64_t tasks = runtime.workers(ceil_div(count, rows_per_task(groups * keys.size)));
  const auto scratch = runtime.reserve<float>(tasks, 2 * padded(keys.size));
  if (!runtime.fits()) return;

  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t slot = call.slots.integer(i, 0);
      if (slot < 0 || slot / page_size >= keys.rows.size[0] || slot / kSlotRun % tasks != task) continue;
      for (int64_t group = 0; group < groups; ++group)
        write_row(runtime.kernels, call, row_of(call.values, i * groups + group),
                  keys.find(slot / page_size, slot % page_size, group), scratch[worker]);
    }
  });
}

void hadamard(Runtime& runtime, const HadamardCall& call) {
  const int64_t rows = call.x.size[0], size = call.x.size[1], run = rows_per_task(size), tasks = ceil_div(rows, run);
  const auto scratch = runtime.reserve<float>(runtime.workers(tasks), padded(size));
  if (!runtime.fits()) return;

  const Kernels& kernels = runtime.kernels;
  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) {
      stage_padded(kernels, row_of(call.x, row), scratch[worker]);
      kernels.layer->hadamard(scratch[worker], size, call.factor);
      kernels.layer->narrow_row(scratch[worker], size, call.out.dtype, call.out.at(row));
    }
  });
}

}  // namespace
}  // namespace ic

IC_OP(write_cache)
IC_OP(hadamard)
