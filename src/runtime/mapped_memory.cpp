#include "runtime/mapped_memory.h"

#include "runtime/status.h"

namespace seamops::runtime {

void* allocate_mapped(size_t bytes) {
  // A capture in progress forbids allocation unless this thread relaxes it.
  auto mode = SEAMOPS_VENDOR(StreamCaptureModeRelaxed);
  check(SEAMOPS_VENDOR(ThreadExchangeStreamCaptureMode)(&mode), "relaxing graph capture");
  void* memory = nullptr;
  const vendor::Status status = vendor::allocate_mapped(&memory, bytes);
  static_cast<void>(SEAMOPS_VENDOR(ThreadExchangeStreamCaptureMode)(&mode));
  check(status, "allocating host-visible memory");
  return memory;
}

void free_mapped(void* memory) noexcept { static_cast<void>(vendor::free_mapped(memory)); }

void* address_on_gpu(const void* host) noexcept {
  void* mapped = nullptr;
  if (SEAMOPS_VENDOR(HostGetDevicePointer)(&mapped, const_cast<void*>(host), 0) ==
      SEAMOPS_VENDOR(Success))
    return mapped;
  static_cast<void>(SEAMOPS_VENDOR(GetLastError)());
  return nullptr;
}

}  // namespace seamops::runtime
