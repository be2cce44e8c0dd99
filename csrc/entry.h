// Gives an op its C entry point.
#pragma once

#include <cstring>

#include "runtime.h"

namespace ic {

const Kernels& kernels_of(int64_t set);

template <class Call>
int64_t enter(void (*op)(Runtime&, const Call&), const void* packed, int64_t set, int64_t threads, const Host& host,
              char* scratch, int64_t capacity) {
  Call call;
  std::memcpy(&call, packed, sizeof call);
  Runtime runtime(kernels_of(set), threads, host, scratch, capacity);
  op(runtime, call);
  return runtime.result();
}

}  // namespace ic

#define IC_EXPORT extern "C" __attribute__((visibility("default")))

// An op returns the bytes of scratch that it needs, and has run only if `capacity` is that large.
// A negative result is a failure.
#define IC_OP(name)                                                                                 \
  IC_EXPORT int64_t ic_##name(const void* call, int64_t set, int64_t threads, const ic::Host* host, \
                              char* scratch, int64_t capacity) {                                    \
    return ic::enter(ic::name, call, set, threads, *host, scratch, capacity);                       \
  }
