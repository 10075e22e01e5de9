// Reductions over a lane group: kLanes consecutive threads, a power of two up to 32, starting at a
// multiple of kLanes. Exchanges by XOR stay inside such a group on a wave of any width. All 32
// threads around the caller must make the call, and each lane gets the same bits.
#pragma once

#include "core/formats.h"
#include "runtime/vendor.h"

namespace seamops::gpu {

// The larger magnitude, or a positive NaN if either is NaN.
SEAMOPS_DEVICE float larger_magnitude(float a, float b) {
#if SEAMOPS_SM >= 80
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
  return larger;
#else
  return bit_cast<float>(greater(magnitude_bits<uint32_t>(a), magnitude_bits<uint32_t>(b)));
#endif
}

template <int kLanes>
SEAMOPS_DEVICE float group_sum(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += vendor::shuffle_xor(value, mask);
  return value;
}

template <int kLanes>
SEAMOPS_DEVICE float group_largest_magnitude(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = larger_magnitude(value, vendor::shuffle_xor(value, mask));
  }
  return value;
}

}  // namespace seamops::gpu
