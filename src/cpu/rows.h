// Operations on one row of a tensor, staged as contiguous floats. Contiguous rows go a vector at a
// time; tails and strided rows go by element, and round alike.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/view.h"
#include "cpu/vector.h"

namespace seamops::cpu {
inline namespace SEAMOPS_ISA {

struct Row {
  char* data;
  int64_t stride;  // in bytes
  DType dtype;

  Row from(int64_t element) const { return {data + element * stride, stride, dtype}; }
};

template <int kRank, class... Index>
SEAMOPS_INLINE Row row_of(const View<kRank>& view, Index... index) {
  return {view.at(index...), view.element_stride(), view.dtype};
}

// Calls `body` with the size as a constant, which makes a memcpy of it one move.
template <class Body>
SEAMOPS_INLINE void with_element_bytes(int bytes, Body body) {
  switch (bytes) {
    case 1: return body(std::integral_constant<size_t, 1>{});
    case 2: return body(std::integral_constant<size_t, 2>{});
    case 4: return body(std::integral_constant<size_t, 4>{});
    case 8: return body(std::integral_constant<size_t, 8>{});
    default: return body(std::integral_constant<size_t, 16>{});
  }
}

// How many of the row's first `count` elements of type T can be taken in whole vectors.
template <class T>
SEAMOPS_INLINE int64_t vector_span(const Row& row, int64_t count) {
  return row.stride == sizeof(T) ? count & -int64_t{kLanes} : 0;
}

// The start of a row that is far from the last. The processor follows on from there by itself.
SEAMOPS_INLINE void prefetch(const char* row, int64_t bytes) {
  for (int64_t offset = 0; offset < lesser<int64_t>(bytes, 512); offset += 64)
    __builtin_prefetch(row + offset);
}

inline void load_row(Row row, int64_t count, float* values) {
  with_float_type(row.dtype, [&]<class T>(T) {
    const int64_t span = vector_span<T>(row, count);
    const T* elements = reinterpret_cast<const T*>(row.data);
    for (int64_t i = 0; i < span; i += kLanes) store(values + i, load(elements + i));
    for (int64_t i = span; i < count; ++i) {
      values[i] = to_float(element_at<T>(row.data + i * row.stride));
    }
  });
}

inline void store_row(const float* values, int64_t count, Row row) {
  with_activation_type(row.dtype, [&]<class T>(T) {
    const int64_t span = vector_span<T>(row, count);
    T* elements = reinterpret_cast<T*>(row.data);
    for (int64_t i = 0; i < span; i += kLanes) store(elements + i, load(values + i));
    for (int64_t i = span; i < count; ++i) {
      element_at<T>(row.data + i * row.stride) = from_float<T>(values[i]);
    }
  });
}

// Stores values * factor in a row of 8-bit elements.
inline void quantise_row(const float* values, int64_t count, float factor, Row row) {
  const ByteFormat format = byte_format(row.dtype);
  const int64_t span = vector_span<uint8_t>(row, count);
  for (int64_t i = 0; i < span; i += kLanes) {
    store_as(row.data + i, low_bytes(encode_byte<Words>(load(values + i) * factor, format)));
  }
  for (int64_t i = span; i < count; ++i) {
    row.data[i * row.stride] = static_cast<char>(encode_byte<uint32_t>(values[i] * factor, format));
  }
}

// Adds `weight` times the row to `sums`.
inline void add_row(Row row, int64_t count, float weight, float* sums) {
  with_activation_type(row.dtype, [&]<class T>(T) {
    const int64_t span = vector_span<T>(row, count);
    const T* elements = reinterpret_cast<const T*>(row.data);
    for (int64_t i = 0; i < span; i += kLanes)
      store(sums + i, load(sums + i) + weight * load(elements + i));
    for (int64_t i = span; i < count; ++i)
      sums[i] += weight * to_float(element_at<T>(row.data + i * row.stride));
  });
}

inline void scale_values(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

inline float dot(const float* a, const float* b, int64_t count) {
  // Two chains hide the latency of the adds.
  Floats even{};
  Floats odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even += load(a + i) * load(b + i);
    odd += load(a + i + kLanes) * load(b + i + kLanes);
  }
  float tail = 0;
  for (; i < count; ++i) tail += a[i] * b[i];
  return reduce_lanes(even + odd, [](Floats x, Floats y) { return x + y; }) + tail;
}

// Sets each element to the one at `value`.
inline void fill_row(const void* value, int64_t count, Row row) {
  const int bytes = size_of(row.dtype);
  constexpr char kZero[16] = {};
  if (row.stride == bytes && std::memcmp(value, kZero, bytes) == 0) {
    std::memset(row.data, 0, count * bytes);
    return;
  }
  with_element_bytes(bytes, [&](auto size) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(row.data + i * row.stride, value, size);
  });
}

inline void zero_row(int64_t count, Row row) {
  constexpr char kZero[16] = {};
  fill_row(kZero, count, row);
}

// Bit for bit, between rows of one dtype that do not overlap.
inline void copy_row(Row from, int64_t count, Row to) {
  const int element_bytes = size_of(from.dtype);
  if (from.stride == element_bytes && to.stride == element_bytes) {
    std::memcpy(to.data, from.data, count * element_bytes);
    return;
  }
  with_element_bytes(element_bytes, [&](auto size) {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(to.data + i * to.stride, from.data + i * from.stride, size);
  });
}

// NaN if any is NaN: as integers, magnitudes keep their order and NaN is above them all.
inline float largest_magnitude(const float* values, int64_t count) {
  Ints lanes{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    lanes = greater(lanes, Ints(magnitude_bits<Words>(load(values + i))));
  }
  auto largest =
      static_cast<uint32_t>(reduce_lanes(lanes, [](Ints a, Ints b) { return greater(a, b); }));
  for (; i < count; ++i) largest = greater(largest, magnitude_bits<uint32_t>(values[i]));
  return bit_cast<float>(largest);
}

}  // namespace SEAMOPS_ISA
}  // namespace seamops::cpu
