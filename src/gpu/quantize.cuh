// The GPU's one quantised store: a block's amax, its scale, its codes. The values are in registers,
// and each kernel says where the results go.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/quantizer.h"
#include "gpu/encode.cuh"

namespace seamops::gpu {

#if SEAMOPS_SM >= 89
struct ScaleArithmetic {
  // Rounded correctly for a scale, which is never subnormal, in a third of a division's steps.
  static SEAMOPS_DEVICE float reciprocal(float value) {
    const float estimate = reciprocal_of_normal(value);
    return fmaf(fmaf(-estimate, value, 1), estimate, estimate);
  }
  static SEAMOPS_DEVICE uint32_t encode_e4m3(float value) {
    const float values[4] = {value};
    return encode_four<DType::e4m3fn>(values, {});
  }
  static SEAMOPS_DEVICE float decode_e4m3(uint32_t code) {
    return decode(Packed<uint8_t, 2>{{static_cast<uint16_t>(code)}}, DType::e4m3fn, {})[0];
  }
};
#else
using ScaleArithmetic = PlainArithmetic;
#endif

// value / divisor, rounded correctly: one correction of the product with the reciprocal. A
// reciprocal of 0 gives +0, and otherwise a zero keeps its sign.
SEAMOPS_DEVICE float divide(float value, float divisor, float reciprocal) {
  const float estimate = fmaf(value, reciprocal, reciprocal == 0 ? 0.0F : -0.0F);
  return fmaf(-fmaf(estimate, divisor, -value), reciprocal, estimate);
}

// What a kernel knows of a block beside its values.
struct BlockOptions {
  ScaleRule rule;    // the quantizer's; a constant here leaves the other rules out of the kernel
  float given = 1;   // the static scale, or the second level
  float factor = 1;  // a positive number that the values are still to be multiplied by
};

// For a thread that has values of only one block.
struct OwnScale {
  SEAMOPS_DEVICE float operator()(float own, int /*part*/) const { return own; }
};

// Quantises a block that is spread over some threads, all of which make the call.
//
//   for_each(body)             calls body(place, values) for the thread's vectors; called twice
//   across(amax)               returns the largest among the block's threads
//   store_scale(bits)          is not called under the fixed rule
//   store_codes(place, codes)  stores one vector's codes
//
// A vector may instead be kParts equal parts of as many blocks. Then `across` is given each part's
// amax, and returns that of the one block whose scale this thread is to work out. And
// `spread(own, part)` gives the value of `own` in the thread that has that part's scale.
template <Formats kFormats, int kParts = 1, class ForEach, class Across, class StoreScale,
          class StoreCodes, class Spread = OwnScale>
SEAMOPS_DEVICE void quantize_block(const Quantizer& quantizer, BlockOptions options,
                                   ForEach for_each, Across across, StoreScale store_scale,
                                   StoreCodes store_codes, Spread spread = {}) {
  BlockScale scale;
  if (options.rule == ScaleRule::fixed) {
    scale = {0, reciprocal(options.given), options.given};
  } else {
    Floats<kParts> amax{};
    for_each([&]<int kCount>(auto /*place*/, const Floats<kCount>& values) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        amax[i * kParts / kCount] = larger_magnitude(amax[i * kParts / kCount], values[i]);
    });
    float largest;
    if constexpr (std::is_same_v<Spread, OwnScale>) {
      largest = across(amax[0]);
    } else {
      largest = across(amax);
    }
    scale =
        quantizer.scale_for<ScaleArithmetic>(options.rule, largest * options.factor, options.given);
    store_scale(scale.stored);
  }
  for_each([&]<int kCount>(auto place, Floats<kCount> values) {
    Floats<kParts> reciprocals;
#pragma unroll
    for (int part = 0; part < kParts; ++part) reciprocals[part] = spread(scale.reciprocal, part);
    if (options.rule == ScaleRule::two_level) {
      Floats<kParts> divisors;
#pragma unroll
      for (int part = 0; part < kParts; ++part) divisors[part] = spread(scale.divisor, part);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int part = i * kParts / kCount;
        values[i] = divide(values[i] * options.factor, divisors[part], reciprocals[part]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] *= options.factor * reciprocals[i * kParts / kCount];
    }
    store_codes(place, encode<kFormats>(values, quantizer));
  });
}

// The same where each thread has one vector. It returns the codes.
template <Formats kFormats, int kParts = 1, int kCount, class Across, class StoreScale,
          class Spread = OwnScale>
SEAMOPS_DEVICE Packed<uint8_t, kCount> quantize_vector(const Quantizer& quantizer,
                                                       BlockOptions options,
                                                       const Floats<kCount>& values, Across across,
                                                       StoreScale store_scale, Spread spread = {}) {
  Packed<uint8_t, kCount> result;
  quantize_block<kFormats, kParts>(
      quantizer, options, [&](auto body) { body(0, values); }, across, store_scale,
      [&](int /*place*/, const Packed<uint8_t, kCount>& codes) { result = codes; }, spread);
  return result;
}

// Every thread of the grid makes the call.
SEAMOPS_DEVICE void write_padding(const Scales& scales) {
  if (!scales.has_padding) return;
  const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  scales.write_padding(block * blockDim.x + threadIdx.x,
                       int64_t{gridDim.x} * gridDim.y * blockDim.x);
}

// Stores the codes of the elements from `column` on, in a contiguous and aligned row.
template <int kCount>
SEAMOPS_DEVICE void store_codes(char* row, int64_t column, const Packed<uint8_t, kCount>& codes,
                                const CodeFormat& format) {
  if (!format.is_fp4) return store(row + column, codes);
  Packed<uint8_t, kCount / 2> half;
#pragma unroll
  for (int i = 0; i < kCount / 8; ++i) half.word[i] = codes.word[i];
  store(row + (column >> 1), half);
}

// The same for the first `count` of them, in a row with any stride.
template <int kCount>
SEAMOPS_DEVICE void store_codes(const View<1>& row, int64_t column, int count,
                                const Packed<uint8_t, kCount>& codes, const CodeFormat& format) {
  const int shift = format.is_fp4 ? 1 : 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count >> shift)
      *row.at((column >> shift) + i) = static_cast<char>(codes.word[i / 4] >> i % 4 * 8);
  }
}

}  // namespace seamops::gpu
