// What the shared library exports, and when it registers its ops.
#include <dlfcn.h>

#include <cstdio>
#include <mutex>
#include <string>

#include "kernel/ops.h"
#include "lookup/coverage.h"
#include "lookup/metrics.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// The text lasts until the thread's next call.
const char* Keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

// Registers the ops, once. Returns null, or why it could not.
EXPORT const char* graphedit_register() {
  static std::mutex mutex;
  static bool registered = false;
  std::lock_guard lock(mutex);
  if (registered) return nullptr;
  if (const char* lacking = graphedit::tf::Bind()) {
    return Keep(std::string("this process has no TensorFlow that exports ") + lacking);
  }
  graphedit::tf::OwnedStatus status;
  graphedit::RegisterDefinitions(status.get());
  if (status.ok()) graphedit::RegisterKernels(status.get());
  registered = status.ok();
  return registered ? nullptr : Keep(graphedit::tf::Message(status.get()));
}

EXPORT const char* graphedit_stats() { return Keep(graphedit::MetricsAsJson()); }
EXPORT void graphedit_start_coverage() { graphedit::StartCoverage(); }
EXPORT const char* graphedit_coverage() { return Keep(graphedit::CoverageAsJson()); }

namespace {

// A process without TensorFlow, such as a shell that inherits LD_PRELOAD, is left in peace.
void RegisterIfTensorFlowIsHere() {
  const char* error = graphedit_register();
  if (error && graphedit::tf::NewStatus) std::fprintf(stderr, "graphedit: %s\n", error);
}

}  // namespace

#ifdef GRAPHEDIT_LINKED

[[maybe_unused]] static const bool registered = (RegisterIfTensorFlowIsHere(), true);

#else

namespace {

using Main = int (*)(int, char**, char**);
using Start = int (*)(Main, int, char**, void (*)(), void (*)(), void (*)(), void*);
Main host_main;

int RegisterThenMain(int count, char** arguments, char** environment) {
  RegisterIfTensorFlowIsHere();
  return host_main(count, arguments, environment);
}

// A preloaded library's constructor runs before the executable's static initialisers, when a
// TensorFlow that is linked into it is not ready. That case is left to the hook below.
__attribute__((constructor)) void OnLoad() {
  Dl_info hook{}, self{};
  dladdr(dlsym(RTLD_DEFAULT, "__libc_start_main"), &hook);
  dladdr(reinterpret_cast<void*>(&OnLoad), &self);
  if (hook.dli_fbase != self.dli_fbase) RegisterIfTensorFlowIsHere();
}

}  // namespace

// Takes effect only when this library comes before libc, as under LD_PRELOAD.
EXPORT int __libc_start_main(Main main, int count, char** arguments, void (*init)(), void (*fini)(),
                             void (*loader_fini)(), void* stack_end) {
  host_main = main;
  const auto start = reinterpret_cast<Start>(dlsym(RTLD_NEXT, "__libc_start_main"));
  return start(RegisterThenMain, count, arguments, init, fini, loader_fini, stack_end);
}

#endif
