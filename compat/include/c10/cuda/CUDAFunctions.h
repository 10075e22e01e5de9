// Counting, choosing and waiting for devices.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/impl/SeamopsRuntime.h>
#include <c10/cuda/CUDAException.h>

namespace c10::cuda {
inline namespace seamops_compat {

inline DeviceIndex device_count() noexcept {
  return static_cast<DeviceIndex>(seamops_runtime::device_count());
}

inline DeviceIndex device_count_ensure_non_zero() {
  TORCH_CHECK(device_count() > 0,
              "No CUDA GPUs are available: ", seamops_runtime::why_no_devices());
  return device_count();
}

inline cudaError_t GetDeviceCount(int* count) { return cudaGetDeviceCount(count); }

inline cudaError_t GetDevice(DeviceIndex* device) {
  int index = -1;
  const cudaError_t status = cudaGetDevice(&index);
  if (status == cudaSuccess) *device = static_cast<DeviceIndex>(index);
  return status;
}

inline DeviceIndex current_device() {
  DeviceIndex device = -1;
  C10_CUDA_CHECK(GetDevice(&device));
  return device;
}

// Unless forced, it starts no context on a device that is current already.
inline cudaError_t SetDevice(DeviceIndex device, bool force = false) {
  TORCH_CHECK(device >= 0, "device id must be non-negative, but got ", static_cast<int>(device));
  return !force && current_device() == device ? cudaSuccess : cudaSetDevice(device);
}

inline void set_device(DeviceIndex device, bool force = false) {
  C10_CUDA_CHECK(SetDevice(device, force));
}

inline DeviceIndex ExchangeDevice(DeviceIndex device) {
  const DeviceIndex previous = current_device();
  set_device(device);
  return previous;
}

inline cudaError_t MaybeSetDevice(DeviceIndex device) { return SetDevice(device); }
inline DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }

inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
inline void stream_synchronize(cudaStream_t stream) {
  C10_CUDA_CHECK(cudaStreamSynchronize(stream));
}

inline void memcpy_and_sync(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, kind, stream));
  stream_synchronize(stream);
}

}  // namespace seamops_compat
}  // namespace c10::cuda
