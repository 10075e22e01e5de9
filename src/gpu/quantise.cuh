// Rounding and saturating chunks to 8-bit types, and widening them again.
#pragma once

#include <cstdint>

#include "gpu/chunk.cuh"
#include "gpu/launch.cuh"

namespace seamops::gpu {

// A card with fp8 instructions leaves the fnuz types, which it has no use for, to generic kernels.
inline bool quantises_chunks(DType dtype, const runtime::DeviceProperties& device) {
  return running_architecture(device) < 89 || !byte_format(dtype).unsigned_zero;
}

// Four values as one word of `kDType`. Without fp8 instructions, `format` says which fp8 type.
template <DType kDType>
SEAMOPS_DEVICE uint32_t encode_four(const float* v, [[maybe_unused]] const ByteFormat& format) {
  uint32_t word = 0;
#if SEAMOPS_SM >= 89
#define SEAMOPS_ENCODE_FOUR(instructions) \
  asm("{" instructions "}" : "=r"(word) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]))
#define SEAMOPS_ENCODE_FP8(type) \
  SEAMOPS_ENCODE_FOUR(           \
      ".reg .b16 low, high;"     \
      "cvt.rn.satfinite." type   \
      ".f32 low, %2, %1;"        \
      "cvt.rn.satfinite." type   \
      ".f32 high, %4, %3;"       \
      "mov.b32 %0, {low, high};")
  if constexpr (kDType == DType::e4m3fn) {
    SEAMOPS_ENCODE_FP8("e4m3x2");
  } else if constexpr (kDType == DType::e5m2) {
    SEAMOPS_ENCODE_FP8("e5m2x2");
  } else {
    // The packing saturates at -128, so the lower limit comes first. NaN converts to 0.
    SEAMOPS_ENCODE_FOUR(
        ".reg .b32 a, b, c, d;"
        "max.NaN.f32 a, %1, -127.0; cvt.rni.s32.f32 a, a;"
        "max.NaN.f32 b, %2, -127.0; cvt.rni.s32.f32 b, b;"
        "max.NaN.f32 c, %3, -127.0; cvt.rni.s32.f32 c, c;"
        "max.NaN.f32 d, %4, -127.0; cvt.rni.s32.f32 d, d;"
        "cvt.pack.sat.s8.s32.b32 c, d, c, 0;"
        "cvt.pack.sat.s8.s32.b32 %0, b, a, c;");
  }
#undef SEAMOPS_ENCODE_FP8
#undef SEAMOPS_ENCODE_FOUR
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    word |=
        (kDType == DType::int8 ? encode_int8<uint32_t>(v[i]) : encode_fp8<uint32_t>(v[i], format))
        << 8 * i;
  }
#endif
  return word;
}

template <DType kDType, int kCount>
SEAMOPS_DEVICE Packed<uint8_t, kCount> quantise(const Floats<kCount>& values,
                                                const ByteFormat& format) {
  Packed<uint8_t, kCount> packed;
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i)
    packed.word[i] = encode_four<kDType>(values.value + 4 * i, format);
  return packed;
}

// To either e4m3 type. More than one element needs quantises_chunks().
template <int kCount>
SEAMOPS_DEVICE Packed<uint8_t, kCount> quantise_e4m3(const Floats<kCount>& values,
                                                     const ByteFormat& format) {
  if constexpr (kCount == 1) {
    return {{static_cast<uint8_t>(encode_fp8<uint32_t>(values[0], format))}};
  } else {
    return quantise<DType::e4m3fn>(values, format);
  }
}

template <int kCount>
SEAMOPS_DEVICE Floats<kCount> decode(const Packed<uint8_t, kCount>& codes,
                                     [[maybe_unused]] DType dtype, const ByteFormat& format) {
  Floats<kCount> values;
#if SEAMOPS_SM >= 89
  if constexpr (kCount > 1) {
    if (dtype == DType::e4m3fn) {
      Packed<Float16, kCount> halves;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
            : "=r"(halves.word[i])
            : "h"(static_cast<uint16_t>(codes.word[i / 2] >> i % 2 * 16)));
      }
      return unpack(halves);
    }
  }
#endif
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = decode_fp8(codes.word[i / 4] >> i % 4 * 8 & 0xffU, format);
  return values;
}

// With one branch on the type for all the chunks.
template <int kChunks, int kCount>
SEAMOPS_DEVICE void quantise(const Floats<kCount> (&values)[kChunks], DType dtype,
                             const ByteFormat& format, Packed<uint8_t, kCount> (&packed)[kChunks]) {
  const auto each_chunk = [&]<DType kDType>() {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) packed[c] = quantise<kDType>(values[c], format);
  };
#if SEAMOPS_SM >= 89
  if (dtype == DType::e4m3fn) return each_chunk.template operator()<DType::e4m3fn>();
  if (dtype == DType::e5m2) return each_chunk.template operator()<DType::e5m2>();
#else
  if (dtype != DType::int8) return each_chunk.template operator()<DType::e4m3fn>();
#endif
  each_chunk.template operator()<DType::int8>();
}

}  // namespace seamops::gpu
