// A bf16 element. Arithmetic on it goes through float, and gives a float.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace c10 {
inline namespace seamops_compat {

struct BFloat16 {
  uint16_t x;

  BFloat16() = default;

  // Rounds to nearest even.
  C10_HOST_DEVICE BFloat16(float value) {
    uint32_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof bits);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    x = is_nan ? 0x7FC0 : static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }

  C10_HOST_DEVICE operator float() const {
    const uint32_t bits = uint32_t{x} << 16;
    float value = 0;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
  }
};

}  // namespace seamops_compat
}  // namespace c10
