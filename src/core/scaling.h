// The rules that turn a largest magnitude into a quantisation scale.
#pragma once

#include <cstdint>

#include "core/formats.h"

namespace seamops {

inline constexpr int kMxBlock = 32;  // elements under one e8m0 scale

// max(amax, 1e-12) / largest, or NaN if `amax` is Inf or NaN.
SEAMOPS_INLINE float amax_scale(float amax, const ByteFormat& format) {
  // One correction makes the product with the reciprocal the rounded quotient, and Inf a NaN.
  const float floored = greater(1e-12F, amax);
  const float estimate = floored * format.reciprocal_largest;
  const float residual = __builtin_fmaf(-estimate, format.largest(), floored);
  return __builtin_fmaf(residual, format.reciprocal_largest, estimate);
}

// The e8m0 code of the least 2^e with amax <= largest * 2^e, or 255 if `amax` is Inf or NaN.
SEAMOPS_INLINE uint8_t mx_exponent(float amax, const ByteFormat& format) {
  if (bit_cast<uint32_t>(amax) >= kInfinityBits) return 255;
  // Positive floats order as their bits do, and a doubling adds 2^23: this is a ceiling division.
  const int32_t distance = bit_cast<int32_t>(amax) - bit_cast<int32_t>(format.largest());
  const int32_t exponent = (distance + ((1 << kMantissaBits) - 1)) >> kMantissaBits;
  return static_cast<uint8_t>(greater(exponent + 127, 0));
}

SEAMOPS_INLINE float mx_scale(uint32_t exponent) {
  return bit_cast<float>(
      exponent == 255 ? kNanBits : greater(exponent << kMantissaBits, 1U << (kMantissaBits - 1)));
}

SEAMOPS_INLINE float mx_reciprocal(uint8_t exponent) {
  return bit_cast<float>(exponent == 255 ? kNanBits : (254U - exponent) << kMantissaBits);
}

}  // namespace seamops
