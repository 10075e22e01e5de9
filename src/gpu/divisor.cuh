// Division by a number that is fixed for a launch, as a multiply and a shift.
#pragma once

#include <bit>
#include <cstdint>

#include "core/inline.h"

namespace seamops::gpu {

// Exact for a divisor from 1 to 2^31 and a dividend below 2^31.
class Divisor {
 public:
  static constexpr int64_t kLimit = int64_t{1} << 31;

  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  explicit Divisor(uint32_t divisor = 1)
      : divisor_(divisor),
        shift_(std::bit_width(divisor - 1)),
        multiplier_(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), divisor)) {}

  SEAMOPS_INLINE uint32_t value() const { return divisor_; }

  SEAMOPS_INLINE Result divide(uint32_t dividend) const {
    const auto high = static_cast<uint32_t>(uint64_t{dividend << 1} * multiplier_ >> 32);
    const uint32_t quotient = high >> shift_;
    return {quotient, dividend - quotient * divisor_};
  }

 private:
  uint32_t divisor_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace seamops::gpu
