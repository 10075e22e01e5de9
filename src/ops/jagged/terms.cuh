// How a GPU thread reads a piece of a term's row and checks indices, for the sums and for the
// gradient of a bag's weights.
#pragma once

#include "gpu/encode.cuh"
#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "ops/jagged/reduction.h"

namespace seamops::jagged {

using gpu::Floats;

// The bits of an element of 1, 2 or 4 bytes. Converting them later lets the load stay in flight.
SEAMOPS_DEVICE uint32_t load_bits(char* address, DType dtype) {
  if (dtype == DType::float32) return element_at<uint32_t>(address);
  if (dtype == DType::bfloat16 || dtype == DType::float16) return element_at<uint16_t>(address);
  return element_at<uint8_t>(address);
}

SEAMOPS_DEVICE float float_from(uint32_t bits, DType dtype) {
  if (dtype == DType::float16) return vendor::half_to_float(static_cast<uint16_t>(bits));
  return bit_cast<float>(dtype == DType::bfloat16 ? bits << 16 : bits);
}

// Reads aligned pieces of T, where uint8_t stands for any fp8 type.
template <class T>
struct VectorReader {
  static constexpr int kCount = sizeof(T) == 4 ? 4 : gpu::kVector;
  static constexpr bool kMayBeScaled = sizeof(T) == 1;
  static constexpr bool kMayTakeMax = !kMayBeScaled;
  using Piece = gpu::Packed<T, kCount>;

  static SEAMOPS_DEVICE int64_t element_stride(const View<2>& /*table*/) { return sizeof(T); }

  static SEAMOPS_DEVICE Piece load(char* address, DType /*dtype*/) {
#if SEAMOPS_SM > 0
    // First to be evicted, so that the partial sums are still in L2 for the next pass.
    if constexpr (sizeof(Piece) == 16)
      return bit_cast<Piece>(__ldcs(reinterpret_cast<const uint4*>(address)));
#endif
    return gpu::load<T, kCount>(address);
  }

  static SEAMOPS_DEVICE Floats<kCount> values(const Bags& bags, const Piece& piece) {
    if constexpr (kMayBeScaled) {
      return gpu::decode(piece, bags.table.dtype, bags.format);
    } else {
      return gpu::unpack(piece);
    }
  }
};

// Reads single elements of any dtype, at any strides.
struct ElementReader {
  static constexpr int kCount = 1;
  static constexpr bool kMayBeScaled = true;
  static constexpr bool kMayTakeMax = true;
  using Piece = uint32_t;

  static SEAMOPS_DEVICE int64_t element_stride(const View<2>& table) { return table.stride[1]; }

  static SEAMOPS_DEVICE Piece load(char* address, DType dtype) { return load_bits(address, dtype); }

  static SEAMOPS_DEVICE Floats<1> values(const Bags& bags, Piece piece) {
    return {bags.scales ? decode_fp8(piece, bags.format) : float_from(piece, bags.table.dtype)};
  }
};

// Calls `body(Reader{})` with the widest reader of floats that the table and `other` allow.
template <class Body>
void with_float_reader(const Bags& bags, const View<2>& other, Body body) {
  with_activation_type(bags.table.dtype, [&]<class T>(T) {
    if (!gpu::divide_into(VectorReader<T>::kCount, bags.width, bags.table, other))
      return body(ElementReader{});
    body(VectorReader<T>{});
  });
}

// Every `step`-th of the checks from `first` to `end`.
SEAMOPS_DEVICE void check_indices(const Bags& bags, int64_t first, int64_t end, int64_t step,
                                  const FaultSink& faults) {
#pragma unroll 1
  for (int64_t i = first; i < end; i += step) {
    if (const Fault fault = bags.find_fault(i)) gpu::record(faults, fault);
  }
}

}  // namespace seamops::jagged
