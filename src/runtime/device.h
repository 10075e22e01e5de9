// The GPUs of this machine. A build with no GPU back end has this header but not its functions:
// call them under `if constexpr (kHasGpu)`.
#pragma once

#include <cstddef>
#include <string>

namespace seamops::runtime {

#if defined(SEAMOPS_WITH_CUDA) || defined(SEAMOPS_WITH_HIP)
inline constexpr bool kHasGpu = true;
#else
inline constexpr bool kHasGpu = false;
#endif

struct Device {
  std::string name;
  int nvidia_architecture;  // 90 for sm_90; 0 on other makes
  int multiprocessors;
  size_t max_shared_bytes;  // for one block
};

struct Inventory {
  int count = 0;
  std::string why_none;
};

// No driver means no devices, and is no error.
const Inventory& inventory();

// Raises an error that names the cause if there is no such GPU.
const Device& device(int index);

// Makes a GPU current on this thread, for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int index_;
  int previous_ = 0;
};

}  // namespace seamops::runtime
