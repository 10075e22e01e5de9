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

void copy_to_host(void* host, const void* gpu, size_t bytes, const Stream& stream) {
  const DeviceGuard guard(stream.device());
  SEAMOPS_CHECK(SEAMOPS_VENDOR(MemcpyAsync)(host, gpu, bytes, SEAMOPS_VENDOR(MemcpyDeviceToHost),
                                            stream.native()));
  stream.synchronize();
}

}  // namespace seamops::runtime
