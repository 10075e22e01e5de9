// Consecutive elements in a thread's registers. A *vector* is eight: 16 bytes of a 16-bit type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "gpu/lanes.cuh"
#include "gpu/math.cuh"
#include "runtime/vendor.h"

namespace seamops::gpu {

inline constexpr int kVector = 8;

// As they are in memory.
template <class T, int kCount = kVector>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
  static constexpr int kBytes = sizeof(T) * kCount;
  using Word =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

  Word word[kBytes / sizeof(Word)];
};

// As they are computed on.
template <int kCount = kVector>
struct Floats {
  float value[kCount];

  SEAMOPS_DEVICE float& operator[](int i) { return value[i]; }
  SEAMOPS_DEVICE float operator[](int i) const { return value[i]; }

  SEAMOPS_DEVICE void operator*=(float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) value[i] *= factor;
  }

  SEAMOPS_DEVICE float largest_magnitude() const {
    float largest = fabsf(value[0]);
#pragma unroll
    for (int i = 1; i < kCount; ++i) largest = larger_magnitude(largest, value[i]);
    return largest;
  }
};

template <class T, int kCount = kVector>
SEAMOPS_DEVICE Packed<T, kCount> load(const char* address) {
  return *reinterpret_cast<const Packed<T, kCount>*>(address);
}

template <class T, int kCount>
SEAMOPS_DEVICE void store(char* address, const Packed<T, kCount>& packed) {
  *reinterpret_cast<Packed<T, kCount>*>(address) = packed;
}

SEAMOPS_DEVICE void prefetch_to_l2([[maybe_unused]] const char* global) {
#if SEAMOPS_SM > 0
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
#endif
}

SEAMOPS_DEVICE float widen(float value) { return value; }
SEAMOPS_DEVICE float widen(double value) { return to_float(value); }
SEAMOPS_DEVICE float widen(BFloat16 value) { return to_float(value); }
SEAMOPS_DEVICE float widen(Float16 value) { return vendor::half_to_float(value.bits); }

template <class T, int kCount>
SEAMOPS_DEVICE Floats<kCount> unpack(const Packed<T, kCount>& packed) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t word = packed.word[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, float>) {
      values[i] = bit_cast<float>(word);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      values[i] = bit_cast<float>(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
    } else {
      values[i] = vendor::half_to_float(static_cast<uint16_t>(i % 2 == 0 ? word : word >> 16));
    }
  }
  return values;
}

// Two elements of a 16-bit type.
template <class T>
SEAMOPS_DEVICE uint32_t pack_pair(float low, float high) {
#if SEAMOPS_SM >= 80
  uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  if constexpr (std::is_same_v<T, BFloat16>) {
    return encode_bfloat16<uint32_t>(low) | encode_bfloat16<uint32_t>(high) << 16;
  } else {
    return vendor::float_to_half(low) | uint32_t{vendor::float_to_half(high)} << 16;
  }
#endif
}

template <class T, int kCount>
SEAMOPS_DEVICE Packed<T, kCount> pack(const Floats<kCount>& values) {
  if constexpr (std::is_same_v<T, float>) {
    return bit_cast<Packed<float, kCount>>(values);
  } else if constexpr (kCount == 1) {
    return {{static_cast<uint16_t>(pack_pair<T>(values[0], 0))}};
  } else {
    Packed<T, kCount> packed;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i)
      packed.word[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    return packed;
  }
}

// As an activation type that is known only at run time.
template <int kCount>
SEAMOPS_DEVICE void store_as(char* address, DType dtype, const Floats<kCount>& values) {
  with_activation_type(dtype, [&]<class T>(T) { store(address, pack<T>(values)); });
}

// kCount elements of an activation type known only at run time. The constructor only issues the
// loads, so their latency overlaps that of later loads. The address is aligned as for Packed.
template <int kCount>
class FetchedFloats {
 public:
  FetchedFloats() = default;

  SEAMOPS_DEVICE FetchedFloats(const char* row, int first, DType dtype) {
    const bool wide = dtype == DType::float32;
    const char* address = row + first * (wide ? 4 : 2);
    half_[0] = load<BFloat16, kCount>(address);
    if (wide) half_[1] = load<BFloat16, kCount>(address + 2 * kCount);
  }

  template <class T>
  SEAMOPS_DEVICE Floats<kCount> values() const {
    if constexpr (std::is_same_v<T, float>) {
      return bit_cast<Floats<kCount>>(*this);
    } else {
      return unpack(bit_cast<Packed<T, kCount>>(half_[0]));
    }
  }

 private:
  Packed<BFloat16, kCount> half_[2] = {};
};

}  // namespace seamops::gpu
