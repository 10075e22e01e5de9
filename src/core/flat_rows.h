// A tensor of any rank as numbered rows. Axes that run on from each other are merged, so that
// finding a row seldom takes a division.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/view.h"

namespace seamops {

struct FlatRows {
  // What rows along one axis need comes first, so that a GPU finds it in one line of its cache.
  View<1> first;  // row 0
  int32_t axes = 0;
  DType dtype = DType::none;
  int64_t strides[SEAMOPS_MAX_RANK] = {};  // innermost first
  WideDivisor sizes[SEAMOPS_MAX_RANK];

  static FlatRows of(const View<2>& rows) {
    FlatRows flat;
    flat.first = {rows.data, {rows.stride[1]}, rows.dtype};
    flat.strides[0] = rows.stride[0];
    flat.dtype = rows.dtype;
    return flat;
  }

  SEAMOPS_INLINE explicit operator bool() const { return dtype != DType::none; }
  SEAMOPS_INLINE int64_t element_stride() const { return first.stride[0]; }

  SEAMOPS_INLINE View<1> operator[](int64_t row) const {
    View<1> view = first;
    if (axes <= 1) {
      view.data += row * strides[0];
      return view;
    }
    for (int axis = 0; axis < axes; ++axis) {
      const auto [rest, index] = sizes[axis].divide(row);
      view.data += index * strides[axis];
      row = rest;
    }
    return view;
  }

  // The address of `(*this)[row]` in a few instructions, given at most two axes and fewer than 2^31
  // rows.
  SEAMOPS_INLINE char* start_of(uint32_t row) const {
    if (__builtin_expect(axes <= 1, 1)) return first.data + row * strides[0];
    const auto [outer, inner] = sizes[0].narrow().divide(row);
    return first.data + inner * strides[0] + outer * strides[1];
  }

  bool rows_align_to(int64_t alignment) const {
    int64_t offsets = 0;
    for (const int64_t stride : strides) offsets |= stride;
    return first.rows_align_to(alignment) && (offsets & (alignment - 1)) == 0;
  }
};

}  // namespace seamops
