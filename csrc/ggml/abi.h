// All that the plug-in assumes about ggml, which it finds at run time and never compiles against.
// self_check.cpp tests these assumptions before anything is taken over.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

namespace plug_in {

// ggml_tensor. Its axes are innermost first: `ne` has their sizes, and `nb` their strides in bytes.
struct Tensor {
  int32_t type;
  void* buffer;
  int64_t ne[4];
  size_t nb[4];
  int32_t op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  char* data;
  char name[64];
};

// The start of ggml_cgraph. The scheduler hands a back end only a slice of the nodes, but the hash set and the use
// counts in its slots are those of the whole graph.
struct ComputeGraph {
  int32_t capacity, n_nodes, n_leafs;
  Tensor **nodes, **grads, **grad_accs, **leafs;
  int32_t* use_counts;
  size_t slots;
  uint32_t* used;  // a bit for each slot
  Tensor** keys;
};

struct InitParams {
  size_t mem_size;
  void* mem_buffer;
  bool no_alloc;
};

enum Type : int32_t { kF32 = 0, kF16 = 1, kQ8_0 = 8, kI32 = 26, kI64 = 27, kBf16 = 30 };
enum Status : int32_t { kFailed = -1, kSuccess = 0 };
constexpr int32_t kNoOp = 0, kOutputFlag = 2, kComputeFlag = 16, kCpuDevice = 0, kAllThreads = -1;
constexpr uint16_t kHidden = 0xfc00;  // -inf in fp16, as a mask has for a cell that its query does not see

using CustomOp = void (*)(Tensor* node, int thread, int threads, void* argument);

// The name without its prefix, the result and the parameters.
#define PLUG_IN_FUNCTIONS(X)                                                                                      \
  X(op_name, const char*, int32_t)                                                                                \
  X(type_name, const char*, int32_t)                                                                              \
  X(init, void*, InitParams)                                                                                      \
  X(free, void, void*)                                                                                            \
  X(new_tensor_4d, Tensor*, void*, int32_t, int64_t, int64_t, int64_t, int64_t)                                   \
  X(set_name, Tensor*, Tensor*, const char*)                                                                      \
  X(set_output, void, Tensor*)                                                                                    \
  X(fp32_to_fp16, uint16_t, float)                                                                                \
  X(permute, Tensor*, void*, Tensor*, int, int, int, int)                                                         \
  X(reshape_4d, Tensor*, void*, Tensor*, int64_t, int64_t, int64_t, int64_t)                                      \
  X(cont, Tensor*, void*, Tensor*)                                                                                \
  X(concat, Tensor*, void*, Tensor*, Tensor*, int)                                                                \
  X(flash_attn_ext, Tensor*, void*, Tensor*, Tensor*, Tensor*, Tensor*, float, float, float)                      \
  X(flash_attn_ext_add_sinks, void, Tensor*, Tensor*)                                                             \
  X(custom_4d, Tensor*, void*, int32_t, int64_t, int64_t, int64_t, int64_t, Tensor**, int, CustomOp, int, void*)  \
  X(new_graph, ComputeGraph*, void*)                                                                              \
  X(build_forward_expand, void, ComputeGraph*, Tensor*)                                                           \
  X(graph_n_nodes, int, ComputeGraph*)                                                                            \
  X(graph_nodes, Tensor**, ComputeGraph*)                                                                         \
  X(backend_dev_by_type, void*, int32_t)                                                                          \
  X(backend_dev_init, void*, void*, const char*)                                                                  \
  X(backend_dev_backend_reg, void*, void*)                                                                        \
  X(backend_reg_name, const char*, void*)                                                                         \
  X(backend_buffer_is_host, bool, void*)                                                                          \
  X(backend_graph_compute_async, Status, void*, ComputeGraph*)                                                    \
  X(backend_free, void, void*)

// An older ggml lacks these, and so has no DSA graphs that the plug-in knows.
#define PLUG_IN_DSA_FUNCTIONS(X)                                           \
  X(fill, Tensor*, void*, Tensor*, float)                                  \
  X(top_k, Tensor*, void*, Tensor*, int)                                   \
  X(lightning_indexer, Tensor*, void*, Tensor*, Tensor*, Tensor*, Tensor*) \
  X(top_k_mask, Tensor*, void*, Tensor*, Tensor*, Tensor*, Tensor*, Tensor*)

struct Ggml {
#define PLUG_IN_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
  PLUG_IN_FUNCTIONS(PLUG_IN_DECLARE)
  PLUG_IN_DSA_FUNCTIONS(PLUG_IN_DECLARE)
  // Null in an older ggml.
  PLUG_IN_DECLARE(flash_attn_ext_rows, Tensor*, void*, Tensor*, Tensor*, Tensor*, Tensor*, Tensor*, float, float, float)
#undef PLUG_IN_DECLARE
};

inline Ggml ggml;

// By name, since the numbers of ops shift between releases.
inline bool is(const Tensor* tensor, const char* op) { return tensor && !std::strcmp(ggml.op_name(tensor->op), op); }

inline bool is_view(const Tensor* tensor) {
  return is(tensor, "VIEW") || is(tensor, "RESHAPE") || is(tensor, "PERMUTE") || is(tensor, "TRANSPOSE");
}

inline int64_t rows_of(const Tensor* tensor) { return tensor->ne[1] * tensor->ne[2] * tensor->ne[3]; }

// Of a tensor [*, T, 1, streams], whose rows are counted through all its streams.
template <class T>
T* row_of(const Tensor* tensor, int64_t row) {
  return (T*)(tensor->data + row % tensor->ne[1] * tensor->nb[1] + row / tensor->ne[1] * tensor->nb[3]);
}

// Returns what is wrong with the structs above, or nothing.
std::string check_layouts();

// Returns how the plug-in's answer differs from ggml's own on a tiny graph, or nothing.
std::string check_answers(void* cpu_backend);

}  // namespace plug_in
