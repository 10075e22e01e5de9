// Reductions over a subwarp: kLanes consecutive threads, a power of two up to 32, starting at a
// multiple of kLanes. Exchanges by XOR stay inside such a subwarp on a wave of any width. All 32
// threads around the caller must make the call, and each lane gets the same bits.
#pragma once

#include "core/formats.h"
#include "runtime/vendor.h"

namespace seamops::gpu {

// A *warp* is 32 lanes here, even where a wave has 64.
inline constexpr int kWarp = 32;

SEAMOPS_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarp); }

// The shuffle tells the compiler that all lanes agree, which moves what follows to uniform
// registers.
SEAMOPS_DEVICE int warp() { return vendor::shuffle(static_cast<int>(threadIdx.x / kWarp), 0); }

// How many of `lanes` come before the caller.
SEAMOPS_DEVICE int rank_among(uint32_t lanes) { return __popc(lanes & ((1U << lane()) - 1)); }

// Removes the first of `lanes` and returns it. With none, it returns some lane.
SEAMOPS_DEVICE int take_first(uint32_t& lanes) {
  const int first = (__ffs(static_cast<int>(lanes)) - 1) & (kWarp - 1);
  lanes &= lanes - 1;
  return first;
}

// Lanes that have the caller's value, the caller among them, and that all get this same answer.
// Where no instruction finds them all, each lane is alone.
SEAMOPS_DEVICE uint32_t lanes_alike([[maybe_unused]] long long value) {
#if SEAMOPS_SM >= 70
  return vendor::match_any(value);
#else
  return 1U << lane();
#endif
}

// Of global memory.
template <class T>
SEAMOPS_DEVICE T* shuffle_address(T* address, int from) {
  const auto bits = vendor::shuffle(bit_cast<unsigned long long>(address), from);
#if SEAMOPS_SM > 0
  return static_cast<T*>(__cvta_global_to_generic(bits));
#else
  return bit_cast<T*>(bits);
#endif
}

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

SEAMOPS_DEVICE uint32_t warp_max(uint32_t value) {
#if SEAMOPS_SM >= 80
  return vendor::reduce_max(value);
#else
#pragma unroll
  for (int mask = kWarp / 2; mask > 0; mask /= 2)
    value = greater(value, vendor::shuffle_xor(value, mask));
  return value;
#endif
}

template <int kLanes>
SEAMOPS_DEVICE float subwarp_sum(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += vendor::shuffle_xor(value, mask);
  return value;
}

template <int kLanes>
SEAMOPS_DEVICE float subwarp_largest_magnitude(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    value = larger_magnitude(value, vendor::shuffle_xor(value, mask));
  }
  return value;
}

// Stops the compiler from working the value out again at each use in a long loop.
SEAMOPS_DEVICE void keep_in_register([[maybe_unused]] int& value) {
#if SEAMOPS_SM > 0
  asm volatile("" : "+r"(value));
#endif
}

}  // namespace seamops::gpu
