// Schedules the linear layers of a decode step: a task is a run of rows of one matrix, or all of a transposed one.
#include "entry.h"
#include "projection.h"

namespace ic {
namespace {

// Head h has the matrix that lies h * head_step bytes after `weight`.
void project_heads(Runtime& runtime, const Tensor& x, const Matrix& weight, int64_t heads, int64_t head_step,
                   const Tensor& bias, const Tensor& out) {
  const int64_t tokens = row_count(x) / heads, stride = padded(weight.columns);
  const int64_t blocks = ceil_div(weight.rows, kRowBlock), tasks = heads * blocks;
  const auto inputs = runtime.reserve<float>(heads, tokens * stride);
  const auto scratch = runtime.reserve<float>(runtime.workers(tasks), projection_scratch(weight));
  if (!runtime.fits()) return;

  const Kernels& kernels = runtime.kernels;
  for (int64_t row = 0; row < tokens * heads; ++row)
    stage_padded(kernels, row_of(x, row), inputs[row % heads] + row / heads * stride);
  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    const int64_t head = task / blocks, first = task % blocks * kRowBlock;
    Matrix matrix = weight;
    matrix.data += head * head_step;
    project_block(kernels, {inputs[head], tokens, stride}, matrix, bias, first, scratch[worker],
                  [&](int64_t token, const float* sums, int64_t count) {
                    char* to = out.data + ((token * heads + head) * weight.rows + first) * byte_size(out.dtype);
                    kernels.layer->narrow_row(sums, count, out.dtype, to);
                  });
  });
}

void combine_heads(Runtime& runtime, const LinearCall& call, int64_t heads) {
  const Tensor &x = call.x, &weight = call.weight, &out = call.out;
  const int last = weight.axes() - 1;
  const int64_t outputs = weight.size[last - 1], columns = weight.size[last], tokens = row_count(x) / heads;
  const int64_t stride = padded(columns), out_stride = round_up(outputs, kMaxLanes);
  const auto inputs = runtime.reserve<float>(runtime.workers(heads), tokens * stride);
  const auto totals = runtime.reserve<float>(runtime.workers(heads), tokens * out_stride);
  if (!runtime.fits()) return;

  const Kernels& kernels = runtime.kernels;
  runtime.run(heads, [&](int64_t worker, int64_t head) {
    for (int64_t token = 0; token < tokens; ++token)
      stage_padded(kernels, row_of(x, token * heads + head), inputs[worker] + token * stride);
    const Row first = {weight.at(head), outputs, weight.step(last - 1), weight.dtype};
    kernels.layer->combine({inputs[worker], tokens, stride}, first, weight.step(last), columns, totals[worker]);
    for (int64_t token = 0; token < tokens; ++token) {
      char* to = out.data + (token * heads + head) * outputs * byte_size(out.dtype);
      kernels.layer->narrow_row(totals[worker] + token * out_stride, outputs, out.dtype, to);
    }
  });
}

void linear(Runtime& runtime, const LinearCall& call) {
  const Tensor& weight = call.weight;
  const int last = weight.axes() - 1;
  const int64_t heads = last == 2 ? weight.size[0] : 1;
  if (weight.stride[last] != 1) return combine_heads(runtime, call, heads);
  project_heads(runtime, call.x, matrix_of(weight), heads, weight.step(0), call.bias, call.out);
}

void quantized_linear(Runtime& runtime, const QuantizedLinearCall& call) {
  project_heads(runtime, call.x, call.weight, 1, 0, call.bias, call.out);
}

void dequantize(Runtime& runtime, const DequantizeCall& call) {
  const Matrix& weight = call.weight;
  const int64_t run = rows_per_task(weight.columns), tasks = ceil_div(weight.rows, run);
  const auto scratch = runtime.reserve<float>(runtime.workers(tasks), 2 * padded(weight.columns));
  if (!runtime.fits()) return;

  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    const int64_t first = task * run, count = std::min(run, weight.rows - first);
    runtime.kernels.layer->widen_rows(weight, first, count, scratch[worker], call.out.dtype, call.out.at(first));
  });
}

}  // namespace
}  // namespace ic

IC_OP(linear)
IC_OP(quantized_linear)
IC_OP(dequantize)
