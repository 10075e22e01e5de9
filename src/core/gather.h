// What kernels that gather rows ask of an operator: where each row of the output comes from.
#pragma once

#include <cstdint>

#include "core/inline.h"

namespace seamops {

// In bytes, for each of a row's three addresses.
struct Strides {
  int64_t from = 0;
  int64_t to = 0;
  int64_t other = 0;

  SEAMOPS_INLINE Strides operator*(int64_t count) const {
    return {from * count, to * count, other * count};
  }
  bool operator==(const Strides&) const = default;
};

struct RowAddresses {
  char* from = nullptr;  // null for padding
  char* to = nullptr;
  char* other = nullptr;  // a second operand, if any
  int64_t run = 1;        // this many rows from here are alike, each one row stride on

  SEAMOPS_INLINE void advance(Strides bytes) {
    from = from != nullptr ? from + bytes.from : nullptr;
    to += bytes.to;
    other = other != nullptr ? other + bytes.other : nullptr;
  }
};

struct GatherLayout {
  Strides piece;     // from each piece of a row to the next
  bool pieces_join;  // whether a row's pieces have no gaps between them
  bool rows_join;    // rows have no gaps either, so a run is one long row
};

// One element's bits, repeated to fill 16 bytes.
struct alignas(16) Padding {
  char bytes[16] = {};
};

}  // namespace seamops
