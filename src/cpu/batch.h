// Short rows, staged together. Each row's result, such as its sum of squares, goes to a SIMD lane
// of its own, so the rows share one reduction across lanes, and one division or square root.
#pragma once

#include <cstdint>

#include "cpu/vector.h"

namespace seamops::cpu {
inline namespace SEAMOPS_ISA {

// At most kLanes rows of floats, end to end. A vector's worth after the last must be readable.
struct Batch {
  float* values;
  int64_t rows;
  int64_t width;

  float* operator[](int64_t row) const { return values + row * width; }

  Floats sums_of_squares() const {
    const int64_t whole = width & -int64_t{kLanes};
    const Ints in_tail = lane_numbers() < static_cast<int32_t>(width - whole);
    const auto square = [](Floats x) { return x * x; };
    return reduce_each(
        [&](int row) {
          Floats total{};
          if (row >= rows) return total;
          const float* const x = (*this)[row];
          for (int64_t i = 0; i < whole; i += kLanes) total += square(load(x + i));
          if (whole < width) total += square(in_tail ? load(x + whole) : Floats{});
          return total;
        },
        [](Floats a, Floats b) { return a + b; });
  }
};

}  // namespace SEAMOPS_ISA
}  // namespace seamops::cpu
