// What the other headers share. PyTorch has no such file.
#pragma once

#include <c10/core/Device.h>
#include <seamops/runtime.h>

namespace c10 {
inline namespace seamops_compat {

namespace seamops_runtime = ::seamops::runtime;

// Runs `body`, and throws seamops' errors as c10's.
template <class Body>
auto with_c10_errors(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const ::seamops::Error& error) {
    if (error.vendor_code() == 0) throw Error(error.what());
    throw AcceleratorError({__func__, __FILE__, __LINE__}, error.vendor_code(), error.what());
  }
}

inline int index_or_current(DeviceIndex index) {
  return index == -1 ? seamops_runtime::current_device() : index;
}

inline void expect_gpu(DeviceType type) {
  TORCH_CHECK(type == kCUDA, "Expected a cuda device, but got ", type);
}

}  // namespace seamops_compat
}  // namespace c10
