// Schedules the steps between a projection and its use: a norm, RoPE, and storing the rows, perhaps in a cache.
#include "entry.h"
#include "layer_ops.h"

namespace ic {
namespace {

void norm_rope(Runtime& runtime, const NormRopeCall& call) {
  const Tensor &x = call.x, &out = call.out;
  const int last = x.axes() - 1, out_last = out.axes() - 1;
  const int token_axis = call.is_cache ? out_last - 1 : 1, head_axis = call.is_cache ? 1 : 2;
  const int64_t length = x.size[1], heads = last == 3 ? x.size[2] : 1, size = x.size[last];
  const int64_t tokens = x.size[0] * length, run = rows_per_task(heads * size), tasks = ceil_div(tokens, run);
  const auto affine = runtime.reserve<float>(2, padded(size));
  const auto scratch = runtime.reserve<float>(runtime.workers(tasks), 4 * padded(size));
  if (!runtime.fits()) return;

  const Kernels& kernels = runtime.kernels;
  Norm norm = {affine[0], call.bias.data ? affine[1] : nullptr, call.weight.size[0], float(call.eps)};
  if (call.weight.data) stage_padded(kernels, row_of(call.weight, 0), affine[0]);
  if (call.bias.data) stage_padded(kernels, row_of(call.bias, 0), affine[1]);

  runtime.run(tasks, [&](int64_t worker, int64_t task) {
    float *values = scratch[worker], *spare = values + padded(size);
    float *cos = spare + padded(size), *sin = cos + padded(size);
    const Rotation rotation = {cos, sin, call.rope_start, call.rope_width / 2, call.interleaved != 0};
    for (int64_t token = task * run; token < std::min(tokens, (task + 1) * run); ++token) {
      const int64_t b = token / length, t = token % length;
      const int64_t start = call.starts.data ? call.starts.integer(b, 0) : 0, room = out.size[token_axis];
      if (start < -call.offset - t || start >= room - call.offset - t) continue;
      const auto stage_angles = [&](const Tensor& angles, float* to) {
        stage_padded(kernels, {angles.at(b % angles.size[0], t), rotation.pairs, angles.step(2), angles.dtype}, to);
      };
      if (rotation.pairs) stage_angles(call.cos, cos), stage_angles(call.sin, sin);

      char* to = out.at(b) + (start + call.offset + t) * out.step(token_axis);
      for (int64_t head = 0; head < heads; ++head) {
        stage_padded(kernels, {x.at(b, t, head), size, x.step(last), x.dtype}, values);
        if (norm.size) kernels.layer->normalize(values, norm, x.dtype);
        if (rotation.pairs) kernels.layer->rotate(values, rotation, x.dtype, spare);
        kernels.layer->narrow_row(values, size, out.dtype, to + head * out.step(head_axis));
      }
    }
  });
}

}  // namespace
}  // namespace ic

IC_OP(norm_rope)
