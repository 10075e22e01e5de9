// A tensor as kernels see it: an address, strides in bytes and a dtype. Sizes travel beside it.
#pragma once

#include <cstdint>

#include "core/formats.h"

namespace seamops {

template <class T>
SEAMOPS_INLINE T& element_at(char* address) {
  return *reinterpret_cast<T*>(address);
}

SEAMOPS_INLINE float load_float(char* address, DType dtype) {
  if (dtype == DType::float32) return element_at<float>(address);
  if (dtype == DType::bfloat16) return to_float(element_at<BFloat16>(address));
  if (dtype == DType::float16) return to_float(element_at<Float16>(address));
  return to_float(element_at<double>(address));
}

SEAMOPS_INLINE void store_float(char* address, DType dtype, float value) {
  with_float_type(dtype, [&]<class T>(T) { element_at<T>(address) = from_float<T>(value); });
}

// An int32 or int64 whose load has been issued but not yet used. A GPU thread stalls at the first
// use of a load, so fetching several before any value() overlaps their latencies.
class FetchedIndex {
 public:
  SEAMOPS_INLINE explicit FetchedIndex(int32_t value = -1)
      : low_(value), high_(value), sign_shift_(31) {}

  // An int32 is read twice, and its second copy shifted into the sign. Given a choice instead of
  // this arithmetic, compilers make the second load wait for the first.
  SEAMOPS_INLINE FetchedIndex(char* address, DType dtype) {
    static_assert(SEAMOPS_INT64 == SEAMOPS_INT32 + 1);
    const int wide = static_cast<int>(dtype) - SEAMOPS_INT32;
    low_ = element_at<Word>(address).value;
    high_ = element_at<Word>(address + wide * sizeof(Word)).value;
    sign_shift_ = 31 - 31 * wide;
  }

  SEAMOPS_INLINE int64_t value() const {
    return int64_t{high_ >> sign_shift_} << 32 | static_cast<uint32_t>(low_);
  }

 private:
  struct __attribute__((may_alias)) Word {
    int32_t value;
  };

  int32_t low_;
  int32_t high_;
  int32_t sign_shift_;
};

template <int kRank>
struct View {
  char* data = nullptr;
  int64_t stride[kRank] = {};
  DType dtype = DType::none;

  // An empty tensor has no address, so the dtype tells whether one was given.
  SEAMOPS_INLINE explicit operator bool() const { return dtype != DType::none; }

  // Indices left out at the end are 0.
  template <class... Index>
  SEAMOPS_INLINE char* at(Index... index) const {
    static_assert(sizeof...(Index) <= kRank);
    int64_t offset = 0;
    int axis = 0;
    ((offset += index * stride[axis++]), ...);
    return data + offset;
  }

  template <class... Index>
  SEAMOPS_INLINE float float_at(Index... index) const {
    return load_float(at(index...), dtype);
  }

  template <class... Index>
  SEAMOPS_INLINE FetchedIndex fetch_index(Index... index) const {
    return {at(index...), dtype};
  }

  template <class... Index>
  SEAMOPS_INLINE int64_t index_at(Index... index) const {
    return fetch_index(index...).value();
  }

  template <class... Index>
  SEAMOPS_INLINE void set_index(int64_t value, Index... index) const {
    if (dtype == DType::int32) {
      element_at<int32_t>(at(index...)) = static_cast<int32_t>(value);
    } else {
      element_at<int64_t>(at(index...)) = value;
    }
  }

  SEAMOPS_INLINE int64_t element_stride() const { return stride[kRank - 1]; }

  // Whether each row is contiguous and starts on a multiple of `alignment`, a power of two.
  bool rows_align_to(int64_t alignment) const {
    int64_t offsets = reinterpret_cast<intptr_t>(data);
    for (int axis = 0; axis + 1 < kRank; ++axis) offsets |= stride[axis];
    return element_stride() == size_of(dtype) && (offsets & (alignment - 1)) == 0;
  }
};

// Of the `count` ascending indices from `first` on: the last that is at most `value`, or else the
// first.
template <class Index>
SEAMOPS_INLINE Index last_at_or_before(const View<1>& ascending, Index first, Index count,
                                       int64_t value) {
  for (; count > 1; count -= count >> 1) {
    const Index middle = first + (count >> 1);
    first = ascending.index_at(middle) <= value ? middle : first;
  }
  return first;
}

}  // namespace seamops
