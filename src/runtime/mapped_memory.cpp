#include "runtime/mapped_memory.h"

#include "runtime/relaxed_capture.h"
#include "runtime/status.h"

namespace seamops::runtime {

void* allocate_mapped(size_t bytes) {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  SEAMOPS_CHECK(vendor::allocate_mapped(&memory, bytes));
  return memory;
}

void free_mapped(void* memory) noexcept { succeeded(vendor::free_mapped(memory)); }

void* address_on_gpu(const void* host) noexcept {
  void* mapped = nullptr;
  return succeeded(SEAMOPS_VENDOR(HostGetDevicePointer)(&mapped, const_cast<void*>(host), 0))
             ? mapped
             : nullptr;
}

}  // namespace seamops::runtime
