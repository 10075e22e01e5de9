// An fp16 element. Arithmetic on it goes through float, and gives a float.
#pragma once

#include <c10/macros/Macros.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace c10 {
inline namespace seamops_compat {

struct Half {
  uint16_t x;

  Half() = default;
  C10_HOST_DEVICE Half(__half value) : x(static_cast<__half_raw>(value).x) {}
  C10_HOST_DEVICE Half(float value) : Half(__float2half(value)) {}

  C10_HOST_DEVICE operator __half() const {
    __half_raw raw{};
    raw.x = x;
    return raw;
  }
  C10_HOST_DEVICE operator float() const { return __half2float(operator __half()); }
};

}  // namespace seamops_compat
}  // namespace c10
