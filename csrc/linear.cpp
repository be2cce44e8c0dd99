// Schedules the linear layers of a decode step: a task is a run of rows of one matrix, or all of a transposed one.
#include "entry.h"
#include "layer_ops.h"

namespace ic {
namespace {

// Row `number` along the last axis, counted over all the other axes.
Row row_of(const Tensor& tensor, int64_t number) {
  const int last = tensor.axes() - 1;
  const char* data = tensor.data;
  for (int axis = last - 1; axis >= 0; --axis) {
    data += number % tensor.size[axis] * tensor.step(axis);
    number /= tensor.size[axis];
  }
  return {data, tensor.size[last], tensor.step(last), tensor.dtype};
}

}  // namespace

void linear(Runtime& runtime, const LinearCall& call) {
  const Tensor &x = call.x, &weight = call.weight, &bias = call.bias;
  const int last = weight.axes() - 1;
  const int64_t heads = last == 2 ? weight.size[0] : 1, outputs = weight.size[last - 1], columns = weight.size[last];
  const int64_t row_step = weight.step(last - 1), column_step = weight.step(last);
  int64_t x_rows = 1;
  for (int axis = 0; axis < x.axes() - 1; ++axis) x_rows *= x.size[axis];
  const int64_t tokens = x_rows / heads;
  const int64_t padded = round_up(columns, kMaxLanes), padded_outputs = round_up(outputs, kMaxLanes);
  const bool transposed = weight.stride[last] != 1;
  const int64_t blocks = transposed ? 1 : ceil_div(outputs, kRowBlock), tasks = heads * blocks;
  const int64_t workers = runtime.workers(tasks);
  const auto inputs = runtime.reserve<float>(workers, tokens * padded);
  const auto loaded = runtime.reserve<int64_t>(workers, 1);  // the head whose inputs a worker holds
  const auto totals = runtime.reserve<float>(workers, transposed ? tokens * padded_outputs : 0);
  if (!runtime.fits()) return;

  const Kernels& kernels = runtime.kernels;
  for (int64_t worker = 0; worker < workers; ++worker) *loaded[worker] = -1;
  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    const int64_t head = task / blocks, first = task % blocks * kRowBlock;
    const int64_t rows = std::min(kRowBlock, outputs - first);
    const char* matrix = weight.at(head);
    const auto write = [&](int64_t token, const float* sums, int64_t count) {
      char* out = call.out.data + ((token * heads + head) * outputs + first) * byte_size(call.out.dtype);
      kernels.store_scaled(sums, count, 1.f, call.out.dtype, out);
    };
    for (int64_t token = 0; *loaded[worker] != head && token < tokens; ++token) {
      float* input = inputs[worker] + token * padded;
      kernels.fp32->stage(row_of(x, token * heads + head), (char*)input);
      std::fill(input + columns, input + padded, 0.f);
    }
    *loaded[worker] = head;

    if (transposed) {
      kernels.layer->combine(inputs[worker], tokens, {matrix, outputs, row_step, weight.dtype}, column_step, columns,
                             totals[worker]);
      for (int64_t token = 0; token < tokens; ++token) write(token, totals[worker] + token * padded_outputs, outputs);
      return;
    }
    float sums[kMaxVectors][kRowBlock] = {}, offsets[kRowBlock] = {};
    kernels.layer->project(inputs[worker], tokens, {matrix + first * row_step, columns, column_step, weight.dtype},
                           row_step, rows, sums);
    if (bias.data) kernels.fp32->stage({bias.at(first), rows, bias.step(0), bias.dtype}, (char*)offsets);
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t r = 0; r < kRowBlock; ++r) sums[token][r] += offsets[r];
      write(token, sums[token], rows);
    }
  });
}

}  // namespace ic

IC_OP(linear)
