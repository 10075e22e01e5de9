// Which GPUs there are, and their properties.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include <map>
#include <mutex>

namespace at::cuda {
inline namespace seamops_compat {

inline int64_t getNumGPUs() { return c10::cuda::device_count(); }
inline bool is_available() { return c10::cuda::device_count() > 0; }

// Read here and not by the library, since the struct changes with the caller's toolkit.
inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device) {
  if (device == -1) device = c10::cuda::current_device();
  TORCH_CHECK(device >= 0 && device < getNumGPUs(), "There is no device ", static_cast<int>(device),
              ": this machine shows ", getNumGPUs());
  static std::mutex mutex;
  static auto& known = *new std::map<c10::DeviceIndex, cudaDeviceProp>;  // outlives every caller
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return &found->second;
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  return &(known[device] = properties);
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }

inline bool canDeviceAccessPeer(c10::DeviceIndex device, c10::DeviceIndex peer) {
  return c10::with_c10_errors(
      [&] { return c10::seamops_runtime::can_access_peer(c10::index_or_current(device), peer); });
}

}  // namespace seamops_compat
}  // namespace at::cuda
