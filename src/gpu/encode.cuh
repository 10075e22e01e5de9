// Rounding and saturating vectors to the quantised types, and widening them again.
#pragma once

#include <cstdint>

#include "core/quantized_rows.h"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace seamops::gpu {

// The types that a kernel has code for. They are a run-time choice within it.
enum class Formats : uint8_t {
  native_bytes,  // the 8-bit types of is_native()
  native,        // those, and fp4
  any,
};

// A card with fp8 instructions leaves the fnuz types, which it has no use for, to generic kernels.
inline bool is_native(DType dtype, const runtime::DeviceProperties& device) {
  return running_architecture(device) < 89 || !code_format(dtype).unsigned_zero;
}

// Four values as one word of `kDType`. Without fp8 instructions, `format` says which fp8 type.
template <DType kDType>
SEAMOPS_DEVICE uint32_t encode_four(const float* v, [[maybe_unused]] const CodeFormat& format) {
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

// Up to eight values as one word of fp4.
template <int kCount>
SEAMOPS_DEVICE uint32_t encode_nibbles(const float* v) {
  uint32_t word = 0;
#pragma unroll
  for (int i = kCount - 1; i >= 0; --i) {
#if SEAMOPS_SM > 0
    // A code rises by 2 for each unit up to 2, by 1 up to 4, and by 1/2 up to 6. A subnormal's bits
    // count steps of 2^-149, so the adder rounds it, and saturation turns NaN into 0. This keeps to
    // the wide float pipe.
    const float m = fabsf(v[i]);
    float code = __saturatef(m * 0.5F) * 0x1p-147F;
    code = fmaf(__saturatef(fmaf(m, 0.5F, -1)), 0x1p-148F, code);
    code = fmaf(__saturatef(fmaf(m, 0.5F, -2)), 0x1p-149F, code);
    word = __funnelshift_l(bit_cast<uint32_t>(v[i]), word, 1) * 8 + bit_cast<uint32_t>(code);
#else
    word = word << 4 | encode_fp4<uint32_t>(v[i]);
#endif
  }
  return word;
}

// fp4 codes take the first half of the result. The values come from a multiplication, so a NaN
// among them is positive.
template <Formats kFormats, int kCount>
SEAMOPS_DEVICE Packed<uint8_t, kCount> encode(const Floats<kCount>& values,
                                              const Quantizer& quantizer) {
  static_assert(kCount % 4 == 0);
  const CodeFormat& format = quantizer.format;
  Packed<uint8_t, kCount> packed{};
  const auto by_fours = [&]<DType kDType>() {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i)
      packed.word[i] = encode_four<kDType>(values.value + 4 * i, format);
    return packed;
  };
  constexpr bool kHasInstructions = SEAMOPS_SM >= 89;
  if (kHasInstructions ? quantizer.dtype == DType::e4m3fn : !format.integer && !format.is_fp4)
    return by_fours.template operator()<DType::e4m3fn>();
  if (kHasInstructions && quantizer.dtype == DType::e5m2)
    return by_fours.template operator()<DType::e5m2>();
  if (kFormats != Formats::native_bytes && format.is_fp4) {
#pragma unroll
    for (int i = 0; i < kCount; i += 8)
      packed.word[i / 8] = encode_nibbles < kCount<8 ? kCount : 8>(values.value + i);
    return packed;
  }
  if (kHasInstructions && kFormats == Formats::any && format.unsigned_zero) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      packed.word[i / 4] |= encode_fp8<uint32_t>(values[i], format) << i % 4 * 8;
    return packed;
  }
  return by_fours.template operator()<DType::int8>();
}

template <int kCount>
SEAMOPS_DEVICE Floats<kCount> decode(const Packed<uint8_t, kCount>& codes,
                                     [[maybe_unused]] DType dtype, const CodeFormat& format) {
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

// Eight codes of any quantised type, from the lowest bits on.
SEAMOPS_DEVICE Floats<> decode_any(uint64_t codes, const Quantizer& quantizer) {
  const CodeFormat& format = quantizer.format;
  if (!format.is_fp4 && !format.integer)
    return decode(bit_cast<Packed<uint8_t>>(codes), quantizer.dtype, format);
  Floats<> values;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    values[i] = format.is_fp4 ? decode_code<float>(static_cast<uint32_t>(codes >> 4 * i),
                                                   code_format(DType::e2m1x2))
                              : static_cast<float>(static_cast<int8_t>(codes >> 8 * i));
  }
  return values;
}

// The same eight, from an aligned address.
SEAMOPS_DEVICE uint64_t load_codes(const char* start, const CodeFormat& format) {
  return format.is_fp4 ? load<uint8_t, 4>(start).word[0] : bit_cast<uint64_t>(load<uint8_t>(start));
}

// The `count` values from `column` on, in a row of any quantised type and stride.
template <int kCount>
SEAMOPS_DEVICE Floats<kCount> load_decoded(const View<1>& row, int64_t column, int count,
                                           const Quantizer& quantizer) {
  static_assert(kCount == 8);
  const CodeFormat& format = quantizer.format;
  const char* const start = row.at(column >> (format.is_fp4 ? 1 : 0));
  const int bits = format.is_fp4 ? 4 : 8;
  uint64_t codes = 0;
  if (count == kCount && row.element_stride() == 1 &&
      (reinterpret_cast<uintptr_t>(start) & (bits - 1)) == 0) {
    codes = load_codes(start, format);
  } else {
#pragma unroll 1
    for (int i = 0; i < count; ++i) codes |= uint64_t{code_at(row, column + i, format)} << i * bits;
  }
  return decode_any(codes, quantizer);
}

}  // namespace seamops::gpu
