// A tensor of rows that may be quantised: where its codes and scales are, and by what rule.
#pragma once

#include <cstdint>

#include "core/flat_rows.h"
#include "core/quantizer.h"

namespace seamops {

enum class ScaleLayout : uint8_t { strided, packed, swizzled };

// Finds scale k of row m, in any layout.
struct Scales {
  static constexpr int64_t kGroup = 4;       // scales of a row that lie together, unless strided
  static constexpr int64_t kTileRows = 128;  // of a swizzled tile
  static constexpr int64_t kTileBytes = kTileRows * kGroup;

  ScaleLayout layout = ScaleLayout::strided;
  bool has_padding = false;
  int32_t group_bits = 0;
  int64_t step = 0;           // bytes from one scale, or group of scales, to the next in a row
  int64_t byte_step = 1;      // within a group; a swizzled tensor is flat, and may have a stride
  int64_t tile_row_step = 0;  // from one swizzled row of tiles to the next
  int64_t per_row = 0;
  int64_t rows = 0;
  int64_t padded_rows = 0;
  FlatRows starts;

  SEAMOPS_INLINE char* row(int64_t m) const {
    return layout == ScaleLayout::swizzled ? swizzled_row(m) : starts[m].data;
  }

  // A faster `row`, with the limits of FlatRows::start_of.
  SEAMOPS_INLINE char* narrow_row(uint32_t m) const {
    return layout == ScaleLayout::swizzled ? swizzled_row(m) : starts.start_of(m);
  }

  template <class Index>
  SEAMOPS_INLINE int64_t offset(Index k) const {
    return (k >> group_bits) * step + (k & ((1 << group_bits) - 1)) * byte_step;
  }

  SEAMOPS_INLINE char* at(int64_t m, int64_t k) const { return row(m) + offset(k); }

  // Zeroes the layout's padding. Each of `threads` callers takes its share.
  SEAMOPS_INLINE void write_padding(int64_t thread, int64_t threads) const {
    if (!has_padding) return;
    const int64_t padded = (per_row + kGroup - 1) & -kGroup;
    // Packed rows are along one axis. A packed tensor ends with its last column's last row, so that
    // column has no rows of padding.
    const bool is_packed = layout == ScaleLayout::packed;
    const auto zero = [&](int64_t m, int64_t k) {
      *((is_packed ? starts.first.data + m * starts.strides[0] : swizzled_row(m)) + offset(k)) = 0;
    };
    const int64_t spare = padded > per_row ? rows * kGroup : 0;
    const int64_t below =
        padded_rows > rows ? (is_packed ? padded - kGroup : padded) * kTileRows : 0;
    for (int64_t i = thread; i < spare + below; i += threads) {
      const int64_t m = i < spare ? i >> 2 : rows + ((i - spare) & (kTileRows - 1));
      const int64_t k = i < spare ? per_row + (i & 3) : (i - spare) >> 7;
      if (m < padded_rows && k < padded) zero(m, k);
    }
  }

 private:
  template <class Index>
  SEAMOPS_INLINE char* swizzled_row(Index m) const {
    const Index in_tile = (m & 31) * 16 + (m >> 5 & 3) * 4;
    return starts.first.data + (m >> 7) * tile_row_step + in_tile * byte_step;
  }
};

// The code of element `column` in a row of any stride.
SEAMOPS_INLINE uint32_t code_at(const View<1>& row, int64_t column, const CodeFormat& format) {
  if (!format.is_fp4) return element_at<uint8_t>(row.at(column));
  return element_at<uint8_t>(row.at(column >> 1)) >> (column & 1) * 4 & 15U;
}

struct QuantizedRows {
  Quantizer quantizer;  // false for plain floats
  WideDivisor block;    // elements under one scale
  bool is_one_block = true;
  const float* given_scale = nullptr;  // the static scale, or the second level
  FlatRows values;
  Scales scales;

  SEAMOPS_INLINE float load_given_scale() const {
    return given_scale != nullptr ? *given_scale : 1;
  }
  SEAMOPS_INLINE bool has_scales() const { return quantizer.rule != ScaleRule::fixed; }
  // Whether a row's largest magnitude is needed before any of it is stored.
  SEAMOPS_INLINE bool needs_whole_rows() const { return has_scales() && is_one_block; }
};

}  // namespace seamops
