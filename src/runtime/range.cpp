#include "runtime/range.h"

#ifdef SEAMOPS_WITH_HIP
#include <dlfcn.h>

#include <initializer_list>
#else
#include <nvtx3/nvToolsExt.h>
#endif

namespace seamops::runtime {

#ifdef SEAMOPS_WITH_HIP
namespace {

// ROCTX is an optional part of ROCm, with two names. A profiler may have loaded either already.
template <class Function>
Function* find_roctx(const char* name) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  for (const char* library : {"librocprofiler-sdk-roctx.so", "libroctx64.so"}) {
    void* const handle = symbol == nullptr ? dlopen(library, RTLD_LAZY) : nullptr;
    if (handle != nullptr) symbol = dlsym(handle, name);
  }
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace

void push_range(const char* name) noexcept {
  static auto* const push = find_roctx<int(const char*)>("roctxRangePushA");
  if (push != nullptr) push(name);
}

void pop_range() noexcept {
  static auto* const pop = find_roctx<int()>("roctxRangePop");
  if (pop != nullptr) pop();
}
#else
void push_range(const char* name) noexcept { nvtxRangePushA(name); }
void pop_range() noexcept { nvtxRangePop(); }
#endif

}  // namespace seamops::runtime
