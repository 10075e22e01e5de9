// Checks of the caller's own CUDA calls. They are inline, as each library that links the CUDA
// runtime statically has a last error of its own.
#pragma once

#include <c10/util/Exception.h>
#include <cuda_runtime_api.h>

namespace c10 {
inline namespace seamops_compat {

class CUDAError : public Error {
  using Error::Error;
};

}  // namespace seamops_compat
}  // namespace c10

namespace c10::cuda {
inline namespace seamops_compat {

inline void check_status(cudaError_t status, SourceLocation place) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw AcceleratorError(place, status, str("CUDA error: ", cudaGetErrorString(status)));
}

inline void warn_of_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  TORCH_WARN("CUDA warning: ", cudaGetErrorString(status));
}

}  // namespace seamops_compat
}  // namespace c10::cuda

#define C10_CUDA_CHECK(...) ::c10::cuda::check_status((__VA_ARGS__), {__func__, __FILE__, __LINE__})
#define C10_CUDA_CHECK_WARN(...) ::c10::cuda::warn_of_status((__VA_ARGS__))
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define C10_CUDA_CLEAR_ERROR() static_cast<void>(cudaGetLastError())
#define C10_CUDA_IGNORE_ERROR(...) \
  static_cast<void>((__VA_ARGS__) == cudaSuccess || cudaGetLastError())
#define C10_CUDA_ERROR_HANDLED(...) __VA_ARGS__
