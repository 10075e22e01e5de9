// What kernels that gather rows ask of an operator: where each row of the output comes from.
#pragma once

#include <cstdint>

namespace seamops {

struct RowAddresses {
  char* from = nullptr;  // null for padding
  char* to = nullptr;
  char* other = nullptr;  // a second operand, if any
  int64_t run = 1;        // this many rows from here are alike, each one row stride on
};

// One element's bits, repeated to fill 16 bytes.
struct alignas(16) Padding {
  char bytes[16] = {};
};

}  // namespace seamops
