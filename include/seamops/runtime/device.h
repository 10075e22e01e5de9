// The GPUs of this machine, by index. Naming one that is not there throws, with the cause.
#pragma once

#include <cstddef>
#include <string>

#include "seamops/error.h"
#include "seamops/runtime/native.h"

namespace seamops::runtime {

// Only the library makes these, so later releases may add to the end.
struct DeviceProperties {
  std::string name;
  int nvidia_architecture;  // 90 for sm_90; 0 on other makes
  int multiprocessors;
  int warp_size;
  size_t memory_bytes;
  size_t max_shared_bytes;  // for one block
};

// No driver means no devices, and is no error.
SEAMOPS_API int device_count() noexcept;

// Why the count is 0, or else empty.
SEAMOPS_API const std::string& why_no_devices();

SEAMOPS_API const DeviceProperties& properties(int device);
SEAMOPS_API bool can_access_peer(int device, int peer);

// Each thread has its own, which is the vendor runtime's.
SEAMOPS_API int current_device();
SEAMOPS_API void set_current_device(int device);

// Waits for all of the device's streams.
SEAMOPS_API void synchronize(int device);

// Makes a device current, and at the end of its scope the one that was before.
class SEAMOPS_API DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  int original() const { return original_; }

 private:
  int original_;
};

}  // namespace seamops::runtime
