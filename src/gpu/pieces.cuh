// A *piece* is what a lane moves at once: 16 bytes of a row where alignment allows, and at worst
// one element. A kernel that is a template on its piece serves both the usual case and any strides.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "gpu/vector.cuh"

namespace seamops::gpu {

// Whether rows of `width` elements in each of the given views divide into pieces of `count`.
template <class... Views>
bool divide_into(int count, int64_t width, const Views&... views) {
  const auto aligned = [&](const auto& view) {
    return !view || view.rows_align_to(lesser(count * size_of(view.dtype), 16));
  };
  return count == 1 || (width % count == 0 && (aligned(views) && ...));
}

// The elements in the widest piece for these views, whose dtype is `dtype`.
template <class... Views>
int widest_piece(DType dtype, int64_t width, const Views&... views) {
  int count = 16 / size_of(dtype);
  while (!divide_into(count, width, views...)) count /= 2;
  return count;
}

// For arithmetic: calls `body.operator()<T, kCount>()`, with pieces of 16 bytes or of one element.
template <class Body>
void with_float_piece(DType dtype, int widest, Body body) {
  with_activation_type(dtype, [&]<class T>(T) {
    constexpr int kWidest = 16 / sizeof(T);
    if (widest == kWidest) return body.template operator()<T, kWidest>();
    body.template operator()<T, 1>();
  });
}

// For copies: calls `body.operator()<kBytes>()`.
template <class Body>
void with_piece_bytes(int bytes, Body body) {
  switch (bytes) {
    case 16: return body.template operator()<16>();
    case 8: return body.template operator()<8>();
    case 4: return body.template operator()<4>();
    case 2: return body.template operator()<2>();
    default: return body.template operator()<1>();
  }
}

// The bytes from one piece of kCount elements to the next. Only single elements can be strided.
template <class T, int kCount, class Rows>
SEAMOPS_DEVICE int64_t piece_stride(const Rows& view) {
  return kCount > 1 ? kCount * sizeof(T) : view.element_stride();
}

}  // namespace seamops::gpu
