// Marks small functions that host code, CPU kernels and GPU kernels all use.
#pragma once

// Always inlined: the linker could hand an out-of-line AVX-512 copy to baseline callers.
#ifdef SEAMOPS_GPU_SOURCE
#define SEAMOPS_INLINE __attribute__((host, device, always_inline)) inline
#else
#define SEAMOPS_INLINE __attribute__((always_inline)) inline
#endif

namespace seamops {

template <class To, class From>
SEAMOPS_INLINE constexpr To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// Both give `b` if either is NaN, as x86's instructions do. They take CPU vectors too.
template <class T>
SEAMOPS_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SEAMOPS_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
SEAMOPS_INLINE constexpr T ceil_div(T count, T step) {
  return (count + step - 1) / step;
}

template <class T>
SEAMOPS_INLINE constexpr T round_up(T count, T step) {
  return ceil_div(count, step) * step;
}

}  // namespace seamops
