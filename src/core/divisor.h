// Division by a number that is fixed for a call, as a multiply and a shift.
#pragma once

#include <bit>
#include <cstdint>

#include "core/inline.h"

namespace seamops {

// Exact for a divisor from 1 to 2^31 and a dividend below 2^31.
class Divisor {
 public:
  static constexpr int64_t kLimit = int64_t{1} << 31;

  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  constexpr explicit Divisor(uint32_t divisor = 1)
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

// For any sizes, and as fast where both are below 2^31.
class WideDivisor {
 public:
  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  constexpr WideDivisor() : WideDivisor(1) {}
  constexpr explicit WideDivisor(int64_t divisor)
      : divisor_(greater<int64_t>(divisor, 1)), narrow_(lesser(divisor_, Divisor::kLimit)) {}

  SEAMOPS_INLINE int64_t value() const { return divisor_; }
  SEAMOPS_INLINE const Divisor& narrow() const { return narrow_; }

  SEAMOPS_INLINE Result divide(int64_t dividend) const {
    if (__builtin_expect(dividend >= Divisor::kLimit, 0)) {
      return {dividend / divisor_, dividend % divisor_};
    }
    const auto [quotient, remainder] = narrow_.divide(dividend);
    return {quotient, remainder};
  }

 private:
  int64_t divisor_;
  Divisor narrow_;
};

}  // namespace seamops
