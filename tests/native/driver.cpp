// Runs the kernels in a process of their own, which may be sanitised or emulated. remote.py is the other side.
// Every tensor and the scratch get an allocation of their exact size, so that AddressSanitizer sees any overrun.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "../../csrc/host.h"

namespace {

using Body = void (*)(int64_t, int64_t, void*);

int32_t parallel_for(int64_t begin, int64_t end, int64_t, Body body, void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

int64_t read_integer() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

std::vector<char> read_bytes() {
  std::vector<char> bytes(read_integer());
  if (!bytes.empty() && std::fread(bytes.data(), bytes.size(), 1, stdin) != 1) std::exit(1);
  return bytes;
}

void serve_one_call(void* library) {
  using Op = int64_t (*)(const void*, int64_t, int64_t, const ic::Host*, char*, int64_t);
  const ic::Host host = {parallel_for, nullptr, nullptr, nullptr};
  const std::vector<char> name = read_bytes();
  const Op op = (Op)dlsym(library, std::string(name.begin(), name.end()).c_str());
  const int64_t set = read_integer(), threads = read_integer();
  std::vector<char> call = read_bytes();
  std::vector<std::vector<char>> tensors(read_integer());
  for (std::vector<char>& tensor : tensors) {
    const int64_t place = read_integer();
    tensor = read_bytes();
    const char* address = tensor.data();
    std::memcpy(&call[place], &address, sizeof address);
  }
  if (const int64_t needed = op(call.data(), set, threads, &host, nullptr, 0); needed > 0) {
    char* scratch = (char*)std::memset(std::aligned_alloc(64, needed), 0xff, needed);
    op(call.data(), set, threads, &host, scratch, needed);
    std::free(scratch);
  }
  for (const std::vector<char>& tensor : tensors)
    if (!tensor.empty()) std::fwrite(tensor.data(), 1, tensor.size(), stdout);
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  const auto name = (const char* (*)(int64_t))dlsym(library, "ic_isa_name");
  const auto supported = (int64_t(*)(int64_t))dlsym(library, "ic_isa_supported");
  for (int64_t set = 0; set < ((int64_t(*)())dlsym(library, "ic_isa_count"))(); ++set)
    std::printf("%s=%d ", name(set), int(supported(set)));
  for (std::puts(""); std::fflush(stdout) == 0;) serve_one_call(library);
}
