// The vector registers of the instruction set that this file is being compiled for.
//
// Everything here sits in a namespace named after that set. Otherwise the linker would keep one
// copy of each inline function, and a processor could be handed instructions that it lacks.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/formats.h"
#include "cpu/isa.h"

#ifdef __x86_64__
// GCC 12 warns of the deliberately undefined values in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace seamops::cpu {
inline namespace SEAMOPS_ISA {

inline constexpr Isa kIsa = Isa::SEAMOPS_ISA;
inline constexpr int kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
using Bytes [[gnu::vector_size(kLanes)]] = uint8_t;

template <class Vector>
SEAMOPS_INLINE Vector load_as(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
SEAMOPS_INLINE void store_as(void* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

// Calls `body(i, Floats{})` for each whole vector in [0, count), and `body(i, 0.0F)` for the rest.
template <class Body>
SEAMOPS_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Floats{});
  for (; i < count; ++i) body(i, 0.0F);
}

// ---- Changes of width, where compilers do not find the one instruction by themselves ----

#if SEAMOPS_ISA_LEVEL == 2

SEAMOPS_INLINE Words widen(Halves v) { return Words(_mm512_cvtepu16_epi32(__m256i(v))); }
SEAMOPS_INLINE Halves narrow(Words v) { return Halves(_mm512_cvtepi32_epi16(__m512i(v))); }
SEAMOPS_INLINE Bytes low_bytes(Words v) { return Bytes(_mm512_cvtepi32_epi8(__m512i(v))); }
SEAMOPS_INLINE Floats from_float16(Halves v) { return _mm512_cvtph_ps(__m256i(v)); }
SEAMOPS_INLINE Halves to_float16(Floats v) {
  return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

#elif SEAMOPS_ISA_LEVEL == 1

SEAMOPS_INLINE Words widen(Halves v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
SEAMOPS_INLINE Halves narrow(Words v) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                 _mm256_extracti128_si256(__m256i(v), 1)));
}
SEAMOPS_INLINE Bytes low_bytes(Words v) {
  const auto halves = __m128i(narrow(v));
  return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
SEAMOPS_INLINE Floats from_float16(Halves v) { return _mm256_cvtph_ps(__m128i(v)); }
SEAMOPS_INLINE Halves to_float16(Floats v) {
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

#else

SEAMOPS_INLINE Words widen(Halves v) { return __builtin_convertvector(v, Words); }
SEAMOPS_INLINE Halves narrow(Words v) { return __builtin_convertvector(v, Halves); }
SEAMOPS_INLINE Bytes low_bytes(Words v) { return __builtin_convertvector(v, Bytes); }
SEAMOPS_INLINE Floats from_float16(Halves v) { return decode_float16<Floats>(widen(v)); }
SEAMOPS_INLINE Halves to_float16(Floats v) { return narrow(encode_float16<Words>(v)); }

#endif

// ---- kLanes elements of any float type, at any alignment ----

SEAMOPS_INLINE Floats load(const float* address) { return load_as<Floats>(address); }
SEAMOPS_INLINE Floats load(const Float16* address) {
  return from_float16(load_as<Halves>(address));
}
SEAMOPS_INLINE Floats load(const BFloat16* address) {
  return decode_bfloat16<Floats>(widen(load_as<Halves>(address)));
}
SEAMOPS_INLINE Floats load(const double* address) {
  Floats values{};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = to_float(address[lane]);
  return values;
}

SEAMOPS_INLINE void store(float* address, Floats values) { store_as(address, values); }
SEAMOPS_INLINE void store(Float16* address, Floats values) {
  store_as(address, to_float16(values));
}
SEAMOPS_INLINE void store(BFloat16* address, Floats values) {
  store_as(address, narrow(encode_bfloat16<Words>(values)));
}

// ---- Across lanes ----

// Lane i gets lane i ^ kMask.
template <int kMask, class Vector>
SEAMOPS_INLINE Vector exchange_lanes(Vector v) {
#define SEAMOPS_FOUR_LANES(i) (i) ^ kMask, ((i) + 1) ^ kMask, ((i) + 2) ^ kMask, ((i) + 3) ^ kMask
#if SEAMOPS_ISA_LEVEL == 2
  return __builtin_shufflevector(v, v, SEAMOPS_FOUR_LANES(0), SEAMOPS_FOUR_LANES(4),
                                 SEAMOPS_FOUR_LANES(8), SEAMOPS_FOUR_LANES(12));
#elif SEAMOPS_ISA_LEVEL == 1
  return __builtin_shufflevector(v, v, SEAMOPS_FOUR_LANES(0), SEAMOPS_FOUR_LANES(4));
#else
  return __builtin_shufflevector(v, v, SEAMOPS_FOUR_LANES(0));
#endif
#undef SEAMOPS_FOUR_LANES
}

template <int kMask = kLanes / 2, class Vector, class Combine>
SEAMOPS_INLINE auto reduce_lanes(Vector v, Combine combine) {
  if constexpr (kMask == 0) {
    return v[0];
  } else {
    return reduce_lanes<kMask / 2>(combine(v, exchange_lanes<kMask>(v)), combine);
  }
}

SEAMOPS_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <int kMask, class Vector, class Combine>
SEAMOPS_INLINE void fold_in_half(Vector* vectors, Combine combine) {
  const Ints upper = (lane_numbers() & kMask) != 0;
  for (int i = 0; i < kMask; ++i) {
    const Vector a = vectors[i];
    const Vector b = vectors[kMask + i];
    vectors[i] = combine(upper ? b : a, exchange_lanes<kMask>(upper ? a : b));
  }
  if constexpr (kMask > 1) fold_in_half<kMask / 2>(vectors, combine);
}

// Lane i gets reduce_lanes(make(i), combine), for one exchange each.
template <class Make, class Combine>
SEAMOPS_INLINE auto reduce_each(Make make, Combine combine) {
  decltype(make(0)) vectors[kLanes];
  for (int i = 0; i < kLanes; ++i) vectors[i] = make(i);
  fold_in_half<kLanes / 2>(vectors, combine);
  return vectors[0];
}

}  // namespace SEAMOPS_ISA
}  // namespace seamops::cpu
