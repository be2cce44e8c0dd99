// The ways into a process, and the hooks. The plug-in is no device, since llama.cpp would then turn flash attention off
// or keep its threads from it. It wraps the CPU device's `init_backend`, and the back ends that this makes.
#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>

#include "server.h"

#define PLUG_IN_EXPORT extern "C" __attribute__((visibility("default")))

namespace plug_in {
namespace {

// Devices, back ends and registries are tables of functions, whose order has changed between releases. A function's
// slot is found by giving ggml's public wrapper a table of probes, and seeing which of them it calls.
constexpr int kSlots = 48;
using Table = std::array<void*, kSlots>;
int probed;

template <int... kSlot>
Table probes(std::integer_sequence<int, kSlot...>) {
  return {(void*)+[]() -> void* { return probed = kSlot, nullptr; }...};
}

template <class Call>
int slot_of(Call call) {
  Table table = probes(std::make_integer_sequence<int, kSlots>());
  probed = -1;
  call(table.data());
  return probed;
}

// A function of ggml's that one of ours stands in for.
template <class Function>
struct Hook {
  int slot;
  std::atomic<Function*> original;

  void set(void* table, Function* ours) { original = (Function*)std::exchange(((void**)table)[slot], (void*)ours); }
};

Hook<void*(void*, const char*)> init_hook;
Hook<Status(void*, ComputeGraph*)> compute_hook;
Hook<void(void*)> free_hook;

std::mutex mutex;
Settings* current;  // for the contexts made from now on, or null
// By back end. It is never destroyed, since a host may free its contexts as the process exits.
auto& servers = *new std::map<void*, Server>;

Status compute(void* backend, ComputeGraph* graph) {
  std::unique_lock lock(mutex);
  Server& server = servers.at(backend);
  lock.unlock();
  return server.compute(*graph, [&] { return compute_hook.original.load()(backend, graph); });
}

void free_backend(void* backend) {
  const std::lock_guard lock(mutex);
  servers.erase(backend);
  free_hook.original.load()(backend);
}

void* init_backend(void* device, const char* parameters) {
  void* const backend = init_hook.original.load()(device, parameters);
  const std::lock_guard lock(mutex);
  if (backend && current && !current->is_removed) {
    servers.try_emplace(backend, *current);
    compute_hook.set(backend, compute);
    free_hook.set(backend, free_backend);
  }
  return backend;
}

// Returns the name of a function that `library` lacks, or nothing.
std::string find_functions(void* library) {
  bool has_dsa = true;
#define PLUG_IN_FIND(name) (ggml.name = (decltype(ggml.name))dlsym(library, "ggml_" #name))
#define PLUG_IN_REQUIRE(name, ...) \
  if (!PLUG_IN_FIND(name)) return "ggml_" #name;
#define PLUG_IN_WISH(name, ...) has_dsa &= PLUG_IN_FIND(name) != nullptr;
  PLUG_IN_FUNCTIONS(PLUG_IN_REQUIRE)
  PLUG_IN_DSA_FUNCTIONS(PLUG_IN_WISH)
  PLUG_IN_FIND(flash_attn_ext_rows);
  if (!has_dsa) ggml.top_k_mask = nullptr;
  return {};
}

std::string take_over(void* library) {
  if (const std::string name = find_functions(library); !name.empty())
    return "it does not export " + name + "; it must be recent, and built with BUILD_SHARED_LIBS=ON";
  void* const device = ggml.backend_dev_by_type(kCpuDevice);
  if (!device) return "it has loaded no CPU back end";
  if (std::string fault = check_layouts(); !fault.empty()) return fault;

  init_hook.slot = slot_of([](void* table) { ggml.backend_dev_init(table, nullptr); });
  compute_hook.slot = slot_of([](void* table) { ggml.backend_graph_compute_async(table, nullptr); });
  free_hook.slot = slot_of([](void* table) { ggml.backend_free(table); });
  if (std::min({init_hook.slot, compute_hook.slot, free_hook.slot}) < 0) return "its back ends have another layout";

  void* const backend = ggml.backend_dev_init(device, nullptr);
  const std::string fault = check_answers(backend);
  ggml.backend_free(backend);
  if (fault.empty()) init_hook.set(device, init_backend);
  return fault;
}

// Only the first call does anything. Returns why the plug-in stays out, or nothing.
const std::string& attach(void* library) {
  static const std::string& reason = *new std::string([&] {
    const std::string fault = take_over(library);
    return fault.empty() ? fault : "the plug-in stays out of this llama.cpp, which runs unchanged: " + fault;
  }());
  return reason;
}

// The library or program that holds some code, in which dlsym finds the ggml that the code uses.
void* library_at(const void* code) {
  Dl_info info;
  void* const library = dladdr(code, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return library ? library : dlopen(nullptr, RTLD_LAZY);
}

// For a host that knows nothing of the plug-in.
void attach_by_environment(void* library) {
  static std::once_flag once;
  std::call_once(once, [&] {
    library_at((void*)attach);  // opened once more, the plug-in is never unloaded from under its hooks
    Settings* const settings = new Settings;
    settings->read_environment();
    if (const std::string& reason = attach(library); !reason.empty()) settings->say("warning: " + reason);
    const std::lock_guard lock(mutex);
    if (!current) current = settings;
  });
}

}  // namespace
}  // namespace plug_in

using namespace plug_in;

// For GGML_BACKEND_PATH. Returns a registry with no devices, and the version that the CPU's has.
PLUG_IN_EXPORT void* ggml_backend_init() {
  void* const library = library_at(__builtin_return_address(0));
  attach_by_environment(library);
  if (!attach(library).empty()) return nullptr;
  static Table registry;
  registry.fill((void*)+[]() -> void* { return nullptr; });
  registry.at(slot_of([](void* table) { ggml.backend_reg_name(table); })) = (void*)+[] { return "indexcache"; };
  std::memcpy(&registry, ggml.backend_dev_backend_reg(ggml.backend_dev_by_type(kCpuDevice)), sizeof(int));
  return &registry;
}

// For LD_PRELOAD, which reaches a build that never looks for plug-ins: llama.cpp calls this for each context's CPU back
// end. By then ggml is loaded, even if the program opened it itself.
PLUG_IN_EXPORT void* ggml_backend_init_by_type(int32_t type, const char* parameters) {
  void* const library = library_at(__builtin_return_address(0));
  attach_by_environment(library);
  // A process may have a second ggml, so these are the caller's own.
  const auto find = (decltype(ggml.backend_dev_by_type))dlsym(library, "ggml_backend_dev_by_type");
  const auto init = (decltype(ggml.backend_dev_init))dlsym(library, "ggml_backend_dev_init");
  void* const device = find(type);
  return device ? init(device, parameters) : nullptr;
}

// The rest is for engines/llama_cpp.py, which has checked the arguments.
PLUG_IN_EXPORT const char* indexcache_ggml_attach(void* library) { return attach(library).c_str(); }

// The settings are never freed, since contexts may outlive their handle.
PLUG_IN_EXPORT Settings* indexcache_ggml_start(const char* pattern, int64_t freq, int64_t top_k) {
  Settings* const settings = new Settings;
  settings->pattern = pattern, settings->freq = freq, settings->top_k = top_k;
  const std::lock_guard lock(mutex);
  return current = settings;
}

PLUG_IN_EXPORT void indexcache_ggml_stop(Settings* settings) { settings->is_removed = true; }
PLUG_IN_EXPORT int64_t indexcache_ggml_calls(Settings* settings, int64_t kernel) { return settings->calls[kernel]; }
