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
  // A row that will be needed soon. A pass over this row prefetches the same columns of that one:
  // the hardware prefetcher stops at each page, and cannot guess the next of scattered rows.
  const char* next = data;

  Row from(int64_t element) const {
    return {data + element * stride, stride, dtype, next + element * stride};
  }
  Row before(const char* row) const { return {data, stride, dtype, row}; }
};

// Into L2, which can have more cache lines in flight than L1.
SEAMOPS_INLINE void prefetch(const char* address) { __builtin_prefetch(address, 0, 1); }

// How many scattered rows to look ahead, for enough lines to be on their way to hide the latency.
SEAMOPS_INLINE int64_t rows_ahead(int64_t row_bytes) {
  constexpr int64_t kBytesAhead = 8192;
  return ceil_div(kBytesAhead, row_bytes + 64);
}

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

// Calls `on_vector(i, elements)` for each whole vector of a contiguous row of T, and then
// `on_element(i, element)` for what is left, which of a strided row is everything.
template <class T, class OnVector, class OnElement>
SEAMOPS_INLINE void pass_over(Row row, int64_t count, OnVector on_vector, OnElement on_element) {
  const int64_t span = row.stride == sizeof(T) ? count & -int64_t{kLanes} : 0;
  for (int64_t i = 0; i < span; i += kLanes) {
    prefetch(row.next + i * sizeof(T));
    on_vector(i, reinterpret_cast<T*>(row.data) + i);
  }
  for (int64_t i = span; i < count; ++i) on_element(i, element_at<T>(row.data + i * row.stride));
}

// Calls `body(i, values)` with the elements from i on, as Floats or as one float.
template <class Body>
SEAMOPS_INLINE void read_row(Row row, int64_t count, Body body) {
  with_float_type(row.dtype, [&]<class T>(T) {
    pass_over<T>(
        row, count, [&](int64_t i, T* elements) { body(i, load(elements)); },
        [&](int64_t i, T element) { body(i, to_float(element)); });
  });
}

// Stores `make(i, V{})` from i on, where V is Floats or float.
template <class Make>
SEAMOPS_INLINE void write_row(Row row, int64_t count, Make make) {
  with_activation_type(row.dtype, [&]<class T>(T) {
    pass_over<T>(
        row, count, [&](int64_t i, T* elements) { store(elements, make(i, Floats{})); },
        [&](int64_t i, T& element) { element = from_float<T>(make(i, 0.0F)); });
  });
}

SEAMOPS_INLINE void load_row(Row row, int64_t count, float* values) {
  read_row(row, count, [&](int64_t i, auto loaded) { store_as(values + i, loaded); });
}

SEAMOPS_INLINE void store_row(const float* values, int64_t count, Row row) {
  write_row(row, count, [&]<class V>(int64_t i, V) { return load_as<V>(values + i); });
}

// Stores values * factor.
SEAMOPS_INLINE void store_row(const float* values, int64_t count, float factor, Row row) {
  write_row(row, count, [&]<class V>(int64_t i, V) { return load_as<V>(values + i) * factor; });
}

// The slow paths of load_vector and store_vector, kept out of their callers' loops.
[[gnu::noinline]] inline Floats gather_vector(Row row, int count) {
  Floats values{};
  with_float_type(row.dtype, [&]<class T>(T) {
    for (int i = 0; i < count; ++i) values[i] = to_float(element_at<T>(row.data + i * row.stride));
  });
  return values;
}

[[gnu::noinline]] inline void scatter_vector(Row row, int count, Floats values) {
  with_activation_type(row.dtype, [&]<class T>(T) {
    for (int i = 0; i < count; ++i)
      element_at<T>(row.data + i * row.stride) = from_float<T>(values[i]);
  });
}

// The `count` elements from `column` on, which are at most kLanes, and then zeros.
SEAMOPS_INLINE Floats load_vector(const Row& row, int64_t column, int count) {
  char* const start = row.data + column * row.stride;
  if (count == kLanes && row.stride == 2) {
    return row.dtype == DType::bfloat16 ? load(&element_at<BFloat16>(start))
                                        : load(&element_at<Float16>(start));
  }
  if (count == kLanes && row.stride == 4 && row.dtype == DType::float32)
    return load(&element_at<float>(start));
  return gather_vector({start, row.stride, row.dtype}, count);
}

SEAMOPS_INLINE void store_vector(const Row& row, int64_t column, int count, Floats values) {
  char* const start = row.data + column * row.stride;
  if (count < kLanes || row.stride != (row.dtype == DType::float32 ? 4 : 2))
    return scatter_vector({start, row.stride, row.dtype}, count, values);
  with_activation_type(row.dtype, [&]<class T>(T) { store(&element_at<T>(start), values); });
}

// Adds `weight` times the row to `sums`.
SEAMOPS_INLINE void add_row(Row row, int64_t count, float weight, float* sums) {
  read_row(row, count, [&]<class V>(int64_t i, V values) {
    store_as(sums + i, load_as<V>(sums + i) + weight * values);
  });
}

// A sum of products, given as Floats or as single floats.
class Products {
 public:
  // Two chains, taking turns, hide the latency of the adds.
  SEAMOPS_INLINE void add(Floats a, Floats b) {
    const Floats sum = older_ + a * b;
    older_ = newer_;
    newer_ = sum;
  }
  SEAMOPS_INLINE void add(float a, float b) { tail_ += a * b; }

  SEAMOPS_INLINE float sum() const {
    return reduce_lanes(older_ + newer_, [](Floats x, Floats y) { return x + y; }) + tail_;
  }

 private:
  Floats older_{};
  Floats newer_{};
  float tail_ = 0;
};

SEAMOPS_INLINE float dot(const float* a, const float* b, int64_t count) {
  Products products;
  for_each_vector(
      count, [&]<class V>(int64_t i, V) { products.add(load_as<V>(a + i), load_as<V>(b + i)); });
  return products.sum();
}

SEAMOPS_INLINE float dot(Row a, const float* b, int64_t count) {
  Products products;
  read_row(a, count,
           [&]<class V>(int64_t i, V values) { products.add(values, load_as<V>(b + i)); });
  return products.sum();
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

// A long span goes to memcpy, which knows when to pass the caches by.
SEAMOPS_INLINE void copy_bytes(Row from, int64_t bytes, Row to) {
  constexpr int64_t kLine = 64;
  constexpr int64_t kLong = int64_t{64} << 10;
  if (bytes < kLine || bytes > kLong) {
    prefetch(from.next);
    std::memcpy(to.data, from.data, bytes);
    return;
  }
  const auto copy_line = [&](int64_t i) {
    prefetch(from.next + i);
    prefetch(to.next + i);
    std::memcpy(to.data + i, from.data + i, kLine);
  };
  for (int64_t i = 0; i < bytes - kLine; i += kLine) copy_line(i);
  copy_line(bytes - kLine);
  prefetch(from.next + bytes - 1);
}

// Bit for bit, between rows of one dtype that do not overlap.
SEAMOPS_INLINE void copy_row(Row from, int64_t count, Row to) {
  const int element_bytes = size_of(from.dtype);
  if (from.stride == element_bytes && to.stride == element_bytes) {
    copy_bytes(from, count * element_bytes, to);
    return;
  }
  with_element_bytes(element_bytes, [&](auto size) {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(to.data + i * to.stride, from.data + i * from.stride, size);
  });
}

}  // namespace SEAMOPS_ISA
}  // namespace seamops::cpu
